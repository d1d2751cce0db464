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
from torch import nn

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


def test_the_command_survives_sigkill(command, houses_csv, tmp_path):
    path = tmp_path / "c"
    fit = ["fit", houses_csv, "--target", "price", "--json", "--lr", 1e-5, "--epochs", 2000]
    fit += ["--batch-size", 3, "--momentum", 0.5]
    script = "from torch_linreg.training import checkpoints; checkpoints.INTERVAL = 0.05\n"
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
