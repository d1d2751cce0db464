"""l1 and the elastic net on squares, and penalties chosen by cross-validation."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peers import estimates, made_for
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet, LassoCV, LogisticRegression, Ridge, lars_path
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch.utils.data import DataLoader, TensorDataset

import torch_linreg as tl


@pytest.fixture
def wide(rng):
    X = rng.normal(size=(2100, 600))
    y = X[:, :5] @ [3, -2, 2, 1.5, -1] + rng.normal(size=2100)
    return X[:100], y[:100], X[100:], y[100:]


@pytest.mark.parametrize(("l1", "l2"), [(3, 0), (0.7, 0.3), (1e4, 0)])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_elastic_net_is_scikit_learns(rng, device, l1, l2, intercept):
    (X, y), v = load_diabetes(return_X_y=True, scaled=False), rng.uniform(size=442)
    peer = ElasticNet(
        l1 + l2, l1_ratio=l1 / (l1 + l2), fit_intercept=intercept, tol=1e-14, max_iter=10**6
    )
    peer.fit(X, y, sample_weight=v)
    result = tl.fit(X, y, l1=l1, l2=l2, weights=v, intercept=intercept, device=device)
    assert_allclose(estimates(result), np.append(peer.intercept_, peer.coef_), rtol=1e-9)
    assert result.r2 == pytest.approx(
        1 - v @ (y - peer.predict(X)) ** 2 / (v @ (y - intercept * np.average(y, weights=v)) ** 2)
    )


@pytest.mark.parametrize("l1", [0.3, 1e-3])
def test_the_lasso_with_more_columns_than_rows(wide, l1):
    X, y = wide[:2]
    exact = lars_path(X - X.mean(axis=0), y - y.mean(), method="lasso", alpha_min=l1)[2][:, -1]
    assert_allclose(tl.fit(X, y, l1=l1).coef, exact * (abs(exact) > 1e-14), rtol=1e-8)


def test_the_lasso_on_dependent_and_nearly_dependent_columns(rng):
    X = rng.normal(size=(200, 3))
    y = X @ [1, 2, 0] + rng.normal(size=200)
    twice = tl.fit(np.c_[X, X[:, 0], np.ones(200)], y, l1=0.1).coef
    assert_allclose(twice[:3] + np.array([twice[3], 0, 0]), tl.fit(X, y, l1=0.1).coef, rtol=1e-10)

    X[:, 1] = X[:, 0] + 1e-5 * X[:, 1]  # while no sign changes, the lasso only moves the target
    signs, centred = np.sign(tl.fit(X, y).coef), X - X.mean(axis=0)
    moved = y - 200 * 1e-8 * np.linalg.pinv(centred).T @ signs
    assert_allclose(tl.fit(X, y, l1=1e-8).coef, tl.fit(X, moved).coef, rtol=1e-8)


def test_l1_by_column_and_from_condensed_rows(rng):
    X, y = made_for("squares", rng)
    each = np.array([1e-2, 1e4, 2.0])
    result = tl.fit(tl.Condensed().add(X, y), l1=each)
    assert result.coef[1] == 0
    assert_allclose(result.coef * each, tl.fit(X / each, y, l1=1).coef, rtol=1e-9)
    assert_allclose(result.l1, each)


def test_the_lassos_path_is_that_of_lasso_cv(rng):
    X, folds = rng.normal(size=(200, 30)), np.arange(200) // 50
    y = X[:, :3].sum(axis=1) + rng.normal(size=200)
    peer = LassoCV(cv=PredefinedSplit(folds), tol=1e-13, max_iter=10**5).fit(X, y)
    result = tl.fit(X, y, l1="cv", folds=folds)
    assert_allclose(result.path.l1, peer.alphas_, rtol=1e-10)
    assert_allclose(result.path.error, peer.mse_path_.mean(axis=1), rtol=1e-9)
    assert_allclose(result.path.stderr, peer.mse_path_.std(axis=1, ddof=1) / 2, rtol=1e-8)
    assert result.l1 == pytest.approx(peer.alpha_)
    assert_allclose(result.coef, peer.coef_, rtol=1e-8)
    assert_allclose(result.path.coef[result.path.error.argmin()], peer.coef_, rtol=1e-8)
    assert "on raw columns" in str(result)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_five_effects_among_600_in_sorted_rows(wide):
    X, y, new_X, new_y = wide
    ours, peer = tl.fit(X[y.argsort()], np.sort(y), l1="cv"), LassoCV().fit(X, y)
    assert np.mean((ours.predict(new_X) - new_y) ** 2) < 1.05 * np.mean(
        (peer.predict(new_X) - new_y) ** 2
    )


def test_ridge_has_a_penalty_for_each_target(rng, device):
    X, v = rng.normal(size=(120, 20)) * np.geomspace(1e-3, 1e3, 20), rng.uniform(size=120)
    Y = np.outer(X @ (1 / X.std(axis=0)), [0.01, 10]) + rng.normal(size=(120, 2))
    folds = rng.choice(list("abc"), 120)
    result = tl.fit(X, Y, l2="cv", weights=v, folds=folds, device=device)
    assert result.l2[0] > 1e4 * result.l2[1]

    def ridge(rows, y, l2):
        return Ridge(l2 * v[rows].sum(), solver="svd").fit(X[rows], y[rows], v[rows])

    for y, tried, errors, l2, coef in zip(
        Y.T, result.path.l2, result.path.error, result.l2, result.coef, strict=True
    ):
        assert l2 == tried[errors.argmin()]
        assert_allclose(coef, ridge(v > 0, y, l2).coef_, rtol=1e-7)
        for at in 0, 30, -1:
            held = [
                ridge(folds != fold, y, tried[at]).predict(X) * (folds == fold) for fold in "abc"
            ]
            assert errors[at] == pytest.approx(
                np.average((sum(held) - y) ** 2, weights=v), rel=1e-6
            )


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_the_path_reaches_small_units_and_small_noise(rng, penalty):
    X = rng.normal(size=(200, 3)) * [1e4, 1, 1e-3]
    result = tl.fit(X, X @ [1e-4, 1, 1e3] + 1e-4 * rng.normal(size=200), **{penalty: "cv"})
    assert_allclose(result.coef, [1e-4, 1, 1e3], rtol=1e-4)


def test_both_penalties_at_once(rng):
    X = rng.normal(size=(60, 1)) + 0.1 * rng.normal(size=(60, 40))
    y = X.mean(axis=1) + rng.normal(size=60)
    folds = np.arange(60) % 3
    both = tl.fit(X, y, l1="cv", l2="cv", folds=folds)
    path = both.path
    for at in 5, np.flatnonzero(path.l2 == 0.1)[10], path.error.argmin():
        l1, l2 = path.l1[at], path.l2[at]
        peer = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-13, max_iter=10**6)
        held = cross_val_predict(peer, X, y, cv=PredefinedSplit(folds))
        assert path.error[at] == pytest.approx(np.mean((held - y) ** 2), rel=1e-8)
    assert_allclose(both.coef, peer.fit(X, y).coef_, rtol=1e-7)


class Counted:
    def __init__(self, batches):
        self.batches, self.readings = batches, 0

    def __iter__(self):
        self.readings += 1
        return iter(self.batches)


@pytest.fixture
def unheld(limits):
    limits(small_problem=0, copied_numbers=0, gathered_rows=100)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("folds", [4, np.arange(300) // 70], ids=["count", "labels"])
def test_squares_need_one_reading(rng, unheld, penalty, folds):
    (X, y), v = made_for("squares", rng), np.geomspace(1, 100, 300) * (np.arange(300) >= 30)
    source = Counted([(X[i : i + 30], y[i : i + 30], v[i : i + 30]) for i in range(0, 300, 30)])
    whole = tl.fit(X, y, weights=v, folds=folds, **{penalty: "cv"})
    for given in source, iter(source.batches):
        streamed = tl.fit(given, folds=folds, **{penalty: "cv"})
        assert_allclose(streamed.path.error, whole.path.error, rtol=1e-9)
        assert_allclose(streamed.coef, whole.coef, rtol=1e-8)
    assert source.readings == 1


@pytest.mark.slow
def test_another_cost_is_judged_by_its_own_held_out_mean(rng, device):
    X, folds = rng.normal(size=(90, 4)), np.arange(90) % 3
    y = X[:, 0] + rng.logistic(size=90) > 0
    result = tl.fit(X, y, cost="logistic", l2="cv", folds=folds, device=device)
    peer = LogisticRegression(C=1 / (60 * result.l2), solver="newton-cholesky", tol=1e-12)
    held = cross_val_predict(peer, X, y, cv=PredefinedSplit(folds), method="predict_proba")
    assert result.path.error.min() == pytest.approx(log_loss(y, held), rel=1e-5)
    assert 0 < result.path.error.argmin() < len(result.path.l2) - 1


@pytest.mark.slow
@pytest.mark.parametrize("cost", ["softmax", "poisson", "huber", "quantile:0.5"])
def test_the_l1_path_of_any_cost_starts_where_all_are_zero(rng, cost):
    X, y = made_for(cost, rng, 60, 2)
    path = tl.fit(X / X.std(axis=0), y, cost=cost, l1="cv", folds=2).path
    assert abs(path.coef[0]).max() < 1e-2 * abs(path.coef[-1]).max()
    assert path.coef[1].any()


def test_a_stream_keeps_its_rows_in_their_folds(rng, unheld):
    X, y = made_for("poisson", rng, columns=1)
    batches = [(X[:150], y[:150]), (X[150:], y[150:])]
    asked = {"cost": "poisson", "l1": "cv", "folds": 2}
    assert_allclose(
        tl.fit(batches, **asked).path.error, tl.fit(X, y, **asked).path.error, rtol=1e-8
    )

    class Shuffled:
        def __iter__(self):
            orders.append(rng.permutation(300))
            yield X[orders[-1]], y[orders[-1]]

    orders = []
    found = tl.fit(Shuffled(), **asked)
    (order,) = orders
    assert_allclose(found.path.error, tl.fit(X[order], y[order], **asked).path.error, rtol=1e-8)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"l1": -1}, "negative"),
        ({"l1": "auto"}, "'cv'"),
        ({"l1": [1, 2]}, "one per column"),
        ({"l2": "cv", "folds": 1}, "2 or more"),
        ({"l2": "cv", "folds": [1, 2]}, "2 labels, but 300 rows"),
        ({"l2": "cv", "folds": np.zeros(300)}, "two folds"),
        ({"l2": "cv", "folds": np.r_[np.arange(299) % 2, np.nan]}, "no label at row 299"),
        ({"l2": "cv", "folds": 5000}, "limit is 1,000"),
    ],
)
def test_bad_settings(rng, options, words):
    with pytest.raises(tl.InputError, match=words):
        tl.fit(*made_for("squares", rng), **options)


def test_condensed_rows_have_no_folds(rng):
    with pytest.raises(tl.InputError, match="no folds"):
        tl.fit(tl.Condensed().add(*made_for("squares", rng)), l2="cv")


def test_many_nearly_dependent_rows_are_read_again(rng, limits):
    limits(small_problem=0)
    X = rng.normal(size=(2000, 1)) + 1e-3 * rng.normal(size=(2000, 3))
    y = X @ [1, -2, 3] + 1e-4 * rng.normal(size=2000)
    moved = y - 2000 * 1e-9 * np.linalg.pinv(X - X.mean(axis=0)).T @ [1, -1, 1]
    result = tl.fit(X, y, l1=1e-9)
    assert not result.evidence.compensated
    assert_allclose(result.coef, tl.fit(X, moved).coef, rtol=1e-11)
    assert result.measures["root mean squared error"] == pytest.approx(
        np.std(y - result.predict(X))
    )


def test_labels_are_refused_for_a_loader_that_shuffles(rng):
    rows = TensorDataset(*map(torch.tensor, made_for("squares", rng)))
    with pytest.raises(tl.InputError, match="shuffle=False"):
        tl.fit(DataLoader(rows, 50, shuffle=True), l2="cv", folds=np.arange(300) // 100)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_a_class_that_one_fold_has_to_itself(rng, penalty):
    X, y = made_for("softmax", rng)
    X, folds = (X - X.mean(axis=0)) / X.std(axis=0), np.arange(300) % 3
    y[[0, 3]] = 3
    result = tl.fit(X, y, cost="softmax", folds=folds, **{penalty: "cv"})
    assert np.isfinite(result.path.error).all()
    fixed = tl.fit(X, y, cost="softmax", **{penalty: getattr(result, penalty)})
    assert_allclose(result.predict(X), fixed.predict(X), rtol=1e-8)

    common = tl.fit(X[y < 3], y[y < 3], cost="softmax", folds=folds[y < 3], **{penalty: "cv"})
    assert_allclose(result.predict(X)[:, :3], common.predict(X), atol=0.1)


def test_two_classes_of_which_one_fold_has_one_to_itself(rng):
    X, folds = rng.normal(size=(60, 2)), np.arange(60) % 3
    with pytest.raises(tl.NoMinimumError, match="Without one of the folds"):
        tl.fit(X, np.isin(np.arange(60), [0, 3]), cost="logistic", l2="cv", folds=folds)
