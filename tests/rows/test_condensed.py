"""Rows that are read once give the answer and the statistics of the rows themselves."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from oracles import conditioned, digits, exact_fit

import torch_linreg as tl


def condensed(*arrays, parts=4, device="cpu"):
    found = tl.Condensed()
    for batch in zip(*(np.array_split(values, parts) for values in arrays), strict=True):
        found.add(*(torch.tensor(values, device=device) for values in batch))
    return found


def generator(*arrays, parts=4, device="cpu"):
    for batch in zip(*(np.array_split(values, parts) for values in arrays), strict=True):
        yield [torch.tensor(values, device=device) for values in batch]


@pytest.fixture(params=[condensed, generator])
def once(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("rows", [50, 300_000])
@pytest.mark.parametrize("intercept", [True, False])
def test_statistics_against_statsmodels(rng, device, once, rows, intercept):
    X = np.sort(rng.normal(size=(rows, 3)), axis=0) * [1, 30, 0.1] + rng.normal(size=(rows, 3)) + 9
    Y, v = X @ rng.normal(size=(3, 2)) + rng.normal(size=(rows, 2)), np.geomspace(1e-3, 50, rows)
    v[::7] = 0
    result = tl.fit(once(X, Y, v, device=device), intercept=intercept)
    A = sm.add_constant(X) if intercept else X
    theirs, ours = sm.WLS(Y[v > 0, 1], A[v > 0], v[v > 0]).fit(), result.inference()
    assert (result.device.type, result.rows_used) == (device, theirs.nobs)
    assert_allclose([ours.estimate[1], ours.stderr[1]], [theirs.params, theirs.bse], rtol=1e-9)
    assert_allclose([result.r2[1], ours.f[1]], [theirs.rsquared, theirs.fvalue], rtol=1e-9)
    bounds = np.array(result.prediction_interval(X[:2], weights=[1, 2]))[:, :, 1]
    assert_allclose(bounds.T, theirs.get_prediction(A[:2], weights=[1, 2]).conf_int(obs=True))
    with pytest.raises(tl.InputError, match=r"needs the rows again.*list of batches"):
        result.inference(robust="HC1")
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.slow
@pytest.mark.parametrize("condition", [1e2, 1e5, 1e8])
@pytest.mark.parametrize("l2", [0, 1e-9])
def test_every_digit(rng, device, once, condition, l2):
    X = conditioned(rng, 90, 5, condition) * np.geomspace(1e-3, 1e3, 5)
    y, v = X @ rng.normal(size=5) + rng.normal(size=90), rng.uniform(size=90)
    result = tl.fit(once(X, y, v, parts=30, device=device), l2=l2)
    exact = np.append(*exact_fit(X, y, weights=v, l2=l2))
    assert digits([*result.coef, result.intercept], exact) >= 14


def test_beyond_what_sums_can_tell(rng):
    X, y = conditioned(rng, 90, 5, 1e12), rng.normal(size=90)
    assert digits(tl.fit(generator(X, y)).coef, exact_fit(X, y)[0]) >= 13
    with pytest.raises(tl.ConvergenceError, match="rows that can be read again"):
        tl.fit(condensed(X, y))


@pytest.mark.parametrize(
    "x",
    [
        np.r_[np.zeros(10), np.arange(30) * 1e-200],
        np.r_[np.arange(10) * 1e-100, np.arange(30) * 1e250],
        np.r_[np.full(10, 1e15), 1e15 + np.arange(30)],
        1_700_000_000_000_000_000 + np.arange(40) * 37,
    ],
    ids=["zeros first", "tiny first", "constant first", "nanoseconds"],
)
@pytest.mark.parametrize("form", [condensed, generator, lambda *a: list(generator(*a))])
def test_the_first_batch_says_nothing_of_the_rest(limits, form, x):
    limits(gathered_rows=1)
    y = np.sin(np.arange(40.0)) + np.arange(40)
    assert digits(tl.fit(form(x, y)).coef, exact_fit(x, y)[0]) >= 14


@pytest.mark.slow
def test_dependent_constant_and_too_many_columns(rng, device, once):
    X, y = rng.integers(-9, 9, (12, 4)) * 1.0, rng.normal(size=12)
    X[:, 1], X[:, 3] = 2 * X[:, 0] + 1, 7
    result = tl.fit(once(X, y, device=device))
    assert result.dependent == ["x0", "x1", "x3"]
    assert_allclose(result.coef, exact_fit(X, y)[0], rtol=1e-12)
    X = rng.normal(size=(12, 20))
    result = tl.fit(once(X, y, device=device))
    assert_allclose(result.coef, exact_fit(X, y)[0], rtol=1e-12)
    assert (result.r2, result.notes) == (pytest.approx(1), tl.fit(X, y).notes)


@pytest.mark.parametrize("values", [12, 400, 20_000])
def test_rounding_is_not_taken_for_signal(rng, values):
    c = rng.integers(0, values, 20_000) * (40 / values)
    X = np.float32([c, 1.8 * c + 32, rng.normal(size=len(c))]).T
    assert tl.fit(condensed(X, np.sin(c))).dependent == ["x0", "x1"]


def test_signal_as_small_as_rounding_is_kept(rng):
    start = np.float32(1.7e9 + rng.uniform(0, 3e7, 2000))
    X = np.c_[start, np.float32(start + rng.uniform(0, 400, 2000))]
    y = X[:, 1] - X[:, 0] + 200 * rng.normal(size=2000)
    assert digits(tl.fit(condensed(X, y)).coef, exact_fit(X, y)[0]) > 12


def test_adding_and_pickling_change_neither_side(rng, device):
    X, y = rng.normal(size=(60, 3)), rng.normal(size=60)
    a, b = condensed(X[:20], y[:20], device=device), condensed(X[20:], y[20:])
    before = tl.fit(a)
    for both in a + b, b + a, sum([a, tl.Condensed(), b]), copy.copy(a).add(X[20:], y[20:]):
        both = pickle.loads(pickle.dumps(both))
        assert digits(tl.fit(both).coef, exact_fit(X, y)[0]) > 14
    assert (a.rows, b.rows, repr(both)) == (20, 40, "Condensed(rows=60, columns=3, targets=1)")
    a.add(X[20:], y[20:])
    assert_allclose(before.stderr, sm.OLS(y[:20], sm.add_constant(X[:20])).fit().bse[1:])
    assert pickle.loads(pickle.dumps(tl.Condensed())).rows == 0


@pytest.mark.slow
def test_no_rows_are_held(rng):
    X, y = torch.randn(50_000, 3), torch.randn(50_000)
    few, many, alive = tl.Condensed().add(X[:9], y[:9]), tl.Condensed().add(X, y), weakref.ref(X)
    assert abs(len(pickle.dumps(many)) - len(pickle.dumps(few))) < 9
    result = tl.fit(iter([(X, y)]))
    del X
    gc.collect()
    assert alive() is None
    assert result.rows_used == 50_000


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((pd.DataFrame({"a": [1, np.nan], "b": 1}), [1, 2]), "NaN at row 1, column 'a'"),
        ((pd.DataFrame({"b": [1], "a": 1}), [1]), "disagree on their columns"),
        ((pd.DataFrame({"a": [1], "b": 1}), [[1, 2]]), "disagree on their columns"),
        ((pd.DataFrame({"a": [1], "b": 1}), [1], [-1]), "negative"),
        (([[1, 2]], [1], [0, 0]), "one per row"),
        (([], [1]), "0 rows but y has 1"),
        ((1.0, 2.0), "single value"),
    ],
)
def test_a_refused_batch_changes_nothing(batch, message):
    rows = tl.Condensed().add(pd.DataFrame({"a": [1, 2, 3], "b": [0, 1, 0]}), [1, 5, 3])
    before = pickle.dumps(rows)
    with pytest.raises(tl.InputError, match=message):
        rows.add(*batch)
    assert pickle.dumps(rows.add([], []).add([[1, 2]], [3], [0])) == before
    assert tl.fit(rows).coef == pytest.approx([1, 3])


@pytest.mark.parametrize("bad", [{"l2": -1}, {"max_steps": 0}, {"device": "gpu"}, {"y": [1]}])
def test_a_bad_setting_does_not_use_up_a_generator(bad):
    batches = generator(np.arange(8.0), np.arange(8.0))
    with pytest.raises(tl.LinregError):
        tl.fit(batches, **bad)
    assert len(list(batches)) == 4


def test_a_generator_may_reuse_its_arrays(rng):
    X, y, v = rng.normal(size=(40, 2)), rng.normal(size=40), rng.uniform(size=40)

    def batches():
        buffers = np.empty((5, 2)), np.empty(5), np.empty(5)
        for start in range(0, 40, 5):
            for buffer, values in zip(buffers, (X, y, v), strict=True):
                buffer[:] = values[start : start + 5]
            yield buffers

    assert digits(tl.fit(batches()).coef, exact_fit(X, y, weights=v)[0]) > 14


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_probe_follows_its_encoder(device, dtype, streamed):
    torch.manual_seed(0)
    X, Y = (torch.randn(500, 8, device=device) + 20).to(dtype), torch.randn(500, 3, device=device)
    with torch.inference_mode():
        result = tl.fit(iter([(X, Y)])) if streamed else tl.fit(X, Y, device="cpu")
        layer = result.layer()
    found = torch.nn.Sequential(layer, torch.nn.Linear(3, 2).to(device, dtype))(X)
    assert (found.dtype, found.device, found.requires_grad) == (dtype, X.device, True)
    error = layer(X).detach().cpu().double().numpy() - result.predict(X)
    assert np.abs(error).max() < 20 * torch.finfo(dtype).eps
    assert result.layer(torch.float64, "cpu").weight.tolist() == result.coef.tolist()


def test_a_layer_for_whole_numbers_and_one_that_cannot_hold_its_weights():
    assert tl.fit([1, 2], [2, 4], intercept=False).layer().weight.dtype == torch.float32
    with pytest.raises(tl.InputError, match="wider dtype"):
        tl.fit(np.float16([1, 2]), [0, 1e6]).layer()


@pytest.mark.parametrize("width", [64, 128, 384])
def test_a_layer_norm_makes_its_outputs_dependent(width):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(6000, 64)
    encoder = nn.Sequential(
        nn.Linear(64, 512), nn.GELU(), nn.Linear(512, width), nn.LayerNorm(width)
    )
    H, y = encoder(x).detach(), x[:, 0].sin() + 0.3 * torch.randn(6000)
    result = tl.fit(iter([(H[:4000], y[:4000])]))
    A = np.c_[H[:, 1:].double(), np.ones(6000)]
    expected = A[4000:] @ np.linalg.lstsq(A[:4000], y[:4000].numpy())[0]
    assert result.rank == width
    assert_allclose(result.predict(H[4000:]), expected, atol=1e-4)
    assert_allclose(result.layer()(H[4000:]).detach()[:, 0], expected, atol=1e-4)


def test_a_layer_for_mixed_batches_and_bad_requests():
    x = torch.arange(4.0)
    result = tl.fit([(x.bfloat16(), x), (x, x)])
    assert result.layer(device="auto").weight.dtype == torch.float32
    with pytest.raises(tl.DeviceError, match="cuda:99"):
        result.layer(device="cuda:99")
    with pytest.raises(tl.InputError, match="A layer cannot be"):
        result.layer(torch.int32)


def test_a_penalty_of_the_wrong_length_is_refused_at_the_first_part():
    batches = ((np.ones((2**19, 3)), np.ones(2**19)) for _ in range(3))
    with pytest.raises(tl.InputError, match="one per column"):
        tl.fit(batches, l2=[1, 2])
    assert len(list(batches)) == 2
