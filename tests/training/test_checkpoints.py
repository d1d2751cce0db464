import copy
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from by_hand import assert_same_values
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import torch_linreg as tl

X, y = tl.load_houses()
SETTINGS = {"lr": 0.002, "epochs": 20, "batch_size": 3, "momentum": 0.5}


def interrupted_at(step, model, path, **settings):
    def press_ctrl_c(done, _):
        if done == step - 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tl.train(model, X, y, **SETTINGS | settings, checkpoint=path, progress=press_ctrl_c)


@pytest.mark.parametrize("step", [2, 9, 10, 59])
@pytest.mark.parametrize("batch_size", [3, 1])
def test_ctrl_c_saves_and_the_run_resumes_bit_for_bit(tmp_path, step, batch_size):
    start = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 1))
    whole, resumed, steps = copy.deepcopy(start), copy.deepcopy(start), []
    settings = SETTINGS | {"batch_size": batch_size}
    expected = tl.train(whole, X, y, **settings)
    interrupted_at(step, start, tmp_path / "c", batch_size=batch_size)
    for _ in range(2):  # the second finds the run finished
        history = tl.train(
            resumed,
            X,
            y,
            **settings,
            checkpoint=tmp_path / "c",
            progress=lambda n, _: steps.append(n),
        )
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert np.array_equal(history.cost, expected.cost)
    assert steps == list(range(step + 1, len(expected) + 1))


@pytest.mark.slow
def test_the_command_survives_sigkill(command, houses_csv, tmp_path):
    path = tmp_path / "c"
    fit = ["fit", houses_csv, "--target", "price", "--json", "--lr", 1e-5, "--epochs", 2000]
    fit += ["--batch-size", 3, "--momentum", 0.5]
    script = "from torch_linreg.support.limits import LIMITS; LIMITS.checkpoint_interval = 0.05\n"
    script += "from torch_linreg.cli import main; main()"
    line = [sys.executable, "-c", script, *map(str, fit), "--checkpoint", path]
    with subprocess.Popen(line) as process:
        while process.poll() is None and (not path.exists() or path.stat().st_size < 20_000):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert command(*fit, "--checkpoint", path).json == command(*fit).json


@pytest.mark.parametrize(
    "change", [{"lr": 0.001}, {"seed": 1}, {"epochs": 21}, {"y": y + 1}, {"cost": nn.HuberLoss()}]
)
def test_another_run_is_refused(tmp_path, change):
    interrupted_at(5, tl.LinearModel(1), tmp_path / "c")
    before = (tmp_path / "c").read_bytes()
    with pytest.raises(tl.InputError, match="other " + next(iter(change)).replace("y", "data")):
        tl.train(tl.LinearModel(1), X, **{"y": y} | SETTINGS | change, checkpoint=tmp_path / "c")
    assert (tmp_path / "c").read_bytes() == before


def test_a_full_disk_leaves_the_checkpoint_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    interrupted_at(5, tl.LinearModel(1), tmp_path / "c")
    before = (tmp_path / "c").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tl.InputError, match="No space"):
        tl.train(tl.LinearModel(1), X, y, **SETTINGS, checkpoint=tmp_path / "c")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_format_1_resumes(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "data" / "checkpoint-1.safetensors", tmp_path)
    model, steps = tl.LinearModel(1), []
    tl.train(
        model, X, y, lr=0.01, epochs=100, checkpoint=path, progress=lambda n, _: steps.append(n)
    )
    assert (steps[0], round(model.weight.item(), 6)) == (41, 17.380132)


def tokens_run(**settings):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Dropout(0.2), nn.Linear(3, 1))
    for parameter in model.parameters():
        parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
    x = torch.arange(20, dtype=torch.int32) % 5
    return tl.train(model, x, x / 2, lr=0.05, momentum=0.5, epochs=4, batch_size=6, **settings)


@pytest.mark.parametrize("name", ["checkpoint-1-tokens", "checkpoint-2"])
def test_stored_files_resume_in_mid_epoch_with_their_momentum_and_dropout(tmp_path, name):
    path, steps = (
        shutil.copy(Path(__file__).parents[1] / "data" / f"{name}.safetensors", tmp_path),
        [],
    )
    for _ in range(2):
        history = tokens_run(checkpoint=path, progress=lambda n, _: steps.append(n))
        np.testing.assert_allclose(history.cost, tokens_run().cost, rtol=1e-5)
    assert steps == list(range(7, 17))


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.randn(1), y[row] / 60


def rmsprop(theta, g, alpha, state):
    state["past"] = [*state.get("past", [])[-1:], g.square()]
    theta -= alpha * g / (sum(state["past"]).sqrt() + 1e-3)


def two_rules():
    first, rest = tl.Rule(rmsprop, 0.01), tl.adam(0.01)

    def step(parameters, gradients):
        first(parameters[:1], gradients[:1])
        rest(parameters[1:], gradients[1:])

    return step


def shuffled(**options):
    return DataLoader(Noisy(), 4, shuffle=True, **options)


def ctrl_c_after(step):
    return lambda done, _: done == step and signal.raise_signal(signal.SIGINT)


RUNS = {
    "arrays": lambda: {"X": X, "y": y / 60, "batch_size": 4, "step": two_rules()},
    "dataset": lambda: {"X": Noisy(), "batch_size": 4, "step": tl.Rule(rmsprop, 0.01)},
    "loader": lambda: {"X": shuffled(), "step": tl.Clipped(tl.adam(tl.cosine(0.05, 12)), 1)},
    "generator": lambda: {"X": shuffled(generator=torch.Generator().manual_seed(1)), "lr": 0.1},
    "workers": lambda: {"X": shuffled(num_workers=1), "lr": 0.1},
    "patience": lambda: {"X": shuffled(), "lr": 0.1, "validation": (X, y / 90), "patience": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("stop", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
def test_any_run_resumes_bit_for_bit(tmp_path, device, kind, stop):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    whole, resumed, steps = copy.deepcopy(start), copy.deepcopy(start), []

    def run(model, **more):
        return tl.train(model, **RUNS[kind](), epochs=9, device=device, **more)

    expected = run(whole)
    with pytest.raises(KeyboardInterrupt):
        run(start, checkpoint=tmp_path / "c", progress=ctrl_c_after(stop))
    for _ in range(2):
        history = run(resumed, checkpoint=tmp_path / "c", progress=lambda n, _: steps.append(n))
        assert_same_values(resumed, whole)
        np.testing.assert_equal(history.__getstate__(), expected.__getstate__())
    assert steps == list(range(stop + 2, len(expected) + 1))
    assert (len(expected) < 18) == (kind == "patience")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": tl.Clipped(tl.sgd(tl.cosine(0.1, 9)), 1)}, "step"),
        ({"step": tl.Clipped(tl.adam(tl.cosine(0.1, 8)), 1)}, "lr"),
        ({"step": tl.Clipped(tl.adam(tl.cosine(0.1, 9), eps=1), 1)}, "eps"),
        ({"step": tl.adam(tl.cosine(0.1, 9))}, "max_norm"),
        ({"X": DataLoader(TensorDataset(X, y + 1), 4)}, "data"),
        ({"X": DataLoader(TensorDataset(X, y), 3)}, "data"),
        ({"X": DataLoader(TensorDataset(X, y), 5)}, "data"),
        ({"X": DataLoader(TensorDataset(X, y), 4, shuffle=True)}, "data"),
        ({"validation": (X, y)}, "validation"),
        ({"cost": nn.L1Loss()}, "cost"),
    ],
)
def test_another_step_or_source_is_refused(tmp_path, change, message):
    run = {"X": DataLoader(TensorDataset(X, y), 4), "epochs": 3, "checkpoint": tmp_path / "c"}
    run["step"] = tl.Clipped(tl.adam(tl.cosine(0.1, 9)), 1)
    tl.train(tl.LinearModel(1), **run)
    with pytest.raises(tl.InputError, match=f"with other[a-z_, ]* {message}"):
        tl.train(tl.LinearModel(1), **run | change)


def test_a_step_whose_state_would_be_lost_is_refused_and_one_without_any_is_not(tmp_path):
    model, velocities, mask = tl.LinearModel(1), {}, torch.ones(())
    optimiser = torch.optim.Adam(model.parameters())

    def heavy(parameters, gradients):
        for theta, g in zip(parameters, gradients, strict=True):
            velocities[theta] = 0.9 * velocities.get(theta, 0) + g
            theta -= 0.01 * velocities[theta]

    def borrowed(parameters, gradients):
        model.weight.grad, model.bias.grad = gradients
        optimiser.step()

    def masked(_, gradients):
        for theta, g in zip(model.parameters(), gradients, strict=True):
            theta -= 0.01 * mask * g

    def late(parameters, gradients, rules={}):  # noqa: B006
        rules.setdefault("all", tl.adam(0.1))(parameters, gradients)

    for step in heavy, tl.Clipped(borrowed, 1), late:
        with pytest.raises(tl.InputError, match=r"tl\.Rule"):
            tl.train(model, X, y, step=step, epochs=3, checkpoint=tmp_path / "c")
    assert len(tl.train(model, X, y, step=masked, epochs=3, checkpoint=tmp_path / "c")) == 3


@pytest.mark.parametrize("fresh", [False, True])
def test_what_on_epoch_froze_or_slowed_is_resumed(tmp_path, fresh):
    def run(model, **more):
        def on_epoch(model, history):
            step.lr /= 2
            model.bias.requires_grad_(len(history) > 2)

        step = tl.sgd(0.1)
        return tl.train(model, shuffled(), step=step, epochs=5, on_epoch=on_epoch, **more)

    def start():
        model = tl.LinearModel(1)
        model.bias.requires_grad_(False)
        return model

    expected = run(start())
    with pytest.raises(KeyboardInterrupt):
        run(used := start(), checkpoint=tmp_path / "c", progress=ctrl_c_after(5))
    assert np.array_equal(
        run(start() if fresh else used, checkpoint=tmp_path / "c").cost, expected.cost
    )


@pytest.mark.parametrize("other", [{"label_smoothing": 0.1}, {"weight": torch.tensor([1.0, 2])}])
def test_another_cross_entropy_is_refused(tmp_path, other):
    run = {
        "X": [(X.float(), (y > 60).long())],
        "lr": 0.1,
        "epochs": 1,
        "checkpoint": tmp_path / "c",
    }
    tl.train(tl.LinearModel(1, 2), **run, cost=nn.CrossEntropyLoss())
    with pytest.raises(tl.InputError, match="other cost"):
        tl.train(tl.LinearModel(1, 2), **run, cost=nn.CrossEntropyLoss(**other))
