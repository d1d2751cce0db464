"""The built-in costs, against statsmodels run to convergence and against a linear program."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from peers import by_linear_program, dataset, errors, estimates, made_for
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LogisticRegression, PoissonRegressor, QuantileRegressor

import torch_linreg as tl
from torch_linreg import costs

FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}
EVERY = ["logistic", "softmax", "poisson", "huber", "huber:20", "quantile:0.3"]


@pytest.mark.parametrize(
    ("name", "cost"), [("spector", "logistic"), ("cpunish", "poisson"), ("star98", "logistic")]
)
def test_a_likelihood_matches_statsmodels(name, cost, device):
    X, y = dataset(name)
    weights = y.sum(axis=1) if name == "star98" else None
    y = y.NABOVE / weights if name == "star98" else y
    model = sm.GLM(y, sm.add_constant(X), FAMILIES[cost], var_weights=weights)
    exact, result = model.fit(tol=1e-14), tl.fit(X, y, cost=cost, weights=weights, device=device)
    assert_allclose(estimates(result), exact.params, rtol=1e-9)
    assert_allclose(errors(result), exact.bse, rtol=1e-7)
    assert_allclose(errors(result, "HC0"), model.fit(tol=1e-14, cov_type="HC0").bse, rtol=1e-7)
    assert_allclose(result.inference().p, exact.pvalues, rtol=1e-5)
    assert_allclose(result.inference().lower, exact.conf_int()[0], rtol=1e-6)
    assert_allclose(result.predict(X), exact.fittedvalues, rtol=1e-9)


def test_the_measures_are_those_of_statsmodels():
    X, y = dataset("spector")
    exact, result = sm.Logit(y, sm.add_constant(X)).fit(disp=0), tl.fit(X, y, cost=costs.logistic)
    right = np.trace(exact.pred_table()) / len(y)
    assert result.measures == pytest.approx({"log loss": -exact.llf / len(y), "accuracy": right})
    assert result.r2 == pytest.approx(exact.prsquared)
    assert result.history.final_cost == pytest.approx(-exact.llf / len(y))

    X, y = dataset("cpunish")
    exact, result = (
        sm.GLM(y, sm.add_constant(X), FAMILIES["poisson"]).fit(),
        tl.fit(X, y, cost="poisson"),
    )
    assert result.measures["mean deviance"] == pytest.approx(exact.deviance / len(y))
    assert result.r2 == pytest.approx(1 - exact.deviance / exact.null_deviance)


def test_softmax_measures_from_the_first_class(device):
    X, y = dataset("anes96")
    exact = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-14)
    result = tl.fit(X, 10 * y + 5, cost=costs.softmax, device=device)
    table = result.inference()
    assert not table.estimate[0].any()
    assert_allclose(table.estimate[1:].T, exact.params, rtol=1e-9)
    assert_allclose(table.stderr[1:].T, exact.bse, rtol=1e-7)
    assert_allclose(result.predict(X), exact.predict(), rtol=1e-9)
    assert (result.classify(X) == 10 * exact.predict().argmax(axis=1) + 5).all()
    assert "65, against 5" in str(result)
    assert_allclose(
        tl.fit(X, np.eye(7)[y.astype(int)], cost="softmax").coef, result.coef, rtol=1e-9
    )


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_huber_finds_its_scale_in_any_units(unit, device):
    X, y = dataset("stackloss")
    exact = sm.RLM(y, sm.add_constant(X)).fit(conv="coefs", tol=1e-14, maxiter=1000)
    result = tl.fit(X, y * unit, cost=costs.huber(), device=device)
    assert_allclose(estimates(result), exact.params * unit, rtol=1e-9)
    assert_allclose(errors(result), exact.bse * unit, rtol=1e-7)


@pytest.mark.parametrize("cost", ["huber", "quantile:0.5"])
def test_outliers_of_any_size_leave_an_exact_line(cost):
    x = np.arange(20.0)
    y = 2 * x + 1 + 100 * (x == 3) + 1e12 * (x == 15)
    assert_allclose(estimates(tl.fit(x, y, cost=cost)), [1, 2], rtol=1e-10)


@pytest.mark.parametrize(
    ("q", "printed"), [(0.5, [81.482247, 0.560181]), (0.9, [67.350872, 0.686299])]
)
def test_quantiles_of_engel(q, printed, device):
    X, y = dataset("engel")
    result = tl.fit(X, y, cost=costs.quantile(q), device=device)
    assert_allclose(estimates(result), printed, rtol=0, atol=5e-7)
    assert_allclose(estimates(result), by_linear_program(X, y, q), rtol=1e-10)
    exact = sm.QuantReg(y, sm.add_constant(X)).fit(q, p_tol=1e-8, max_iter=5000)
    assert_allclose(errors(result), exact.bse, rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "columns", "q"), [(40, 20, 0.5), (3000, 12, 0.02), (500, 3, 0.75)]
)
def test_weighted_quantiles_are_the_linear_programs(rng, rows, columns, q):
    (X, y), weights = made_for("quantile", rng, rows, columns), rng.uniform(0.1, 5, rows)
    result = tl.fit(X, y, cost=costs.quantile(q), weights=weights)
    assert_allclose(estimates(result), by_linear_program(X, y, q, weights), rtol=1e-8)


def test_a_quantile_of_tied_values_reaches_the_least_cost(rng):
    X, cost = rng.integers(0, 3, (300, 3)), costs.quantile(0.5)
    y = X[:, 0] + rng.integers(0, 4, 300)
    least = cost(QuantileRegressor(alpha=0).fit(X, y).predict(X), y)
    assert cost(tl.fit(X, y, cost=cost).predict(X), y) == pytest.approx(float(least), rel=1e-12)


def test_penalties_match_scikit_learn(rng):
    exactly = {"solver": "newton-cholesky", "tol": 1e-11}
    X, y = load_iris(return_X_y=True)
    peer, result = (
        LogisticRegression(C=1 / 15, **exactly).fit(X, y),
        tl.fit(X, y, cost="softmax", l2=0.1),
    )
    assert_allclose(result.coef, peer.coef_, rtol=1e-8)
    assert_allclose(result.intercept, peer.intercept_, rtol=1e-8)

    X, y = made_for("poisson", rng)
    peer = PoissonRegressor(alpha=0.01, **exactly).fit(X, y)
    assert_allclose(tl.fit(X, y, cost="poisson", l2=0.01).coef, peer.coef_, rtol=1e-8)

    X, y = made_for("quantile", rng, columns=6)
    peer = QuantileRegressor(quantile=0.3, alpha=0.02).fit(X, y)
    assert 0 < np.count_nonzero(peer.coef_) < 6
    assert_allclose(tl.fit(X, y, cost="quantile:0.3", l1=0.02).coef, peer.coef_, rtol=1e-7)


@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson", "huber:20"])
@pytest.mark.parametrize("l2", [0, 0.01])
def test_l1_meets_the_optimality_conditions_with_more_columns_than_rows(rng, name, l2, device):
    X, y = made_for(name, rng, 40, 60)
    X, cost = (X - X.mean(axis=0)) / X.std(axis=0), costs.named(name)
    result = tl.fit(X, y, cost=cost, l1=0.05, l2=l2, device=device)
    dw, db = (part.numpy() for part in tl.analytic_gradients(result.layer(), X, y, cost))
    w = np.atleast_2d(result.coef)
    assert 0 < np.count_nonzero(w) < w.size
    assert_allclose((dw + l2 * w)[w != 0], -0.05 * np.sign(w[w != 0]), rtol=1e-9)
    assert abs(dw[w == 0]).max() <= 0.05 + 1e-12
    assert abs(db).max() < 1e-11


@pytest.mark.parametrize("cost", EVERY)
def test_whole_weights_are_repeated_rows(rng, cost):
    (X, y), times = made_for(cost, rng), rng.integers(0, 4, 300)
    repeated = tl.fit(X.repeat(times, axis=0), y.repeat(times), cost=cost)
    assert_allclose(
        estimates(tl.fit(X, y, cost=cost, weights=times)), estimates(repeated), rtol=1e-8
    )


@pytest.mark.parametrize("cost", EVERY)
def test_dependent_columns_share_their_effect(rng, cost):
    X, y = made_for(cost, rng)
    plain, result = tl.fit(X, y, cost=cost), tl.fit(np.c_[X, X[:, 0], np.ones(300)], y, cost=cost)
    assert result.dependent == ["x0", "x3", "x4"]
    assert_allclose(result.coef[..., :3], plain.coef * [0.5, 1, 1], rtol=1e-8)
    assert_allclose(result.stderr[..., 1:3], plain.stderr[..., 1:], rtol=1e-6)


@pytest.mark.parametrize("cost", EVERY)
def test_a_stream_gives_what_the_arrays_do(rng, cost, limits):
    limits(copied_numbers=0)
    limits(gathered_rows=1)
    (X, y), weights = made_for(cost, rng), np.geomspace(1, 100, 300)
    batches = [(X[i : i + 110], y[i : i + 110], weights[i : i + 110]) for i in (0, 110, 220)]
    streamed, whole = tl.fit(batches, cost=cost), tl.fit(X, y, weights=weights, cost=cost)
    assert_allclose(estimates(streamed), estimates(whole), rtol=1e-8)
    assert_allclose(errors(streamed), errors(whole), rtol=1e-6)


@pytest.mark.parametrize("cost", [name for name in EVERY if name != "softmax"])
def test_each_target_is_fitted_as_if_alone(rng, cost):
    X, y = made_for(cost, rng)
    Y = np.c_[y, rng.permutation(y)]
    both, alone = (
        tl.fit(X, Y, cost=cost, l2=0.01),
        [tl.fit(X, each, cost=cost, l2=0.01) for each in Y.T],
    )
    assert_allclose(both.coef, [each.coef for each in alone], rtol=1e-9)
    assert_allclose(both.r2, [each.r2 for each in alone], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cost", "dtype", "order"),
    [("logistic", "f8", "C"), ("poisson", "f4", "F"), ("huber", "f8", "F")],
)
def test_samples_and_kernels_reach_the_same_minimum(rng, cost, dtype, order, limits):
    X, y = made_for(cost, rng, 100_003, 6)
    X[:, 1] = np.isin(np.arange(len(X)), np.arange(1, 900, 5))  # a level that the samples lack
    X[0, 2] *= 30  # and an outlier that they all have
    X, weights = X.astype(dtype, order=order), rng.integers(0, 3, len(X))
    limits(compiled_numbers=0)
    result = tl.fit(X, y, cost=cost, weights=weights)
    A, y = sm.add_constant(X.astype(float)).repeat(weights, axis=0), y.repeat(weights)
    if cost == "huber":
        exact = sm.RLM(y, A).fit(conv="coefs", tol=1e-11)
    else:
        exact = sm.GLM(y, A, FAMILIES[cost]).fit(tol=1e-13, maxiter=20)
        assert_allclose(errors(result), exact.bse, rtol=1e-6)
    assert_allclose(estimates(result), exact.params, rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("intercept", [True, False])
def test_counts_of_any_size_do_not_overflow(rng, unit, intercept):
    X, y = made_for("poisson", rng)
    result = tl.fit(
        X if intercept else np.c_[X, np.ones(300)], y * unit, cost="poisson", intercept=intercept
    )
    assert_allclose(result.coef[:3], tl.fit(X, y, cost="poisson").coef, rtol=1e-8)


@pytest.mark.parametrize("cost", ["logistic", "softmax", "poisson"])
def test_separation_is_named_and_l2_ends_it(rng, cost):
    X, y = made_for(cost, rng)
    X = np.c_[X, (y == 0) & (np.cumsum(y == 0) < 4)]
    with pytest.raises(tl.NoMinimumError, match=r"separated by 'x3':.*l2"):
        tl.fit(X, y, cost=cost, allow_unconverged=True)
    assert tl.fit(X, y, cost=cost, l2=1e-6).converged


def test_complete_separation_and_a_near_miss():
    x = np.arange(40.0)
    with pytest.raises(tl.NoMinimumError, match="classes are separated by 'x0'"):
        tl.fit(x, x > 19, cost="logistic")
    y = (x > 20) | (x == 19)
    x[-1] = 1e7  # which alone is predicted perfectly
    exact = sm.Logit(y[:-1], sm.add_constant(x[:-1])).fit(disp=0, tol=1e-14)
    assert_allclose(estimates(tl.fit(x, y, cost="logistic")), exact.params, rtol=1e-8)


@pytest.mark.parametrize(
    ("cost", "y", "words"),
    [
        ("logistic", [-1, 1, 1, -1], "from 0 to 1, not -1"),
        ("logistic", [1, 1, 1, 1], "1 in every row"),
        ("logistic", list("abca"), "two classes.*softmax"),
        ("logistic", ["a", None, "b", "a"], "no class at row 1"),
        ("logistic", [np.nan, "a", "b", "a"], "no class at row 0"),
        ("squares", list("abab"), "cost='logistic'"),
        ("softmax", [[1, 1], [0, 1], [1, 0], [1, 1]], "add up to 1"),
        ("poisson", [1, -2, 3, 0], "zero or more.*-2"),
        ("poisson", [0, 0, 0, 0], "0 in every row"),
        ("softmax", [0, 1.5, 1, 0], "needs classes.*1.5"),
        ("softmax", [2, 2, 2, 2], "only one class"),
        ("huber", [0, 1, np.nan, 0], "NaN at row 2"),
        (costs.huber, [0, 1, 1, 0], "Call it"),
    ],
)
def test_a_target_outside_the_domain(cost, y, words):
    with pytest.raises(tl.InputError, match=words):
        tl.fit([1.0, 2.0, 3.0, 4.0], y, cost=cost)


@pytest.mark.parametrize(("rows", "columns"), [(70_000, 1), (500, 10**6)])
def test_too_many_classes_or_coefficients_are_refused_at_once(rows, columns):
    X = np.broadcast_to(1.0, (rows, columns))
    with pytest.raises(tl.InputError, match="limits are 65,536 classes and 100,000,000 coeff"):
        tl.fit(X, np.arange(rows), cost="softmax")


def test_condensed_rows_are_for_squares_alone(rng):
    with pytest.raises(tl.InputError, match="Only squares can be fitted from condensed rows"):
        tl.fit(tl.Condensed().add(*made_for("poisson", rng)), cost="poisson")


def test_too_few_steps_are_not_convergence(rng):
    with pytest.raises(tl.ConvergenceError, match="out of steps after 2"):
        tl.fit(*made_for("logistic", rng), cost="logistic", max_steps=2)


def test_text_classes(rng):
    X, y = made_for("logistic", rng)
    result, numbered = (
        tl.fit(X, np.where(y, "yes", "no"), cost="logistic"),
        tl.fit(X, y, cost="logistic"),
    )
    assert_allclose(result.coef, numbered.coef)
    assert (result.classify(X) == np.where(numbered.predict(X) > 0.5, "yes", "no")).all()


def test_statistics_survive_a_pickle_and_refuse_changed_rows(rng, limits):
    X, y = made_for("poisson", rng)
    result = tl.fit(X, y, cost=lambda h, y: (h.exp() - y * h).mean())
    assert str(pickle.loads(pickle.dumps(result)).summary(robust="HC1")) == str(
        result.summary(robust="HC1")
    )
    limits(copied_numbers=0)
    result = tl.fit(X, y, cost="poisson")
    X[0] *= 1.5
    with pytest.raises(tl.InputError, match="changed since the fit"):
        result.summary()


def test_overdispersed_counts_get_a_note(rng):
    X, y = made_for("poisson", rng)
    assert tl.fit(X, y, cost="poisson").notes == []
    assert "robust" in tl.fit(X, 10 * y, cost="poisson").notes[0]


@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson", "huber"])
def test_train_reaches_the_same_minimum(rng, name):
    X, y = made_for(name, rng)
    X, cost = (X - X.mean(axis=0)) / X.std(axis=0), costs.named(name)
    model = tl.LinearModel(3, 3 if name == "softmax" else 1)
    tl.train(model, X, y, cost=cost, lr=0.2, momentum=0.7, epochs=200)
    found = cost.expected(model(torch.tensor(X))).detach().squeeze(1)
    assert_allclose(found, tl.fit(X, y, cost=cost).predict(X), rtol=1e-6)


@pytest.mark.parametrize("cost", ["logistic", "poisson"])
@pytest.mark.parametrize("rows", [[1], [0, 55]], ids=["outside the sample", "inside"])
def test_a_rare_level_that_separates_many_rows(rng, cost, rows):
    X = rng.normal(size=(30_000, 30))
    X[:, -1] = np.isin(np.arange(len(X)), rows)
    y = (0.3 * X.sum(axis=1) + rng.logistic(size=len(X)) > 0) * (1 - X[:, -1])
    with pytest.raises(tl.NoMinimumError, match="separated by 'x29':"):
        tl.fit(X, y, cost=cost)


@pytest.mark.slow
def test_a_faint_penalty_is_not_separation():
    X, y = load_iris(return_X_y=True)
    result = tl.fit(X * 1000, y, cost="softmax", l2=1e-3)
    dw, _ = tl.analytic_gradients(result.model, X * 1000, y, costs.softmax)
    assert_allclose(dw, -1e-3 * result.coef, rtol=1e-4)
    for penalty in "l1", "l2":
        chosen = tl.fit(X, y == 0, cost="logistic", folds=2, **{penalty: "cv"})
        assert getattr(chosen, penalty) > 1e-9
        assert chosen.measures["accuracy"] == 1


def test_a_quantile_with_a_row_that_barely_stays_on_the_line():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    result = tl.fit(X, y, cost="quantile:0.4")
    assert_allclose(estimates(result), by_linear_program(X, y, 0.4), rtol=1e-9)


def test_a_sparse_quantile_of_tied_values_has_exact_zeros():
    X, y = (part[::10] for part in dataset("fair"))
    y = y * (np.arange(len(y)) % 2)
    assert not QuantileRegressor(alpha=0.001).fit(X, y).coef_.any()
    assert not tl.fit(X, y, cost="quantile:0.5", l1=0.001).coef.any()


def test_robust_errors_of_a_quantile_allow_unequal_variances(rng):
    x = rng.uniform(0.2, 3, 20_000) ** 2
    result = tl.fit(x, x * (1 + rng.normal(size=len(x))), cost="quantile:0.5")
    A = np.c_[np.ones(len(x)), x]
    bread = np.linalg.inv(A.T @ (A / x[:, None]) / np.sqrt(2 * np.pi))  # the true densities
    expected = np.sqrt(np.diag(bread @ A.T @ A @ bread) / 4)
    assert errors(result, "HC0")[1] == pytest.approx(expected[1], rel=0.15)


@pytest.mark.parametrize("cost", ["huber", "quantile:0.5"])
def test_medians_by_counting_give_the_same_fit(rng, cost, limits):
    X, y = made_for(cost, rng)
    expected = tl.fit(X, y, cost=cost).inference()
    limits(sorted_values=0)
    limits(array_rows=100)
    found = tl.fit(X, y, cost=cost).inference()
    assert_allclose([found.estimate, found.stderr], [expected.estimate, expected.stderr], rtol=1e-8)


def test_a_fit_and_its_statistics_in_inference_mode(rng):
    X, y = made_for("logistic", rng)
    with torch.inference_mode():
        inside = str(tl.fit(torch.tensor(X), torch.tensor(y), cost="logistic"))
    assert inside == str(tl.fit(X, y, cost="logistic"))


@pytest.mark.parametrize("cost", ["logistic", "poisson", lambda h, y: (h.exp() - y * h).mean()])
def test_the_rows_figures_in_inference_mode(rng, cost):
    X, y = made_for("logistic", rng)

    def figures():
        result = tl.fit(X, y, cost=cost)
        return [*result.leverage, *result.cooks_distance, result.durbin_watson]

    with torch.inference_mode():
        inside = figures()
    assert_allclose(inside, figures())
