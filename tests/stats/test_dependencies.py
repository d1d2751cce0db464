"""Where the fitted rows leave a prediction open, none is made up."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose
from oracles import conditioned

import torch_linreg as tl

TRAINING = pd.DataFrame(
    {"c": [0, 5, 10, 15, 20, 30.0], "k": list("ababba"), "y": [1, 12, 20, 33, 41, 62.0]}
).assign(f=lambda table: 1.8 * table.c + 32)
NEW = pd.DataFrame({"c": [12.1, 12.1, 1e6], "k": "a", "f": [53.78, 60, 1_800_032]})
LINE = np.linalg.lstsq(np.c_[np.ones(6), TRAINING.c, TRAINING.k == "b"], TRAINING.y)[0]
EXPECTED = LINE[0] + LINE[1] * np.array([12.1, np.nan, 1e6])


@pytest.mark.parametrize("origin", ["fresh", "saved", "format 1", "format 1, saved again"])
def test_a_table_model(tmp_path, origin):
    old = Path(__file__).parents[1] / "data" / "format-1-dependent.safetensors"
    model = tl.load(old) if "format 1" in origin else tl.fit_table(TRAINING, "y").model
    if "saved" in origin:
        model.save(tmp_path / "m")
        model = tl.load(tmp_path / "m")
    found = model.predict(NEW)
    assert_allclose(found.prediction, EXPECTED)
    assert "no prediction, as any value would fit: 1, in 'c', 'f'" in found.notices[0]
    assert np.isnan(model.predict(NEW, interval=0.9).lower).tolist() == [False, True, False]


def test_arrays_and_the_estimator():
    X, new = (table.assign(k=table.k == "b")[["c", "k", "f"]] * 1.0 for table in (TRAINING, NEW))
    result, estimator = tl.fit(X, TRAINING.y), tl.LinearRegressor().fit(X, TRAINING.y)
    assert_allclose(result.predict(new), EXPECTED)
    assert_allclose(result.predict(new.astype("f4")), EXPECTED, rtol=1e-6)
    assert "gets no prediction" in result.notes[0]
    with pytest.warns(UserWarning, match="break a dependency among the fitted columns: 1"):
        assert_allclose(estimator.predict(new)[::2], EXPECTED[::2])
    assert_allclose(estimator.predict(new[:1].astype("f2")), EXPECTED[:1], rtol=1e-3)
    assert np.isfinite(tl.fit(X, TRAINING.y, l2=1e-3).predict(new)).all()


def test_a_town_in_another_region_and_a_constant_that_changes():
    table = {"town": list("aabbcc"), "region": list("nnnnss"), "year": [2024] * 6, "y": range(6)}
    new = {"town": list("aac"), "region": list("nss"), "year": [2024, 2024, 2025]}
    assert_allclose(tl.fit_table(table, "y").predict(new).prediction, [0.5, np.nan, np.nan])


def test_no_fitted_row_is_refused_however_ill_conditioned(rng):
    X = conditioned(rng, 300, 6, 1e10) + 1
    X = np.c_[X, X[:, 0] + X[:, 1], np.arange(300) == 0, np.arange(300) != 0]
    result = tl.fit(X, rng.normal(size=300))
    assert result.rank == 8
    assert np.isfinite(result.predict(X)).all()


def test_with_fewer_rows_than_coefficients_the_minimum_norm_is_the_model(rng):
    X, y = rng.normal(size=(8, 20)), rng.normal(size=5)
    Z = (X - X[:5].mean(axis=0)) / X[:5].std(axis=0)
    expected = y.mean() + Z @ np.linalg.pinv(Z[:5], rcond=1e-9) @ y
    assert_allclose(tl.fit(X[:5], y).predict(X), expected)
    found = tl.fit_table(pd.DataFrame(X[:5]).assign(y=y), "y").predict(pd.DataFrame(X))
    assert_allclose(found.prediction, expected)
    assert "smallest coefficients that fit: 3" in found.notices[0]


@pytest.mark.parametrize(("copies", "options"), [(1, {}), (2, {}), (6, {}), (1, {"l2": 0.1})])
def test_a_file_does_not_hold_the_span_or_the_mean_of_few_rows(rng, tmp_path, copies, options):
    X = rng.integers(0, 2, (12, 60))
    y = rng.normal(size=12 * copies)
    result = tl.fit_table(pd.DataFrame(X.repeat(copies, axis=0)).assign(y=y), "y", **options)
    result.save(tmp_path / "m")
    for name, array in safetensors.numpy.load_file(tmp_path / "m").items():
        assert np.isfinite(array).sum() <= 61, name
        assert name != "centre" or not array.any()
    new = pd.DataFrame(rng.integers(0, 2, (5, 60)))
    found = tl.load(tmp_path / "m").predict(new)
    assert_allclose(found.prediction, result.predict(new).prediction, equal_nan=False)
    assert options or "smallest coefficients that fit" in found.notices[0]


@pytest.mark.parametrize("distinct", [31, 55])
def test_nor_of_whole_copies_of_few_rows(rng, tmp_path, distinct):
    once = pd.DataFrame(rng.integers(0, 2, (distinct, 60))).assign(y=rng.normal(size=distinct))
    tl.fit_table(pd.concat([once] * 2, ignore_index=True), "y").save(tmp_path / "m")
    for name, array in safetensors.numpy.load_file(tmp_path / "m").items():
        assert np.isfinite(array).sum() <= 61, name


def test_nor_does_a_pickled_estimator(rng):
    X = rng.integers(0, 2, (12, 60))
    stored = pickle.dumps(tl.LinearRegressor().fit(X, rng.normal(size=12)))
    assert len(stored) < 8 * 60 * 3
    assert X.mean(axis=0)[:4].tobytes() not in stored


def test_a_holdout_scores_only_the_rows_that_have_a_prediction():
    x = np.arange(40.0)
    table = pd.DataFrame(np.eye(40)[:, :20]).assign(x=x, y=2 * x + 100 * (x < 20) * x)
    holdout = tl.fit_table(table, "y", holdout=0.25).holdout
    assert holdout.rows + holdout.unpredicted == 10
    assert 0 < holdout.unpredicted < 10
    assert holdout.rmse < 1e-9


@pytest.mark.parametrize(
    ("mean", "sd", "slope", "shift"), [(15, 8, 1, 273.15), (51.5, 0.05, 0.01745, 0)]
)
def test_rows_that_were_printed_or_narrowed_still_obey(rng, mean, sd, slope, shift):
    a = rng.normal(mean, sd, 500)
    X = np.c_[a, slope * a + shift]
    result = tl.fit(X, a + rng.normal(size=500))
    for rounded in X.astype("f4"), np.char.mod("%.6g", X).astype(float):
        assert_allclose(result.predict(rounded), result.predict(X), atol=1e-3)
    assert np.isnan(result.predict(X + np.array([sd / 20, 0]))).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_coarse_type_excuses_its_rounding_and_no_more(rng, dtype):
    c = rng.normal(15, 8, 500)
    X = torch.tensor(np.c_[c, 1.8 * c + 32]).to(dtype)
    result = tl.fit(X, c + rng.normal(size=500))
    assert np.isfinite(result.predict(X)).all()
    assert np.isnan(result.predict([[0, 100], [20, 20], [20, 80]])).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [8, 384])
def test_new_rows_of_a_narrower_type_are_excused_their_own_rounding(dtype, width):
    torch.manual_seed(0)
    norm = torch.nn.LayerNorm(width).requires_grad_(False)
    norm.weight.uniform_(0.5, 2)
    norm.bias.normal_()
    X = norm(torch.randn(2000, width))
    raw = torch.randn(200, width)
    new = norm(raw)
    result = tl.fit(X, X[:, 0] + torch.randn(2000))
    assert len(result.dependent) == width
    for narrow in new.to(dtype), norm.to(dtype)(raw.to(dtype)):
        assert_allclose(result.predict(narrow), result.predict(new), atol=0.1)
        assert np.isfinite(result.prediction_interval(narrow)).all()
    assert np.isnan(result.predict((new + 0.5).to(dtype))).all()


def test_a_table_of_a_narrower_type_is_excused_its_own_rounding():
    new = NEW[:2].astype({"c": "f2", "f": "f2"})
    assert_allclose(tl.fit_table(TRAINING, "y").predict(new).prediction, EXPECTED[:2], rtol=1e-3)


def test_an_offset_small_beside_the_spread_still_leaves_the_intercept_open(rng):
    start = 1.7e9 + rng.integers(0, 30_000_000, 50)
    assert np.isnan(tl.fit(np.c_[start, start + 3600], rng.normal(size=50)).intercept_stderr)


def test_format_1_with_intervals_and_nearly_dependent_powers():
    """The expected numbers are those that the release gave."""
    folder = Path(__file__).parents[1] / "data"
    table = pd.DataFrame({"year": range(2000, 2025), "k": pd.cut(np.arange(25) % 3, [-1, 0, 1, 2])})
    found = tl.load(folder / "format-1-powers.safetensors").predict(table)
    assert found.notices == []
    assert_allclose(found.prediction[:3], [1.6942, 1.3727, 1.6304], atol=1e-3)
