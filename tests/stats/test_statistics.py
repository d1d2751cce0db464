import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import torch_linreg as tl


def test_houses():
    result = tl.fit(*tl.load_houses())
    lower, upper = result.prediction_interval([2.8])
    found = (*result.stderr, result.r2, *lower, *upper)
    assert found == pytest.approx((1.125589, 0.956610, 52.331738, 60.8698125), abs=5e-7)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [60, 400_000])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_against_statsmodels(rng, device, rows, weighted, intercept):
    X = rng.normal(size=(rows, 3)) @ rng.normal(size=(3, 3)) * [1, 30, 0.1] + [2, -40, 0]
    Y = X @ rng.normal(size=(3, 2)) / rows**0.5 + rng.normal(size=(rows, 2)) * X[:, :1]
    v = rng.integers(0, 4, rows) * 0.37 if weighted else np.ones(rows)
    result = tl.fit(X, Y, intercept=intercept, weights=v if weighted else None, device=device)
    A, kept = sm.add_constant(X) if intercept else X, v > 0
    theirs = sm.WLS(Y[kept, 1], A[kept], v[kept]).fit()

    def close(ours, expected):
        assert_allclose(ours, expected, rtol=1e-8)

    close(result.r2[1], theirs.rsquared)
    close(result.adjusted_r2[1], theirs.rsquared_adj)
    close(result.residual_sd[1], theirs.scale**0.5)
    close(result.condition_number, theirs.condition_number)
    close(result.stderr[1], theirs.bse[intercept:])
    for j in range(3):
        others = np.delete(A, j + intercept, axis=1)[kept]
        close(result.vif[j], 1 / (1 - sm.WLS(X[kept, j], others, v[kept]).fit().rsquared))
    new = np.arange(1.0, 6)
    bounds = np.array(result.prediction_interval(X[: len(new)], 0.9, weights=new))[:, :, 1]
    prediction = theirs.get_prediction(A[: len(new)], weights=new)
    close(bounds.T, prediction.conf_int(obs=True, alpha=0.1))
    for robust in (None, "HC1", "HC3"):
        ours = result.inference(0.9, robust)
        expected = theirs.get_robustcov_results(robust, use_t=True) if robust else theirs
        close([ours.stderr[1], ours.t[1]], [expected.bse, expected.tvalues])
        close(ours.p[1], expected.pvalues)
        close(np.c_[ours.lower[1], ours.upper[1]], expected.conf_int(0.1))
        close([ours.f[1], ours.f_p[1]], [expected.fvalue, expected.f_pvalue])


@pytest.mark.parametrize(
    ("rows", "settings", "reason"),
    [
        (8, {"l2": 0.1}, "penalty"),
        (2, {}, "degrees of freedom"),
        (8, {"max_steps": 1, "allow_unconverged": True}, "not converged"),
    ],
)
def test_no_number_where_there_is_no_meaning(rows, settings, reason):
    X, y = tl.load_houses()
    result = tl.fit(X[-rows:], y[-rows:], **settings)
    for robust in (None, "HC3"):
        table = result.inference(robust=robust)
        assert np.isnan([*table.stderr, *table.t, *table.p, *table.lower, table.f]).all()
    assert np.isnan([*result.stderr, result.adjusted_r2, result.residual_sd]).all()
    assert reason in str(result)
    with pytest.raises(tl.InputError, match=reason):
        result.prediction_interval([2.8])


@pytest.mark.parametrize("offset", [0, 32])
def test_dependent_columns_lose_only_their_own_statistics(rng, offset):
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    result = tl.fit(np.c_[X, 1.8 * X[:, 1] + offset], y)
    reduced = sm.OLS(y, sm.add_constant(X)).fit()
    intercept = np.nan if offset else reduced.bse[0]
    assert_allclose(result.inference().stderr, [intercept, reduced.bse[1], np.nan, np.nan])
    assert_allclose(result.inference().f, reduced.fvalue)
    assert np.isnan([*result.vif[1:], result.condition_number]).all()
    bounds = np.transpose(result.prediction_interval([[1, 2, 3.6 + offset], [1, 2, 4 + offset]]))
    assert_allclose(bounds[0], reduced.get_prediction([1, 1, 2]).conf_int(obs=True)[0])
    assert np.isnan(bounds[1]).all()


def test_hc3_has_no_number_for_a_level_seen_once(rng):
    X, y = np.c_[rng.normal(size=20), np.arange(20) == 0], rng.normal(size=20)
    result = tl.fit(X, y)
    rest = sm.OLS(y[1:], sm.add_constant(X[1:, 0])).fit()
    assert_allclose(result.inference(robust="HC3").stderr, [*rest.HC3_se, np.nan])
    assert "seen once" in str(result.summary(robust="HC3"))


def test_exact_and_constant_targets_have_no_tests():
    x = np.arange(10.0)
    exact, constant = tl.fit(x, 0.1 * x + 7), tl.fit(x, np.ones(10))
    assert np.isnan([*exact.inference().p, exact.inference().f, constant.r2]).all()
    assert "exactly" in str(exact)
    assert "constant" in str(constant)


def test_statistics_never_come_from_arrays_changed_after_the_fit(rng):
    X, y = (values.numpy() for values in tl.load_houses())
    small = tl.fit(X, y)
    X[:], y[:] = 0, 0
    assert pickle.loads(pickle.dumps(small)).stderr == pytest.approx([1.125589])
    X, y = rng.normal(size=(300_000, 8)), rng.normal(size=300_000)
    large, expected = tl.fit(X, y), sm.OLS(y, sm.add_constant(X)).fit().bse[1:]
    y *= 2
    assert_allclose(large.stderr, expected)
    with pytest.raises(tl.InputError, match="changed since the fit"):
        large.inference(robust="HC1")


def test_the_summary_keeps_names_as_text():
    X, y = tl.load_houses()
    result = tl.fit(pd.DataFrame({"<b>\x1b[31m": X[:, 0]}), y)
    assert all(part in str(result) for part in ("12.94574", "1.126", "0.956610", r"<b>\x1b[31m"))
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("rows", "form"),
    [
        (1000, "arrays"),
        (1000, "batches"),
        (1000, "table"),
        (1000, "penalised"),
        (600_000, "arrays"),
    ],
)
def test_a_pickle_has_the_statistics_and_no_rows(rng, rows, form):
    X, y, v = rng.normal(size=(rows, 3)), rng.normal(size=rows), rng.uniform(size=rows)
    result = {
        "arrays": lambda: tl.fit(X, y, weights=v),
        "batches": lambda: tl.fit([(X[:9], y[:9]), (X[9:], y[9:])]),
        "table": lambda: tl.fit_table({"x": X[:, 0], "y": y}, "y"),
        "penalised": lambda: tl.fit(X, y, l2=1),
    }[form]()
    stored = pickle.dumps(result)
    assert len(stored) < 25_000
    assert not any(values[:1].tobytes() in stored for values in (X[0], y))
    copy = pickle.loads(pickle.dumps(pickle.loads(stored)))
    assert str(copy) == str(result)
    copy, result = (getattr(found, "fit", found) for found in (copy, result))
    assert str(copy.summary(robust="HC3")) == str(result.summary(robust="HC3"))


def test_what_a_pickle_could_not_take_along_is_an_error(rng, limits):
    limits(quick_robust=0)
    result = tl.fit(*tl.load_houses())
    expected = result.inference(robust="HC1").stderr
    copy = pickle.loads(pickle.dumps(result))
    assert_allclose(copy.inference(robust="HC1").stderr, expected)
    with pytest.raises(tl.InputError, match="before pickling"):
        copy.inference(robust="HC3")


@pytest.mark.usefixtures("by_a_sample")
def test_a_sampled_fit_refuses_arrays_changed_between_statistics(rng):
    X, y = rng.normal(size=(300_000, 8)), rng.normal(size=300_000)
    result = tl.fit(X, y)
    assert (result.evidence.factor, result.r2) == ("sample", pytest.approx(0, abs=1e-3))
    X *= 2
    with pytest.raises(tl.InputError, match="changed since the fit"):
        _ = result.stderr


def test_a_change_is_noticed_in_large_arrays_of_which_few_rows_have_weight(rng):
    X, y = rng.normal(size=(300_000, 8)), rng.normal(size=300_000)
    result = tl.fit(X, y, weights=np.arange(len(y)) < 100)
    y *= 2
    with pytest.raises(tl.InputError, match="changed since the fit"):
        result.inference(robust="HC1")
