"""Every kind of fit against every public attribute and method of its result."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_linnerud
from sklearn.linear_model import Ridge

import torch_linreg as tl
from torch_linreg import plots

ROWS = 48
PENALTIES = {
    "none": {},
    "l2": {"l2": 0.1},
    "l1": {"l1": 0.01},
    "l2 by column": {"l2": [0.0, 0.1, 0.2, 0.3]},
    "l2 cv": {"l2": "cv", "folds": 2},
    "l1 cv": {"l1": "cv", "folds": 2},
}
COSTS = {
    "squares": "squares",
    "logistic": "logistic",
    "softmax": "softmax",
    "poisson": "poisson",
    "huber": "huber:1",
    "quantile": "quantile:0.7",
    "own": lambda h, y: (h - y).cosh().log().mean(),
}
SHAPES = [
    "plain",
    "two targets",
    "dependent, two targets",
    "one column of y, weights, no intercept",
]
REFUSED = {"prediction_interval", "classify"}  # which say so where they do not apply


def data(rng, cost, shape):
    X = rng.normal(size=(ROWS, 4))
    if "dependent" in shape:
        X[:, 3] = X[:, 1] - X[:, 2]
    h = X[:, :2] * [0.8, 0.05]  # so that each target chooses its own penalty
    y = h + rng.logistic(size=h.shape) / 2
    if cost == "logistic":
        y = 1.0 * (y > 0)
    if cost == "poisson":
        y = 1.0 * rng.poisson(np.exp(h))
    if cost == "softmax":
        classes = np.digitize(y[:, 0], [-0.5, 0.5])
        return X, np.eye(3)[classes] if "two targets" in shape else classes
    if shape == "plain":
        return X, y[:, 0]
    return X, y if "two targets" in shape else y[:, :1]


def read_all(result, X):
    """Each must give a value, but for the few that may refuse with a reason."""
    arguments = {"predict": [X], "classify": [X], "prediction_interval": [X], "test": ["x0"]}
    for name in dir(result):
        if name.startswith("_"):
            continue
        value = getattr(result, name)
        try:
            if inspect.ismethod(value):
                value(*arguments.get(name, []))
        except tl.InputError:
            if name not in REFUSED:
                raise


def kinds():
    for cost in COSTS:
        for penalty in PENALTIES:
            if (cost, penalty) == ("quantile", "l1 cv"):
                continue  # it takes seconds, and its result is of the same kind as with l2
            is_slow = "cv" in penalty and cost != "squares"
            for shape in SHAPES[2:3] if is_slow else SHAPES:
                yield cost, penalty, shape


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "penalty", "shape"), list(kinds()))
def test_every_method(rng, cost, penalty, shape):
    X, y = data(rng, cost, shape)
    options = dict(PENALTIES[penalty])
    if "weights" in shape:
        options |= {"weights": rng.uniform(1, 3, ROWS), "intercept": False}
    result = tl.fit(X, y, cost=COSTS[cost], **options)
    read_all(result, X)

    h = torch.from_numpy(X @ result.coef.T + result.intercept)
    expected = result.cost.expected(h) if result.cost else h
    assert_allclose(result.predict(X), expected, atol=1e-10)
    assert_allclose(result.model(X).detach().reshape(h.shape), h, atol=1e-10)
    for robust in "classical", "HC1":
        summary = result.summary(robust=robust)
        for text in str(summary), summary.to_markdown(), summary.to_latex(), summary._repr_html_():
            assert "x3" in text
        assert len(result.inference(robust=robust).to_frame()) >= 4
        result.covariance(robust)
    for twin in pickle.loads(pickle.dumps(result)), copy.deepcopy(result):
        assert str(twin) == str(result)
        assert_allclose(twin.predict(X), expected, atol=1e-10)
    if result.path:
        assert plots.plot_path(result).data


def test_each_target_of_linnerud_gets_its_own_ridge():
    X, Y = load_linnerud(return_X_y=True)
    result = tl.fit(X, Y, l2="cv")
    assert len(set(result.l2)) > 1
    assert_allclose(result.predict(X), Ridge(result.l2 * len(X)).fit(X, Y).predict(X))
    assert str(result).count("Penalty: l2") == 3
    assert_allclose(tl.LinearRegressor(l2="cv").fit(X, Y).predict(X), result.predict(X))


TABLES = {
    "counts": {"weights": "count", "weights_are": "counts", "holdout": 0.2},
    "sampling": {"weights": "count", "weights_are": "sampling", "cluster": "group"},
    "precision": {"weights": "count", "weights_are": "precision", "hac": 2, "time": "day"},
    "penalised": {"weights": "count", "l2": 0.1, "missing": "fill", "holdout_by": "day"},
}


@pytest.mark.slow
@pytest.mark.parametrize("options", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("cost", [cost for cost in COSTS.values() if isinstance(cost, str)])
def test_every_output_of_a_table(rng, command, tmp_path, cost, options):
    X, y = data(rng, cost, "plain")
    table = pd.DataFrame(X).add_prefix("x").assign(x3=X[:, 0] + X[:, 1], y=y)
    table["kind"] = np.resize(["a", "b", "b"], ROWS)
    table["group"] = np.arange(ROWS) % 8
    table["count"] = rng.integers(1, 4, ROWS)
    table["day"] = rng.permutation(ROWS)
    table.loc[5, "x2"] = np.nan
    table.to_csv(path := tmp_path / "table.csv", index=False)
    options = options | {"formula": "y ~ x0 + x1 + x2 + x3 + kind", "cost": cost}
    result = tl.fit_table(path, **options)
    read_all(result.fit, result.model.predictor.centre[None])

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    files = "--out", tmp_path / "model", "--report", tmp_path / "report.html"
    found = command("fit", path, *flags, *files, "--json", "--test", "kind")
    assert found.code == 0
    assert found.json["coefficients"] == result.model.coefficients
    loaded = tl.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    for text in str(loaded), loaded.to_csv(), loaded.to_markdown(), loaded.to_latex():
        assert "kind=b" in text
    np.testing.assert_equal(loaded.predict(path).prediction, result.predict(path).prediction)
