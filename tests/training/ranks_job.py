"""Run by test_distributed.py on three ranks, each of which prints how many checks it has passed."""

import copy
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from by_hand import assert_same_values, by_hand
from second_device import pretend
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torch_linreg as tl

CHECKS = []


def check(function):
    CHECKS.append(function)


def shares(rank):
    """All the rows, and this rank's: none, 9 or 15. Some labels are padding."""
    torch.manual_seed(0)
    X = torch.randn(24, 3, dtype=torch.float64)
    y = (X[:, 0] > 0).long().masked_fill(torch.arange(24) % 12 < 4, -100)
    own = [slice(0, 0), slice(0, 9), slice(9, 24)][rank]
    return (X, y), (X[own], y[own])


def network(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2)).double()


@check
def same_as_one_process_by_all_reduce_on_the_device(rank, together, folder):
    everything, own = shares(rank)
    alone, settings = network(), {"epochs": 60, "cost": F.cross_entropy, "patience": 2}
    model = copy.deepcopy(alone) if rank == 0 else network()
    with pretend(), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        held_out = own[0] + 0.5, own[1]
        step = tl.Clipped(tl.adam(0.1), 0.3)
        found = together(model, *own, step=step, validation=held_out, device="cuda", **settings)
        sent = [(call.args[0].device.type, call.args[0].numel()) for call in spy.call_args_list]
    held_out, step = (everything[0] + 0.5, everything[1]), tl.Clipped(tl.adam(0.1), 0.3)
    expected = tl.train(alone, *everything, step=step, validation=held_out, **settings)
    assert_same_values(model, alone, 1e-9)
    np.testing.assert_allclose(found.cost, expected.cost, 1e-9)
    np.testing.assert_allclose(found.validation, expected.validation, 1e-9)
    assert sent == [("cuda", 26)] * len(found)
    assert len(found) < 60


@check
def class_weights_count_across_ranks(rank, together, folder):
    everything, own = shares(rank)
    alone = copy.deepcopy(model := network())
    cost = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0], dtype=torch.float64))
    together(model, *own, lr=0.5, epochs=9, cost=cost)
    by_hand(alone, [everything], cost, torch.optim.SGD(alone.parameters(), 0.5), 9)
    assert_same_values(model, alone, 1e-9)


@check
def loaders_of_unequal_length(rank, together, folder):
    (X, y), own = shares(rank)
    twin = copy.deepcopy(model := network())
    model.unused = nn.Parameter(torch.ones(1))
    loader = DataLoader(TensorDataset(*own), 4)
    found = together(model, loader, step=tl.sgd(0.1, 0.5, 0.1), epochs=3, cost=F.cross_entropy)
    rows = [[*range(9)[at : at + 4], *range(9, 24)[at : at + 4]] for at in range(0, 16, 4)]
    optimiser = torch.optim.SGD(twin.parameters(), 0.1, 0.5, weight_decay=0.1)
    losses = by_hand(twin, [(X[at], y[at]) for at in rows], F.cross_entropy, optimiser, 3)
    np.testing.assert_allclose(found.cost, losses, 1e-9)
    assert found.final_cost == pytest.approx(F.cross_entropy(twin(X), y).item())
    assert model.unused.item() == 1


@check
def one_rank_stops_all_and_running_statistics_agree(rank, together, folder):
    _, own = shares(rank)
    model, stop = network(nn.BatchNorm1d(4)), (lambda _, h: len(h) > 2) if rank == 1 else None
    model.register_buffer("cache", torch.zeros(rank), persistent=False)
    found = together(
        model, *own, lr=0.1, epochs=9, batch_size=11, cost=F.cross_entropy, on_epoch=stop
    )
    means = [torch.empty(4, dtype=torch.float64) for _ in range(3)]
    dist.all_gather(means, model[1].running_mean)
    assert (len(found), means[0].all()) == (4, True)
    assert means[0].tolist() == means[1].tolist() == means[2].tolist()


@check
def checkpoints_resume_bit_for_bit(rank, together, folder):
    _, own = shares(rank)
    start = network(nn.BatchNorm1d(4), nn.Dropout(0.2))
    loader = DataLoader(TensorDataset(*own), 3, shuffle=len(own[0]) > 0)
    for name, data in (
        ("arrays", {"X": own[0], "y": own[1], "batch_size": 8}),
        ("loader", {"X": loader}),
    ):

        def run(model, data=data, **more):
            return together(
                model, **data, step=tl.adam(0.1), epochs=3, cost=F.cross_entropy, **more
            )

        def ctrl_c(done, _):
            if done == 3 and rank == 2:
                signal.raise_signal(signal.SIGINT)

        path, steps = folder / f"{name} {rank}", []
        expected = run(whole := copy.deepcopy(start))
        with pytest.raises(KeyboardInterrupt):
            run(copy.deepcopy(start), checkpoint=path, progress=ctrl_c)
        note = lambda done, _, steps=steps: steps.append(done)  # noqa: E731
        found = run(resumed := copy.deepcopy(start), checkpoint=path, progress=note)
        assert_same_values(resumed, whole)
        np.testing.assert_array_equal(found.cost, expected.cost)
        assert (steps[0], path.exists()) == (5, rank == 0)


@check
def a_fault_on_one_rank_is_raised_on_all(rank, together, folder):
    _, own = shares(rank)
    settings, model = {"lr": 0.1, "epochs": 2, "cost": F.cross_entropy}, network()
    model[0].weight.register_hook(lambda gradient: gradient * (1 / (rank - 2)))
    with pytest.raises(tl.InputError, match="Rank 2 failed: ZeroDivisionError"):
        together(model, *own, **settings)
    with pytest.raises(tl.InputError, match="different models"):
        together(network(nn.LayerNorm(4)) if rank else network(), *own, **settings)
    with pytest.raises(tl.InputError, match="different lr"):
        together(network(), *own, **settings | {"lr": 1 + rank})
    with pytest.raises(tl.InputError, match="Batch 1's X has NaN"):
        together(network(), [own, (own[0] * np.nan, own[1])][: 2 * (rank == 2)], **settings)
    step = tl.Clipped(tl.sgd(0.1), 1) if rank else tl.sgd(0.1)
    with pytest.raises(tl.InputError, match="different max_norm"):
        together(network(), *own, **settings | {"lr": None, "step": step})
    with pytest.raises(tl.InputError, match="come to differ"):
        together(network(), *own, **settings, on_epoch=lambda m, _: m[0].requires_grad_(rank > 0))
    with pytest.raises(tl.DivergenceError) as caught:
        together(tl.LinearModel(3), own[0], own[0][:, 0], lr=9, epochs=5)
    assert (len(caught.value.history), caught.value.stable_rate < 2) == (5, True)


if __name__ == "__main__":
    dist.init_process_group("gloo")

    def together(*arguments, **settings):
        with mock.patch.object(dist.distributed_c10d, "_pickler", None):
            return tl.train(*arguments, **settings, group=dist.group.WORLD)

    for each in CHECKS:
        each(dist.get_rank(), together, Path(sys.argv[1]))
    print(len(CHECKS), end=" ", flush=True)
    dist.destroy_process_group()
