import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import conditioned, digits, exact_fit
from sklearn.linear_model import Ridge

import torch_linreg as tl
from torch_linreg.solver import preconditioners


def answer(result):
    return [*result.coef, result.intercept]


def test_houses(device):
    X, y = tl.load_houses()
    result = tl.fit(X, y, device=device)
    assert result.converged
    assert result.device.type == result.model.weight.device.type == device
    assert digits(answer(result), [1670 / 129, 5251 / 258]) > 14
    assert round(result.model([[2.8]]).item() * 1e4, 2) == 566_007.75
    assert result.history.final_cost == pytest.approx(tl.cost(result.model(X), y).item())
    assert result.history.parameters["bias"][-1, 0] == pytest.approx(result.intercept)
    assert round(tl.fit(X * 1000, y * 1e4).coef[0], 5) == 129.45736
    assert round(tl.fit(X, y, intercept=False).coef[0], 5) == 19.02325


@pytest.mark.parametrize(
    ("shape", "factor"),
    [((8, 1), "cholesky"), ((3, 5), "qr"), ((220_000, 40), "sample")],
    ids=["plain and compensated", "dependent", "fused"],
)
@pytest.mark.usefixtures("by_a_sample")
def test_coefficients_move_only_by_the_gradients_that_the_loop_receives(
    monkeypatch, rng, shape, factor
):
    """How each pass finds its gradient is tested in solver/test_objectives.py."""

    def no_slope(loss, inputs, **_):
        return [torch.zeros_like(p) for p in ([inputs] if torch.is_tensor(inputs) else inputs)]

    X = rng.normal(size=shape)
    assert tl.fit(X, X[:, 0]).evidence.factor == factor
    monkeypatch.setattr(torch.autograd, "grad", no_slope)
    result = tl.fit(X, X[:, 0], allow_unconverged=True)
    path = result.history.parameters["weight"]
    assert len(path) > 1
    assert (path == result.coef).all()
    assert factor == "sample" or not result.coef.any()  # a sample starts from a random point


def test_timestamps_beside_a_flag():
    i = np.arange(40)
    t = 1.7e9 + 2592000 * i
    result = tl.fit(np.c_[t, i % 2], 2e-6 * (t - 1.7e9) + 5 * (i % 2) + 1)
    assert digits(result.coef, [2e-6, 5]) > 13


@pytest.mark.parametrize(
    "offset", [4e9, 1e15, np.float32(1.6e7), np.int64(2**62), np.uint64(2**63)]
)
def test_offsets(offset):
    i = np.arange(10)
    result = tl.fit(offset + i.astype(np.asarray(offset).dtype), 3 * i + 2)
    assert digits(answer(result), [3, 2 - 3 * int(offset)]) > 14


@pytest.mark.parametrize(("dtype", "expected"), [(np.float64, 13), (np.float32, 6)])
def test_celsius_and_fahrenheit_share_the_effect(dtype, expected):
    c = np.arange(20.0)
    table = pd.DataFrame({"c": c, "other": np.sin(c), "f": (1.8 * c + 32).astype(dtype)})
    result = tl.fit(table, 2 * c + 1 + np.sin(c))
    assert digits(answer(result), [1, 1, 1 / 1.8, 1 - 32 / 1.8]) > expected
    assert (result.dependent, result.rank) == (["c", "f"], 3)


def test_a_dependency_in_many_sorted_rows_is_found(rng):
    level = np.sort(rng.integers(0, 3, 1_000_000))
    result = tl.fit(np.eye(3)[level], level)
    assert result.dependent == ["x0", "x1", "x2"]
    variance = np.eye(3)[level].var(axis=0)
    assert result.coef == pytest.approx(np.arange(3) - variance @ np.arange(3) / variance.sum())


def test_columns_constant_to_within_rounding_get_zero(rng):
    x = rng.uniform(size=30)
    result = tl.fit(np.c_[x, np.full(30, 0.1), (x + 0.3) - x], 2 * x + np.sin(9 * x))
    assert result.dependent == ["x1", "x2"]
    assert result.coef.tolist() == [pytest.approx(exact_fit(x, 2 * x + np.sin(9 * x))[0][0]), 0, 0]


def test_constant_target_one_row_and_no_columns(rng):
    assert answer(tl.fit(rng.normal(size=(9, 2)), np.full(9, 0.3))) == [0, 0, 0.3]
    assert answer(tl.fit([[1.0, 2.0]], [3.0])) == [0, 0, 3]
    assert answer(tl.fit([[1.0, 2.0]], [3.0], intercept=False)) == pytest.approx([1.5, 0.75, 0])
    assert answer(tl.fit([[0.0], [0.0]], [1.0, 2.0], intercept=False)) == [0, 0]
    assert answer(tl.fit(np.empty((2, 0)), [1.0, 2.0])) == [1.5]


def test_correlated_columns(rng):
    X = rng.multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], size=200)
    y = X @ [2, -0.2] + 0.1 * rng.normal(size=200)
    assert digits(tl.fit(X, y).coef, exact_fit(X, y)[0]) > 14


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e200, 1e250), (1e-200, 1e-250), (1e-140, 1e140)])
def test_units_whose_squares_overflow(x_unit, y_unit):
    X, y = tl.load_houses()
    result = tl.fit(X * x_unit, y * y_unit)
    assert digits(answer(result), [1670 / 129 * y_unit / x_unit, 5251 / 258 * y_unit]) > 13
    assert result.r2 == pytest.approx(0.956610, abs=1e-6)


@pytest.mark.slow
@given(
    rows=st.integers(1, 20),
    columns=st.lists(
        st.tuples(
            st.sampled_from(["free", "free", "free", "constant", "copy", "sum"]),
            st.integers(-60, 60),
            st.sampled_from([0, 1000, 2**30]),
        ),
        min_size=1,
        max_size=7,
    ),
    intercept=st.booleans(),
    weighted=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_any_units_offsets_dependencies_and_shapes(
    device, rows, columns, intercept, weighted, seed
):
    rng, made = np.random.default_rng(seed), []
    for kind, _, _ in columns:
        derived = {"constant": np.ones(rows), "copy": made and made[0], "sum": sum(made)}
        fresh = kind == "free" or not made
        made.append(rng.integers(-99, 99, rows) * 1.0 if fresh else derived[kind])
    _, powers, offsets = zip(*columns, strict=True)
    X = (np.column_stack(made) + np.multiply(offsets, intercept)) * 2.0 ** np.array(powers)
    y = rng.normal(size=rows)
    weights = np.append(1, rng.integers(0, 4, rows - 1)) if weighted else None

    result = tl.fit(X, y, intercept=intercept, weights=weights, device=device)
    w, b = exact_fit(X, y, intercept, weights)
    effects = 2.0 ** np.array(powers)
    np.testing.assert_allclose(result.coef * effects, w * effects, rtol=1e-10, atol=1e-14)
    assert result.intercept == pytest.approx(b, rel=1e-10, abs=1e-13 * (1 + max(offsets)))


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def in_polars(X):
    pl = pytest.importorskip("polars")
    return pl.DataFrame(X) if X.ndim == 2 else pl.Series(X)


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=-1)[..., ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": read_only,
    "broadcast": lambda X: np.broadcast_arrays(X, np.ones((2, *X.shape)))[0][0],
    "big-endian": lambda X: X.astype(">f8"),
    "record field": lambda X: np.rec.fromarrays([X.astype("i1"), X], names="a,b").b,
    "lists": np.ndarray.tolist,
    "bfloat16": lambda X: torch.tensor(X).bfloat16(),
    "pandas": lambda X: pd.DataFrame(X).squeeze(),
    "nullable": lambda X: pd.DataFrame(X).astype("Int64").squeeze(),
    "polars": in_polars,
} | {
    name: lambda X, name=name: X.astype(name)
    for name in ("i1", "u1", "u2", "i4", "u4", "i8", "u8", "Q", "f2", "f4", "longdouble", "object")
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_types_and_layouts(rng, form):
    X, y = rng.integers(0, 100, (25, 3)) * 1.0, rng.integers(0, 100, 25) * 1.0
    given_X, given_y = form(X.copy()), form(y.copy())
    result = tl.fit(given_X, given_y)
    assert result.coef.dtype == np.float64
    assert digits(answer(result), np.append(*exact_fit(X, y))) > 14
    assert str(given_X) == str(form(X))
    assert str(given_y) == str(form(y))


def test_columns_are_matched_by_name_at_prediction(rng):
    pl = pytest.importorskip("polars")
    table = pd.DataFrame(rng.normal(size=(9, 2)), columns=["a", "b"])
    y = table.a + 10 * table.b
    result = tl.fit(table, y)
    assert result.predict(table.assign(extra="x")[["extra", "b", "a"]]) == pytest.approx(y)
    assert result.predict(pl.from_pandas(table[["b", "a"]])) == pytest.approx(y)
    with pytest.raises(tl.InputError, match="no column 'b'"):
        result.predict(table.rename(columns={"b": "c"}))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_works_in_any_mode_and_leaves_torch_as_it_was(mode):
    state = torch.get_rng_state()
    with mode():
        grad_enabled = torch.is_grad_enabled()
        result = tl.fit(*tl.load_houses(), weights=torch.ones(8), l2=torch.zeros(1))
        assert torch.is_grad_enabled() == grad_enabled
    assert digits(result.coef, [1670 / 129]) > 14
    assert result.stderr == pytest.approx([1.125589])
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("unit", [1e-4, 1e4, 1e300])
def test_the_scale_of_the_weights_does_not_matter(unit):
    result = tl.fit(*tl.load_houses(), weights=np.arange(1, 9) * unit)
    found = [*answer(result), *result.stderr, result.intercept_stderr]
    assert found == pytest.approx([13.988948, 16.702847, 0.942649, 3.345447], abs=5e-7)


def test_rows_of_weight_zero_are_absent():
    X, y = tl.load_houses()
    result = tl.fit(np.r_[X, [[np.nan]]], np.r_[y, 1e300], weights=[1] * 8 + [0])
    assert (result.rows_used, result.degrees_of_freedom) == (8, 6)
    assert (*result.coef, *result.stderr) == pytest.approx((12.945736, 1.125589))


@pytest.mark.parametrize("shape", [(50, 4), (5, 12)])
@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_with_weights_and_several_targets(rng, device, shape, intercept):
    X, Y, v = rng.normal(size=shape) + 3, rng.normal(size=(shape[0], 3)), rng.uniform(size=shape[0])
    result = tl.fit(X, Y, l2=0.3, weights=v, intercept=intercept, device=device)
    ridge = Ridge(alpha=0.3 * v.sum(), fit_intercept=intercept).fit(X, Y, v)
    np.testing.assert_allclose(result.coef, ridge.coef_, rtol=1e-9)
    np.testing.assert_allclose(result.intercept, ridge.intercept_, rtol=1e-9)


def test_one_penalty_per_column(rng):
    X, y, l2 = rng.normal(size=(30, 4)) * [1e-6, 1, 1e6, 1], rng.normal(size=30), [5, 0, 1e9, 1e-9]
    X[:, 3] = X[:, 1]
    assert digits(tl.fit(X, y, l2=l2).coef[:3], exact_fit(X, y, l2=l2)[0][:3]) > 13


def test_targets_of_very_different_size_each_get_their_digits(rng):
    X, Y = conditioned(rng, 40, 3, 1e5), rng.normal(size=(40, 3)) * [1e-200, 1, 1e200]
    result = tl.fit(X, Y)
    assert digits(result.coef, [exact_fit(X, y)[0] for y in Y.T]) > 14


def test_running_out_of_steps_raises_unless_allowed():
    with pytest.raises(tl.ConvergenceError, match=r"out of steps.*max_steps"):
        tl.fit(*tl.load_houses(), max_steps=1)
    result = tl.fit(*tl.load_houses(), max_steps=1, allow_unconverged=True)
    assert (result.converged, result.evidence.status, result.steps) == (False, "out of steps", 1)


def test_steps_that_do_not_help_are_a_stall_not_convergence(monkeypatch):

    true_inverse = preconditioners.triangular_inverse
    monkeypatch.setattr(preconditioners, "triangular_inverse", lambda R: 0.3 * true_inverse(R))
    with pytest.raises(tl.ConvergenceError, match="stalled"):
        tl.fit(*tl.load_houses())


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "mps", "cuda:x"])
def test_an_absent_device_is_an_error(name):
    with pytest.raises(tl.DeviceError, match=name):
        tl.fit(*tl.load_houses(), device=name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": [[1, 2], [3, np.nan], [5, 6]]}, "X has NaN at row 1, column 1"),
        ({"X": pd.DataFrame({"a": [1, 2, -np.inf]})}, "infinity at row 2, column 'a'"),
        ({"X": pd.DataFrame({"a": [1, 2, 3], "b": ["p", "q", "r"]})}, "'p' at row 0, column 'b'"),
        ({"X": np.ma.masked_equal([1, 2, 3], 2)}, "masked"),
        ({"X": [[1], [2, 3], [4]]}, "rectangular"),
        ({"X": np.ones(3) * 1j}, "not a real number"),
        ({"X": np.ones((3, 2, 2))}, "Reshape"),
        ({"X": np.broadcast_to(1.0, (3, 10**7 + 1))}, "limit is 10,000,000"),
        ({"X": [1e305, 0, 1]}, "larger units"),
        ({"X": [1e-200, 0, 0], "y": [1e200, 0, 0]}, "cannot hold"),
        ({"X": [], "y": []}, "empty"),
        ({"y": [1, np.inf, 3]}, "y has infinity at row 1"),
        ({"y": [1, 2]}, "3 rows but y has 2"),
        ({"weights": [1, -1, 1]}, "negative value -1 at position 1"),
        ({"weights": [0, 0, 0]}, "All weights are zero"),
        ({"weights": [1, 1]}, "one per row"),
        ({"l2": -1}, "negative"),
        ({"l2": [1, 2]}, "one per column"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(tl.InputError, match=message):
        tl.fit(**{"X": [1, 2, 4], "y": [1, 2, 3]} | change)


def test_coarse_columns_that_clearly_vary_keep_their_effect():
    step = np.arange(1000) % 10
    assert tl.fit(np.float32(1.7e9 + 128 * step), step).coef == pytest.approx([1 / 128])
    rare = np.where(np.arange(100_000) < 5, 1000.52, 1000.5).astype("f4")
    assert tl.fit(rare, rare > 1000.5).r2 == pytest.approx(1)


def test_a_faint_penalty_still_chooses_among_dependent_columns():
    seconds, y = np.arange(40.0) * 2592000, np.arange(40.0)
    X = np.c_[seconds * 1e3, seconds * 1e9]
    assert digits(tl.fit(X, y, l2=1e-6).coef, exact_fit(X, y, l2=1e-6)[0]) > 9


def test_nanosecond_timestamps_predict_exactly():
    t = 1_700_000_000_000_000_000 + np.arange(30) * 100
    assert tl.fit(t, np.arange(30.0)).predict(t) == pytest.approx(np.arange(30.0), abs=1e-12)


def test_labelled_rows_and_penalties_are_matched_by_name(rng):
    table, y = pd.DataFrame(rng.normal(size=(9, 2)), columns=["a", "b"]), rng.normal(size=9)
    result = tl.fit(table, y, l2=pd.Series({"b": 100, "a": 0}))
    assert result.coef == pytest.approx(exact_fit(table, y, l2=[0, 100])[0])
    assert result.predict(table.iloc[0][["b", "a"]]) == pytest.approx(result.predict(table)[:1])


def test_changing_a_returned_array_changes_nothing_else():
    result = tl.fit(*tl.load_houses(), intercept=False)
    before = str(result), result.predict([1.0])
    for array in (result.stderr, result.vif, result.coef, result.inference().estimate):
        array[:] = 0
    assert (str(result), result.predict([1.0])) == before


def test_small_long_integers_lose_no_digits(rng, device):
    X, y = rng.integers(-3, 4, (60, 2)), rng.integers(-3, 4, 60)
    result = tl.fit(np.tile(X, (20_000, 1)), np.tile(y, 20_000), device=device)
    exact = np.append(*exact_fit(X, y))
    assert np.abs(answer(result) / exact - 1).max() <= result.evidence.error
