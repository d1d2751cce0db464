"""A source is read once for any cost, and its rows are kept wherever they fit."""

import json
import tempfile

import numpy as np
import pytest
import torch
from launching import finish, torchrun
from numpy.testing import assert_allclose, assert_array_equal
from peers import made_for
from second_device import pretend

import torch_linreg as tl


class Encoder:
    """It counts its readings, and reuses its arrays."""

    def __init__(self, X, y):
        self.batches = list(zip(X.split(50), y.split(50), strict=True))
        self.readings = 0

    def __iter__(self):
        self.readings += 1
        buffer = torch.empty_like(self.batches[0][0])
        for X, y in self.batches:
            yield buffer.copy_(X), y


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int16])
@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize("once", [False, True])
def test_the_encoder_runs_once(rng, device, limits, dtype, spills, once):
    limits(copied_numbers=0, kept_bytes=500 if spills else 2**30)
    X, y = (torch.tensor(each, device=device) for each in made_for("softmax", rng))
    X = (10 * X).to(dtype)
    encoder = Encoder(X, y)
    result = tl.fit(iter(encoder) if once else encoder, cost="softmax")
    expected = tl.fit(X, y, cost="softmax")
    assert str(result.summary(robust="HC1")) == str(expected.summary(robust="HC1"))
    assert_array_equal(result.coef, expected.coef)
    assert encoder.readings == 1
    assert result.layer().weight.device == X.device
    kept = result.statistics.rows.X
    assert (kept.dtype, kept.device.type) == (dtype, "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")
@pytest.mark.parametrize("free", [2**30, 9000, 0])
def test_rows_leave_a_gpu_that_has_no_room(rng, limits, free):
    limits(kept_bytes=4000)
    X, y = made_for("logistic", rng)
    with pretend() as gpu:
        gpu.free = free
        result = tl.fit(Encoder(torch.tensor(X).cuda(), torch.tensor(y).cuda()), cost="logistic")
        assert result.device.type == "cuda"
    assert_allclose(result.coef, tl.fit(X, y, cost="logistic").coef, rtol=1e-10)


@pytest.mark.parametrize("spills", [False, True])
def test_batches_of_several_types_and_weights(rng, limits, spills):
    limits(kept_bytes=0 if spills else 2**30)
    X, y = made_for("poisson", rng)
    X[:100] = X[:100].astype("f4")
    v = np.r_[np.ones(100), np.zeros(50), rng.uniform(1, 50, 150)]
    batches = [(X[:100].astype("f4"), y[:100].astype(int))]
    batches += [(X[at : at + 50], y[at : at + 50], v[at : at + 50]) for at in range(100, 300, 50)]
    options = {"cost": "poisson", "l2": "cv", "folds": np.arange(300) % 3, "candidates": [0.1, 1]}
    found = tl.fit(iter(batches), **options)
    expected = tl.fit(X, y, weights=v, **options)
    assert_allclose(found.path.error, expected.path.error, rtol=1e-9)
    assert_allclose(found.coef, expected.coef, rtol=1e-9)


@pytest.mark.parametrize(("dtype", "level"), [("f4", 2**25), ("f2", 2**12)])
def test_whole_targets_keep_their_digits_beside_narrow_ones(rng, dtype, level):
    X = rng.normal(size=(40, 1))
    y = level + rng.integers(9, size=40)
    y[20:] = y[20:].astype(dtype)
    found = tl.fit(iter([(X[:20], y[:20]), (X[20:], y[20:].astype(dtype))]), cost="huber:1")
    assert_array_equal(found.coef, tl.fit(X, y, cost="huber:1").coef)


def test_a_wide_source_of_squares_is_kept_too(rng):
    X = rng.normal(size=(20, 10_001))
    found = tl.fit(((X[at : at + 5], X[at : at + 5, 0]) for at in range(0, 20, 5)), l2=1.0)
    assert_array_equal(found.coef, tl.fit(X, X[:, 0], l2=1.0).coef)
    with pytest.raises(tl.InputError, match="For Condensed and over ranks the limit is 10,000"):
        tl.Condensed().add(X, X[:, 0])


def test_no_room_to_spill(rng, limits, monkeypatch, tmp_path):
    limits(kept_bytes=0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(tl.InputError, match="Set TMPDIR"):
        tl.fit(Encoder(*map(torch.tensor, made_for("logistic", rng))), cost="logistic")


def test_no_batches():
    with pytest.raises(tl.InputError, match="empty"):
        tl.fit(iter([]), cost="logistic")


ON_RANKS = """
import json, numpy as np, torch.distributed as dist, torch_linreg as tl
from torch_linreg.support.limits import LIMITS
from torch_linreg.support.ranks import Ranks

dist.init_process_group("gloo")
rank, world, rng = dist.get_rank(), dist.group.WORLD, np.random.default_rng(0)
X, y = rng.normal(size=(6000, 20)).astype("f4"), rng.integers(40, size=6000)
X[:, 0] += y / 10
LIMITS.hessian_size = 100
sizes, exchange = [], Ranks._exchange
Ranks._exchange = lambda self, message: sizes.append(len(message)) or exchange(self, message)

own = np.flatnonzero((y < 15) == rank)  # so that each rank lacks some classes
batches = ((X[at], y[at]) for at in np.array_split(own, 9))
options = {"cost": "softmax", "l2": 1e-3}
found = [
    tl.fit(batches, group=world, **options),
    tl.fit(X[: 6000 * rank], y[: 6000 * rank], group=world, **options),
    tl.fit(X, y, tol=1e-12, **options),
]
options |= {"l2": "cv", "candidates": [1e-3, 0.1], "folds": (np.arange(6000) % 2)[own]}
paths = [tl.fit(X[own], y[own], group=world, **options).path]
paths.append(tl.fit(X, y, **options | {"folds": np.arange(6000) % 2}).path)
if rank == 0:
    costs = [each.history.final_cost for each in found]
    print(json.dumps([costs, [path.error.tolist() for path in paths], max(sizes)]))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_exchange_gradients_and_small_summaries(port, write):
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 2, write(ON_RANKS, "job.py")))
    assert code == 0, err
    costs, errors, longest = json.loads(out)
    assert_allclose(costs[:2], costs[2], rtol=1e-8)
    assert_allclose(*errors, rtol=1e-3)
    assert longest < 4 * 8 * 40 * 21
