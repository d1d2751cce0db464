"""What the one driver promises: plain autograd on small problems, and one wait a step."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peers import made_for
from second_device import pretend

import torch_linreg as tl

COSTS = ["logistic", "softmax", "poisson", "huber", "quantile:0.3"]


def own(h, y):
    return (h - y).cosh().log().mean()


@pytest.mark.parametrize("cost", [*COSTS, own, "squares"])
@pytest.mark.parametrize("penalty", [{}, {"l1": 0.01}])
def test_a_small_fit_differentiates_the_cost_of_the_models_prediction(
    rng, monkeypatch, cost, penalty
):
    """With the prediction cut from the graph, autograd finds no gradient but the penalty's."""
    X, y = made_for("huber" if cost is own else cost, rng)
    forward = tl.LinearModel.forward
    gradients = []

    def watched(model, Z):
        h = forward(model, Z)
        h.register_hook(gradients.append)
        return 0 * h + h.detach()

    assert tl.fit(X, y, cost=cost, max_steps=1, allow_unconverged=True, **penalty).coef.any()
    monkeypatch.setattr(tl.LinearModel, "forward", watched)
    result = tl.fit(X, y, cost=cost, max_steps=1, allow_unconverged=True, **penalty)
    assert gradients
    assert not result.coef.any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")
@pytest.mark.parametrize("cost", ["logistic", "softmax", "poisson"])
@pytest.mark.parametrize("in_memory", [True, False])
def test_the_host_waits_once_a_step(rng, limits, cost, in_memory):
    if not in_memory:
        limits(small_problem=0, array_rows=64)
    X, y = made_for(cost, rng)

    def waits(steps):
        with pretend() as gpu:
            data = torch.tensor(X).cuda(), torch.tensor(y).cuda()
            result = tl.fit(*data, cost=cost, l2=0.01, max_steps=steps, allow_unconverged=True)
        assert result.steps == steps
        return gpu.syncs.total()

    assert waits(4) - waits(2) == 2


def test_a_logistic_fit_enters_few_files(rng):
    X, y = made_for("logistic", rng)
    tl.fit(X, y, cost="logistic")  # which imports them
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename)))
    try:
        tl.fit(X, y, cost="logistic")
    finally:
        sys.setprofile(None)
    ours = sorted(path.name for path in entered if Path(tl.__file__).parent in path.parents)
    assert {"model.py", "costs.py", "loop.py"} <= set(ours)
    assert len(ours) <= 25, ours


def test_results_are_frozen():
    X, y = tl.load_houses()
    table = tl.fit_table({"x": X[:, 0].numpy(), "y": y.numpy()}, "y", robust="HC1")
    for result, name in (tl.fit(X, y), "coef"), (table, "fit"), (table.model.predictor, "coef"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(result, name, None)


def test_every_interface_predicts_about_the_centre(rng):
    """w·x + b loses four digits to an offset of 1e12."""
    x = 1e12 + rng.integers(1000, size=50)
    y = 0.3 * (x - 1e12) + 1
    found = [
        tl.fit(x, y).predict(x),
        tl.fit_table({"x": x, "y": y}, "y").predict({"x": x}).prediction,
        tl.LinearRegressor().fit(x[:, None], y).predict(x[:, None]),
    ]
    assert_allclose(found, [y] * 3, rtol=1e-12)


def test_an_estimator_predicts_from_coefficients_that_were_changed(rng):
    X, y = made_for("squares", rng)
    fitted = tl.LinearRegressor().fit(X, y)
    fitted.coef_ = np.arange(X.shape[1], dtype=float)
    fitted.intercept_ = 7.0
    assert_allclose(fitted.predict(X), X @ fitted.coef_ + 7)
