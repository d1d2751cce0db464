import pickle

import numpy as np
import pytest
import torch
from torch import nn

import torch_linreg as tl

HOUSES = tl.load_houses()


def objective(model, batch):
    return tl.cost(model(batch[0]), batch[1])


def test_the_history_is_readable_as_soon_as_the_loop_ends_and_stays_as_it_was():
    model = tl.LinearModel(1).double()
    history = tl.descend(model, objective, [HOUSES] * 100, tl.sgd(0.01))
    nn.init.zeros_(model.weight)
    for found in history, pickle.loads(pickle.dumps(history)):
        assert (len(found), found.cost[0], repr(found)) == (100, 1989.96875, "History(100 steps)")
        assert found.parameters["weight"].shape == (101, 1, 1)
        assert round(found.parameters["weight"][-1].item(), 6) == 17.380132


def test_a_history_that_has_been_read_goes_on():
    model = tl.LinearModel(1).double()
    whole = tl.descend(tl.LinearModel(1).double(), objective, [HOUSES] * 1500, tl.sgd(0.01))
    history = tl.descend(model, objective, [], tl.sgd(0.01))
    for steps in 0, 1, 1099, 400:
        before = len(history.cost), len(history.parameters["bias"])
        assert tl.descend(model, objective, [HOUSES] * steps, tl.sgd(0.01), history) is history
        assert before == (len(history) - steps, len(history) - steps + 1)
    assert np.array_equal(history.cost, whole.cost)
    assert np.array_equal(history.parameters["bias"], whole.parameters["bias"])


@pytest.mark.parametrize(("columns", "steps", "kept"), [(999, 5, 2), (999, 6, 0), (1000, 1, 0)])
def test_only_small_paths_are_kept(limits, columns, steps, kept):
    limits(history_numbers=5000)
    batch = torch.ones(1, columns), torch.ones(1)
    history = tl.descend(tl.LinearModel(columns), objective, [batch] * steps, tl.sgd(1e-4))
    assert (len(history), len(history.parameters)) == (steps, kept)


def test_only_the_forward_pass_is_under_autocast():
    model, modes = nn.Linear(1, 1), []
    model.register_forward_hook(lambda *_: modes.append(torch.is_autocast_enabled("cpu")))
    model.weight.register_hook(lambda _: modes.append(torch.is_autocast_enabled("cpu")))

    def step(parameters, gradients):
        modes.append(torch.is_autocast_enabled("cpu"))
        tl.sgd(0.25)(parameters, gradients)

    with torch.autocast("cpu"):
        history = tl.descend(model, objective, [(torch.ones(1, 1), torch.tensor([9.0]))] * 3, step)
    assert modes == [True, False, False] * 3
    assert history.cost[1:] / history.cost[:-1] == pytest.approx([0.25, 0.25], rel=0.05)
