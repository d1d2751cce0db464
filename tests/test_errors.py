"""Running out of memory gets the plain message, wherever it happens."""

import pyarrow as pa
import pytest
import torch

import torch_linreg as tl
from torch_linreg.rows.units import Units
from torch_linreg.tables.read.delimited import Delimited


def on_the_host(*_):
    torch.empty(2**60, dtype=torch.uint8)


def on_a_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


X, y = tl.load_houses()
CALLS = {
    "fit": lambda _: tl.fit(X, y),
    "table": lambda _: tl.fit_table({"x": X[:, 0].tolist(), "y": y.tolist()}, "y"),
    "estimator": lambda _: tl.LinearRegressor().fit(X.numpy(), y.numpy()),
    "train": lambda _: tl.train(tl.LinearModel(1), X, y, lr=0.01, epochs=1),
    "statistics": lambda result: result.stderr,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("fail", "message"), [(on_the_host, "^Ran out"), (on_a_gpu, "GPU ran out")]
)
def test_from_python(monkeypatch, call, fail, message):
    result = tl.fit(X, y)
    for owner, name in (Units, "rounded"), (Units, "unrounded"), (tl.LinearModel, "forward"):
        monkeypatch.setattr(owner, name, fail)
    with pytest.raises(tl.OutOfMemoryError, match=message + " of memory. Use"):
        CALLS[call](result)


@pytest.mark.parametrize(
    ("owner", "name", "fail"),
    [
        (Units, "unrounded", on_the_host),
        (Delimited, "batches", lambda _: pa.allocate_buffer(2**60)),
    ],
)
def test_from_the_command(command, houses_csv, monkeypatch, owner, name, fail):
    monkeypatch.setattr(owner, name, fail)
    outcome = command("fit", houses_csv, "--target", "price")
    assert (outcome.code, outcome.err.split(".")[0]) == (1, "Error: Ran out of memory")
