import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_linreg as tl


@pytest.fixture
def problem(rng):
    X = pd.DataFrame(rng.normal(size=(500, 3)), columns=["a", "b", "c"])
    return X, X @ [1, 2, 3] + rng.normal(size=500)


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
