"""Candidates, splitters, leaving out each row, and when a path may end."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peers import made_for
from scipy.special import expit
from sklearn import model_selection as selection
from sklearn.linear_model import LogisticRegression, RidgeCV

import torch_linreg as tl

CANDIDATES = [1e-3, 10.0, 0.1]
SPLITTERS = [
    selection.KFold(3, shuffle=True, random_state=0),
    selection.TimeSeriesSplit(3, gap=5),
    selection.ShuffleSplit(1, random_state=0),
    selection.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    list(selection.GroupKFold(3).split(np.zeros(300), groups=np.arange(300) // 20)),
]


@pytest.mark.parametrize("splitter", SPLITTERS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("cost", ["squares", "logistic"])
@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("columns", [3, 320])
def test_candidates_on_a_splitters_folds(rng, splitter, cost, penalty, columns):
    X, y = made_for(cost, rng)
    X = np.c_[X, rng.normal(size=(300, columns - 3))]
    result = tl.fit(X, y, cost=cost, folds=splitter, candidates=[0.03, 10, 0.1], **{penalty: "cv"})
    assert getattr(result.path, penalty).tolist() == [10, 0.1, 0.03]

    pairs = splitter if isinstance(splitter, list) else list(splitter.split(X))
    formula = tl.costs.named(cost)
    expected = []
    for value in 10, 0.1, 0.03:
        fits = (tl.fit(X[at], y[at], cost=cost, **{penalty: value}) for at, _ in pairs)
        errors = [
            formula(own.model(X[at]), y[at]).item()
            for own, (_, at) in zip(fits, pairs, strict=True)
        ]
        expected.append(np.average(errors, weights=[len(at) for _, at in pairs]))
    expected = np.multiply(expected, 2 if cost == "squares" else 1)
    assert_allclose(result.path.error, expected, rtol=1e-8 if cost == "squares" else 2e-3)
    assert getattr(result, penalty) == [10, 0.1, 0.03][expected.argmin()]
    assert "those that were given" in str(result)


def test_a_splitter_takes_tensors_and_batches(rng, device):
    X, y = made_for("softmax", rng)
    options = {"cost": "softmax", "l2": "cv", "candidates": CANDIDATES}
    options["folds"] = selection.StratifiedKFold(3)
    expected = tl.fit(X, y, **options).path.error
    X, y = (torch.tensor(each, device=device) for each in (X, y))
    assert_allclose(tl.fit(X, y, **options).path.error, expected)
    assert_allclose(
        tl.fit(zip(X.split(70), y.split(70), strict=True), **options).path.error, expected
    )


def test_a_splitter_inside_an_outer_search(rng):
    X, y = made_for("logistic", rng)
    groups = np.arange(300) // 10
    inner = tl.LinearClassifier(l2="cv", candidates=CANDIDATES, folds=selection.StratifiedKFold(2))
    search = selection.GridSearchCV(inner, {"fit_intercept": [True, False]}, error_score="raise")
    assert search.fit(X, y).best_estimator_.l2_ in CANDIDATES

    inner.set_params(folds=selection.GroupKFold(2))
    found = selection.cross_validate(
        inner, X, y, cv=2, params={"groups": groups}, return_estimator=True, return_indices=True
    )
    at = found["indices"]["train"][0]
    pairs = list(selection.GroupKFold(2).split(at, groups=groups[at]))
    expected = tl.fit(X[at], y[at], cost="logistic", l2="cv", candidates=CANDIDATES, folds=pairs)
    assert_allclose(found["estimator"][0].path_.error, expected.path.error)


@pytest.mark.parametrize("shape", [(60, 5), (30, 50), (30, 260)])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_leaving_out_each_row_is_ridge_cvs(rng, device, shape, intercept, weighted):
    X = rng.normal(size=shape) + 2
    Y = X[:, :2] + rng.normal(size=(len(X), 2)) * [0.01, 5]
    v = rng.uniform(0.5, 3, len(X)) if weighted else np.ones(len(X))
    options = {"weights": v if weighted else None, "intercept": intercept, "device": device}
    result = tl.fit(X, Y, l2="cv", folds="loo", **options)
    alphas = result.path.l2[0, ::5] * v.sum()
    peer = RidgeCV(alphas, fit_intercept=intercept, store_cv_results=True).fit(X, Y, v)
    assert_allclose(result.path.error[:, ::5], peer.cv_results_.sum(axis=0) / v.sum(), rtol=1e-6)
    if not weighted:
        stderr = peer.cv_results_.std(axis=0, ddof=1) / len(X) ** 0.5
        assert_allclose(result.path.stderr[:, ::5], stderr, rtol=1e-6)
    best = result.path.coef[[0, 1], result.path.error.argmin(axis=1)]
    assert_allclose(best, result.coef, atol=1e-7 * abs(best).max())
    assert result.path.folds == len(X)
    assert "single rows" in str(result)


def test_leaving_out_each_row_of_a_generator(rng):
    X, y = made_for("squares", rng)
    found = tl.fit(iter([(X[:100], y[:100]), (X[100:], y[100:])]), l2="cv", folds="loo")
    assert_allclose(found.path.error, tl.fit(X, y, l2="cv", folds="loo").path.error)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("cost", ["squares", "logistic"])
@pytest.mark.parametrize("columns", [3, 220])
def test_chosen_penalties_can_be_given_back(rng, penalty, cost, columns):
    X = rng.normal(size=(120, columns))
    Y = X[:, :3] + rng.normal(size=(120, 3)) * [0.3, 1, 30]
    Y = Y > 0 if cost == "logistic" else Y
    chosen = tl.fit(X, Y, cost=cost, folds=2, **{penalty: "cv"})
    values = getattr(chosen, penalty)
    assert len(set(values)) > 1
    again = tl.fit(X, Y, cost=cost, **{penalty: values[:, None]})
    assert_allclose(again.coef, chosen.coef, rtol=1e-9)
    assert_allclose(getattr(again, penalty), values)

    each = values[:, None] * rng.uniform(0.5, 2, (3, columns))
    together = tl.fit(X, Y, cost=cost, **{penalty: each})
    for at in range(3):
        alone = tl.fit(X, Y[:, at], cost=cost, **{penalty: each[at]})
        assert_allclose(together.coef[at], alone.coef, atol=1e-9 * abs(alone.coef).max())
    assert "by column" in str(together)


def test_a_path_ends_once_its_error_has_turned(rng):
    X = rng.normal(size=(300, 60))
    y = rng.random(300) < expit(X[:, :10].sum(axis=1) / 2)
    path = tl.fit(X, y, cost="logistic", l2="cv").path
    assert 2 <= len(path.l2) - 1 - path.error.argmin() <= 6
    whole = tl.fit(X, y, cost="logistic", l2="cv", candidates=10.0 ** np.arange(-6, 4, 0.25))
    assert whole.l2 == pytest.approx(path.l2[path.error.argmin()])


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("hidden", ["in small units", "in a difference"])
def test_a_path_goes_on_for_a_signal_that_enters_late(rng, penalty, hidden):
    signal = rng.normal(size=400)
    X = rng.normal(size=(400, 40))
    X[:, 0] = 0.02 * signal + X[:, 1] if hidden == "in a difference" else 1e-3 * signal
    result = tl.fit(X, rng.random(400) < expit(4 * signal), cost="logistic", **{penalty: "cv"})
    assert result.path.error.min() < 0.55


def test_a_quantiles_path_is_near_that_of_exact_fits(rng):
    X, y = made_for("quantile:0.8", rng)
    folds = np.arange(300) % 2
    result = tl.fit(X, y, cost="quantile:0.8", l1="cv", folds=folds)
    for l1, error in zip(result.path.l1[1::6], result.path.error[1::6], strict=True):
        fits = [tl.fit(X[folds != k], y[folds != k], cost="quantile:0.8", l1=l1) for k in (0, 1)]
        each = [result.cost(fits[k].predict(X[folds == k]), y[folds == k]) for k in (0, 1)]
        assert error == pytest.approx(np.mean(each), rel=5e-3)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5.0, 2: 0.5}])
@pytest.mark.parametrize("weighted", [False, True])
def test_class_weights_are_scikit_learns(rng, class_weight, weighted):
    X, y = made_for("softmax", rng)
    y = np.unique(y, return_inverse=True)[1]
    v = rng.uniform(0.5, 2, 300) if weighted else None
    options = {"class_weight": class_weight, "solver": "newton-cholesky", "tol": 1e-13}
    peer = LogisticRegression(C=np.inf, **options).fit(X, y, v)
    found = tl.LinearClassifier(class_weight=class_weight).fit(X, y, v)
    assert_allclose(found.predict_proba(X), peer.predict_proba(X), rtol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_module", [False, True])
def test_a_cross_entropy_with_class_weights_gets_advice_that_works(rng, dtype, is_module):
    X, y = made_for("softmax", rng)
    y = np.unique(y, return_inverse=True)[1]
    weight = torch.linspace(0.5, 3, y.max() + 1, dtype=dtype)
    cost = torch.nn.CrossEntropyLoss(weight)
    with pytest.raises(tl.InputError, match=r"weights=weight\[y\]"):
        tl.fit(X, y, cost=cost if is_module else lambda h, y: cost(h, y))
    model = tl.fit(X, y, cost="softmax", weights=weight[y]).model
    cost.double()(model(X), torch.tensor(y)).backward()
    assert model.weight.grad.abs().max() < 1e-9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"candidates": [1]}, "Give l2='cv'"),
        ({"l2": "cv", "candidates": []}, "list of penalties"),
        ({"l2": "cv", "candidates": [1, -1]}, "negative"),
        ({"l2": "cv", "folds": "leave one out"}, "Use 'loo'"),
        ({"l1": "cv", "folds": "loo"}, "no l1"),
        ({"l2": "cv", "folds": "loo", "cost": "huber"}, "for squares"),
        ({"l2": "cv", "folds": selection.GroupKFold()}, "For groups"),
        ({"l2": "cv", "folds": selection.LeavePOut(2)}, "over 1,000 splits"),
        ({"l2": "cv", "folds": [([0, 1], [300])]}, "cannot split these 300 rows"),
        ({"l2": "cv", "folds": [([0, 1, 2], [2, 3])]}, "on both sides"),
        ({"l2": "cv", "folds": [([0, 1, 1], [2, 3])]}, "a row twice"),
        ({"l2": "cv", "candidates": [np.inf]}, "finite"),
        ({"l2": [1, 2]}, r"l2\[:, None\]"),
        ({"l2": [[1], [2]], "l1": "cv"}, "Beside 'cv'"),
    ],
)
def test_bad_choices(rng, options, words):
    X, y = made_for("squares", rng)
    with pytest.raises(tl.InputError, match=words):
        tl.fit(X, np.c_[y, y], **options)


@pytest.mark.parametrize("columns", [60, 400])
def test_leaving_out_each_wide_row_at_faint_penalties(rng, columns):
    X = 1e5 * rng.normal(size=(30, columns))
    y = X[:, :3].sum(axis=1) / 1e5 + rng.normal(size=30)
    errors = []
    for rest, (row,) in selection.LeaveOneOut().split(X):
        centre = X[rest].mean(axis=0)
        coef = np.linalg.lstsq(X[rest] - centre, y[rest] - y[rest].mean())[0]
        errors.append((X[row] - centre) @ coef + y[rest].mean() - y[row])
    path = tl.fit(X, y, l2="cv", folds="loo", candidates=[1e-2, 1e-6, 0]).path
    assert_allclose(path.error, np.mean(np.square(errors)), rtol=1e-8)


def test_a_candidate_with_no_minimum_is_passed_over():
    x = np.arange(20.0)
    result = tl.fit(x, x > 9, cost="logistic", l2="cv", candidates=[0, 0.1])
    assert result.l2 == 0.1
    assert np.isnan(result.path.error[1])


def test_splits_of_a_loader_that_shuffles_are_refused(rng):
    rows = torch.utils.data.TensorDataset(*map(torch.tensor, made_for("logistic", rng)))
    loader = torch.utils.data.DataLoader(rows, 50, shuffle=True)
    with pytest.raises(tl.InputError, match="shuffle=False"):
        tl.fit(loader, cost="logistic", l2="cv", folds=SPLITTERS[-1])
