import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_linreg as tl


@pytest.fixture
def problem(rng):
    X = pd.DataFrame(rng.normal(size=(500, 3)), columns=["a", "b", "c"])
    return X, X @ [1, 2, 3] + rng.normal(size=500)


@pytest.mark.slow
@parametrize_with_checks(
    [
        tl.LinearRegressor(),
        tl.LinearRegressor(cost="huber:1", l2=0.01),
        tl.LinearRegressor(l1=0.01),
        tl.LinearClassifier(),
    ]
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_in_a_pipeline_and_a_search(problem):
    ours, theirs = (
        cross_val_score(make_pipeline(StandardScaler(), estimator), *problem)
        for estimator in (tl.LinearRegressor(), LinearRegression())
    )
    assert_allclose(ours, theirs, rtol=1e-12)
    search = GridSearchCV(tl.LinearRegressor(), {"l2": [10.0, 0.0]}).fit(*problem)
    assert search.best_params_ == {"l2": 0.0}


def test_names_memory_maps_and_pickles(problem, tmp_path):
    X, y = problem
    fitted = tl.LinearRegressor().fit(X, y)
    assert list(fitted.feature_names_in_) == ["a", "b", "c"]
    with pytest.raises(ValueError, match="order"):
        fitted.predict(X[["b", "a", "c"]])
    assert len(pickle.dumps(fitted)) < 2000
    expected = LinearRegression().fit(X, y)
    assert_allclose(pickle.loads(pickle.dumps(fitted)).predict(X), expected.predict(X))
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_allclose(tl.LinearRegressor().fit(mapped, y).coef_, expected.coef_)


def test_a_labelled_penalty_is_matched_by_name(problem):
    by_name = tl.LinearRegressor(l2=pd.Series({"c": 9, "a": 0, "b": 0})).fit(*problem)
    assert_allclose(by_name.coef_, tl.fit(*problem, l2=[0, 0, 9]).coef)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_is_logistic_regression(problem, rng, classes):
    X, y = problem
    y = pd.qcut(y + 5 * rng.normal(size=500), classes, labels=list("abc")[:classes]).astype(str)
    ours = tl.LinearClassifier().fit(X, y)
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-14).fit(X, y)
    assert_allclose(ours.predict_proba(X), peer.predict_proba(X), rtol=1e-8)
    assert (ours.predict(X) == peer.predict(X)).all()
    assert (ours.l2_, ours.coef_.shape) == (0, peer.coef_.shape)


def test_separated_classes_get_a_penalty_unless_none_was_asked_for(problem):
    X, y = problem[0], problem[0].a > 0
    ours, peer = (
        tl.LinearClassifier().fit(X, y),
        LogisticRegression(solver="newton-cholesky", tol=1e-14),
    )
    assert_allclose(ours.coef_, peer.fit(X, y).coef_, rtol=1e-8)
    assert ours.l2_ == 1 / 500
    with pytest.raises(tl.NoMinimumError, match="separated by 'a'"):
        tl.LinearClassifier(l2=0).fit(X, y)


def test_the_regressor_predicts_rates_at_a_chosen_penalty(problem, rng):
    X, y = problem[0], rng.poisson(np.exp(problem[1] / 10))
    ours = tl.LinearRegressor(cost="poisson", l2="cv", folds=2).fit(X, y)
    peer = PoissonRegressor(alpha=ours.l2_, solver="newton-cholesky", tol=1e-14).fit(X, y)
    assert_allclose(ours.predict(X), peer.predict(X), rtol=1e-9)
