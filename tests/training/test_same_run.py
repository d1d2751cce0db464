"""A checkpoint resumes the run that wrote it, and no other."""

import copy
import json
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from by_hand import assert_same_values
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import torch_linreg as tl

STORED = Path(__file__).parents[1] / "data"
X = torch.linspace(-1, 1, 48).view(24, 2).sin()
y = X.sum(dim=1).cos()
HALVES = list(range(12)), list(range(12, 24))

NOISES = {
    "none": lambda rows: 0.0,
    "torch": lambda rows: torch.rand(()).item(),
    "numpy": lambda rows: np.random.rand(),
    "python": lambda rows: random.random(),
    "its own generator": lambda rows: rows.generator.random(),
    "the system": lambda rows: np.random.default_rng().random(),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def edited(values, other):
    """With one number of the last row changed, for the other run."""
    values = values.clone()
    values.view(-1)[-1] += other
    return values


class Rows(Dataset):
    """It keeps a count and a cache, which are no part of its contents."""

    def __init__(self, X, y, noise="none"):
        self.X = X
        self.y = y
        self.noise = noise
        self.generator = np.random.default_rng() if noise == "its own generator" else None
        self.read = 0
        self.cache = {}

    def __len__(self):
        return len(self.X)

    def __getitem__(self, row):
        self.read += 1
        x = self.cache.setdefault(row, self.X[row])
        return x + 0.01 * NOISES[self.noise](self), self.y[row]


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[row] for row in range(len(self.rows)))


class OnDisk(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 24

    def __getitem__(self, row):
        *x, target = np.fromfile(self.path, np.float32, count=3, offset=12 * row)
        return np.array(x) + 0.01 * np.random.rand(), target


class Shuffling:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        random.SystemRandom().shuffle(self.batches)
        return iter(self.batches)


class Drawn(data.Sampler):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.indices).tolist())


class Framed(Dataset):
    def __init__(self, X):
        self.frame = pd.DataFrame(X.numpy()).assign(name="a")

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, row):
        x = self.frame.iloc[row, :2].to_numpy(np.float32)
        return x + np.random.default_rng().random(), 1.0


def scaled(factor):
    return lambda rows: [factor * part for part in data.default_collate(rows)]


def loader(rows=None, **options):
    return {"X": DataLoader(TensorDataset(X, y) if rows is None else rows, **options)}


def by_row(rows):
    return {"X": rows, "batch_size": 4}


def own_step(rate):
    def step(parameters, gradients):
        for theta, g in zip(parameters, gradients, strict=True):
            theta -= rate * g

    return step


# Each makes the arguments of a run, or with `other` those of one that differs in one thing.
RUNS = {
    "subset sampler": lambda other: loader(
        batch_size=4, sampler=data.SubsetRandomSampler(HALVES[other])
    ),
    "weighted sampler": lambda other: loader(
        batch_size=4, sampler=data.WeightedRandomSampler(edited(torch.ones(24), other), 12)
    ),
    "with replacement": lambda other: loader(
        batch_size=4, sampler=data.RandomSampler(range(24), replacement=bool(other))
    ),
    "distributed sampler": lambda other: loader(
        batch_size=4, sampler=data.DistributedSampler(range(24), 2, rank=other)
    ),
    "own sampler": lambda other: loader(batch_size=4, sampler=Drawn(HALVES[other])),
    "list as sampler": lambda other: loader(batch_size=4, sampler=HALVES[other]),
    "batch sampler": lambda other: loader(
        batch_sampler=data.BatchSampler(data.SubsetRandomSampler(HALVES[other]), 4, False)
    ),
    "list of batches' rows": lambda other: loader(batch_sampler=[[0, 1 + other], [2 - other, 3]]),
    "generator": lambda other: loader(
        batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(other)
    ),
    "collate_fn": lambda other: loader(batch_size=4, collate_fn=scaled(1 + other)),
    "subset": lambda other: by_row(data.Subset(Rows(X, y), HALVES[other])),
    "concatenation": lambda other: by_row(
        data.ConcatDataset([TensorDataset(X, y), TensorDataset(X, edited(y, other))])
    ),
    "frame": lambda other: by_row(Framed(edited(X, other))),
    "shuffled in place": lambda other: {
        "X": Shuffling(list(zip(edited(X, other).split(8), y.split(8), strict=True)))
    },
    "a row beyond the reading": lambda other: {
        "X": Rows(edited(X.repeat(50, 1), other), y.repeat(50)),
        "batch_size": 600,
    },
    "validation": lambda other: by_row(Rows(X, y)) | {"validation": Rows(X, edited(y, other))},
    "validation sampler": lambda other: (
        by_row(Rows(X, y))
        | {"validation": loader(batch_size=4, sampler=data.SubsetRandomSampler(HALVES[other]))["X"]}
    ),
    "rate in a closure": lambda other: loader(batch_size=4) | {"step": own_step(0.1 + other / 9)},
    "one rate of a schedule": lambda other: (
        loader(batch_size=4) | {"step": tl.sgd(lambda t: 0.1 if t != 7 else 0.1 + other)}
    ),
    "cost of a shuffled loader": lambda other: (
        loader(batch_size=4, shuffle=True) | {"cost": lambda h, y: (1 + other) * tl.cost(h, y)}
    ),
    "width of a cost": lambda other: loader(batch_size=4) | {"cost": nn.HuberLoss(delta=5 + other)},
}
for noise in NOISES:

    def rows(other, noise=noise):
        return Rows(edited(X, other), y, noise)

    RUNS |= {
        f"dataset, {noise}": lambda other, rows=rows: by_row(rows(other)),
        f"loader, {noise}": lambda other, rows=rows: loader(
            rows(other), batch_size=4, shuffle=True
        ),
        f"iterable, {noise}": lambda other, rows=rows: by_row(Streamed(rows(other))),
    }


def ctrl_c(done, _):
    if done == 2:
        signal.raise_signal(signal.SIGINT)


def train(model, **run):
    return tl.train(model, **{"step": tl.sgd(0.1), "epochs": 3} | run)


def interrupt(model, **run):
    with pytest.raises(KeyboardInterrupt):
        train(model, **run, progress=ctrl_c)


def first_step(model, **run):
    steps = []
    train(model, **run, progress=lambda done, _: steps.append(done))
    return steps[0]


def assert_refused(model, message, **run):
    before = run["checkpoint"].read_bytes()
    start = copy.deepcopy(model)
    with pytest.raises(tl.InputError, match=f"checkpoint of a run with other.* {message}"):
        train(model, **run)
    assert run["checkpoint"].read_bytes() == before
    assert_same_values(model, start)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("fresh", [True, False])
def test_only_the_same_run_resumes(tmp_path, name, fresh):
    path = tmp_path / "c"
    model = nn.Linear(2, 1)
    run = RUNS[name](0)
    interrupt(model, **run, checkpoint=path)
    if fresh:  # as in a new process
        model = nn.Linear(2, 1)
        run = RUNS[name](0)
    reason = "(data|validation|numbers in the step|schedule|cost)"
    assert_refused(model, reason, **RUNS[name](1), checkpoint=path)
    assert first_step(model, **run, checkpoint=path) == 4


@pytest.mark.slow
@pytest.mark.parametrize("batches", [2, 3])
def test_few_batches_are_not_shuffled_alike_by_chance(tmp_path, batches):
    source = Shuffling(list(zip(X.chunk(batches), y.chunk(batches), strict=True)))
    for trial in range(25):
        run = {"X": source, "epochs": 1, "checkpoint": tmp_path / str(trial)}
        assert len(train(nn.Linear(2, 1), **run)) == len(train(nn.Linear(2, 1), **run)) == batches


def test_files_are_known_by_their_rows_and_may_move(tmp_path):
    def saved(folder, X):
        (tmp_path / folder).mkdir(exist_ok=True)
        np.c_[X, y].tofile(tmp_path / folder / "rows")
        return by_row(OnDisk(tmp_path / folder / "rows")) | {"checkpoint": tmp_path / "c"}

    interrupt(nn.Linear(2, 1), **saved("here", X))
    assert_refused(nn.Linear(2, 1), "data", **saved("here", edited(X, 1)))
    assert first_step(nn.Linear(2, 1), **saved("there", X)) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_number_of_workers_may_change(tmp_path):
    def run(X, workers):
        options = {"batch_size": 4, "num_workers": workers, "persistent_workers": True}
        return loader(Rows(X, y, "numpy"), **options) | {"checkpoint": tmp_path / "c"}

    with pytest.raises(ZeroDivisionError):
        train(nn.Linear(2, 1), **run(X, 1), progress=lambda *_: 1 / 0)
    assert_refused(nn.Linear(2, 1), "data", **run(edited(X, 1), 1))
    assert len(train(nn.Linear(2, 1), **run(X, 2))) == 18


@pytest.mark.parametrize("noise", ["torch", "numpy", "python", "its own generator"])
def test_a_checkpoint_does_not_change_what_a_source_draws(tmp_path, noise):
    def costs(path):
        rows = Rows(X, y, noise)
        rows.generator = np.random.default_rng(1)
        np.random.seed(1)
        random.seed(1)
        run = loader(rows, batch_size=4, shuffle=True)
        return train(tl.LinearModel(2), **run, checkpoint=path).cost.tolist()

    assert costs(tmp_path / "c") == costs(None)


def test_only_the_start_of_a_long_source_is_read_beforehand(tmp_path):
    rows = Rows(X.repeat(500, 1), y.repeat(500))
    train(nn.Linear(2, 1), **by_row(rows), epochs=0, checkpoint=tmp_path / "c")
    assert rows.read < len(rows) / 5


def test_no_batch_is_taken_from_a_stream_that_cannot_give_it_again(tmp_path):
    class Live:
        def __init__(self):
            self.batches = zip(X.split(2), torch.ones(24).split(2), strict=True)

        def __iter__(self):
            return self.batches

    assert len(train(tl.LinearModel(2), X=Live(), epochs=1, checkpoint=tmp_path / "c")) == 12


class Probe(nn.Module):
    """A head that starts anywhere, on what the seeds decide."""

    def __init__(self, backbone=0, shift=0, scale=0, mean=0):
        super().__init__()
        self.backbone = nn.Linear(2, 3).requires_grad_(False)
        self.backbone.weight.copy_(torch.arange(6).view(3, 2) / 4 - 1 + backbone)
        self.backbone.bias.zero_()
        self.register_buffer("shift", torch.full((3,), float(shift)))
        self.register_buffer("scale", torch.full((3,), 1.0 + scale), persistent=False)
        self.fixed = nn.BatchNorm1d(3).eval()
        self.fixed.running_mean += mean
        self.moving = nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 1)

    def forward(self, X):
        return self.head(self.moving(self.fixed(self.backbone(X) * self.scale + self.shift).tanh()))


def unfreeze(model, history):
    model.requires_grad_(True)


@pytest.mark.slow
@pytest.mark.parametrize("on_epoch", [None, unfreeze])
@pytest.mark.parametrize("part", ["backbone", "shift", "scale", "mean"])
def test_other_frozen_values_are_not_overwritten(tmp_path, device, part, on_epoch):
    run = {"X": X, "y": y, "batch_size": 12, "on_epoch": on_epoch, "device": device}
    whole = Probe()
    used = copy.deepcopy(whole)
    train(whole, **run, epochs=4)
    run |= {"epochs": 4, "checkpoint": tmp_path / "c"}
    interrupt(used, **run)
    assert_refused(Probe(**{part: 1}), rf"(frozen parameters|buffers) \(such as \S*{part}", **run)
    for model in Probe(), used:
        train(model, **run)
        assert_same_values(model, whole)


def test_a_used_model_with_another_backbone_is_refused(tmp_path):
    run = {"X": X, "y": y, "checkpoint": tmp_path / "c"}
    train(model := Probe(), **run)
    model.backbone.weight += 1
    assert_refused(model, "frozen parameters", **run)


def test_a_callback_does_not_excuse_freezing_other_layers(tmp_path):
    run = {"X": X, "y": y, "on_epoch": lambda *_: None, "checkpoint": tmp_path / "c"}
    train(Probe(), **run)
    assert_refused(Probe().requires_grad_(True), "frozen parameters", **run)
    assert_refused(Probe().train(), "layers in eval mode", **run)
    with torch.autocast("cpu", torch.bfloat16):
        assert_refused(Probe(), "autocast", **run)


def test_a_run_that_failed_since_its_last_save_resumes_on_the_same_model(tmp_path):
    run = {"X": X, "y": y, "on_epoch": unfreeze}
    model = Probe()
    whole = copy.deepcopy(model)
    train(whole, **run)
    with pytest.raises(ZeroDivisionError):
        train(model, **run, checkpoint=tmp_path / "c", progress=lambda done, _: 1 / (3 - done))
    train(model, **run, checkpoint=tmp_path / "c")
    assert_same_values(model, whole)


@pytest.mark.parametrize(
    ("own", "other", "message"), [(0.01, 0.02, "cost"), (1e-8, 1e-7, "cost.size")]
)
def test_a_penalty_is_known_whatever_the_start(tmp_path, own, other, message):
    def run(size):
        model = nn.Linear(2, 1)

        def cost(h, y):
            return tl.cost(h, y) + size * model.weight.square().sum()

        return {"model": model, "X": [(X, y)] * 2, "cost": cost, "checkpoint": tmp_path / "c"}

    interrupt(**run(own))
    assert_refused(message=message, **run(other))
    assert first_step(**run(own)) == 4


class Configured(nn.Module):
    """None of its settings is printed. It keeps a count and its last input, which are none."""

    def __init__(self, heads=1, power=1.0, act=torch.tanh, mode="sum", shift=0, sizes=(1,)):
        super().__init__()
        self.attention = nn.MultiheadAttention(2, heads)
        self.head = nn.Linear(2, 1)
        self.power = power
        self.act = act
        self.mode = mode
        self.shift = torch.full((2,), float(shift))
        self.sizes = sizes
        self.folder = f"runs/{random.SystemRandom().random()}"
        self.calls = 0

    def forward(self, X):
        self.calls += 1
        self.last = self.attention(X, X, X)[0].detach()
        return self.head(self.act(self.attention(X, X, X)[0] + self.shift) * self.power)


@pytest.mark.parametrize(
    "other",
    [
        {"heads": 2},
        {"power": 2},
        {"act": torch.relu},
        {"mode": "mean"},
        {"shift": 1},
        {"sizes": (2,)},
    ],
    ids=" ".join,
)
def test_settings_that_a_model_does_not_print(tmp_path, other):
    run = {"X": X, "y": y, "batch_size": 6, "checkpoint": tmp_path / "c"}
    interrupt(used := Configured(), **run)
    assert_refused(Configured(**other), r"attributes \(such as model", **run)
    interrupted = run["checkpoint"].read_bytes()
    for model in Configured(), used:
        run["checkpoint"].write_bytes(interrupted)
        assert first_step(model, **run) == 4


def test_another_cost_on_random_targets(tmp_path):
    class Noisy(Rows):
        def __getitem__(self, row):
            return self.X[row], self.y[row] + np.random.default_rng().random()

    run = by_row(Noisy(X, y)) | {"checkpoint": tmp_path / "c"}
    interrupt(nn.Linear(2, 1), **run, cost=nn.MSELoss())
    assert_refused(nn.Linear(2, 1), "cost function", **run, cost=nn.L1Loss())
    assert first_step(nn.Linear(2, 1), **run, cost=nn.MSELoss()) == 4


def test_a_backbone_under_no_grad_is_frozen_and_an_unused_layer_is_not(tmp_path, device):
    class Detached(nn.Module):
        def __init__(self, backbone):
            super().__init__()
            self.unused = nn.Linear(2, 2)
            self.backbone = nn.Linear(2, 3, bias=False)
            self.backbone.weight.data.fill_(backbone)
            self.head = nn.Linear(3, 1)

        def forward(self, X):
            with torch.no_grad():
                X = self.backbone(X)
            return self.head(X)

    run = {"X": X, "y": y, "batch_size": 6, "device": device, "checkpoint": tmp_path / "c"}
    interrupt(Detached(1), **run)
    assert_refused(Detached(2), "untrained parameters", **run)
    assert first_step(Detached(1), **run) == 4


@pytest.mark.parametrize("wrap", ["orthogonal", "spectral_norm", "weight_norm"])
def test_parametrized_layers_and_a_bias_before_batch_norm_may_start_anywhere(tmp_path, wrap):
    def model():
        layer = getattr(nn.utils.parametrizations, wrap)(nn.Linear(2, 2))
        return nn.Sequential(layer, nn.LazyBatchNorm1d(), nn.LazyLinear(1))

    run = {"X": X, "y": y, "batch_size": 6, "checkpoint": tmp_path / "c"}
    interrupt(model(), **run)
    assert first_step(model(), **run) == 4


def test_a_callback_that_sets_the_samplers_epoch(tmp_path):
    sampler = data.DistributedSampler(range(24), 1, rank=0)
    run = loader(batch_size=12, sampler=sampler)
    run["on_epoch"] = lambda _, history: sampler.set_epoch(len(history) // 2)
    whole = nn.Linear(2, 1)
    model = copy.deepcopy(whole)
    train(whole, **run)
    interrupt(model, **run, checkpoint=tmp_path / "c")
    train(model, **run, checkpoint=tmp_path / "c")
    assert_same_values(model, whole)


def stored_run(backbone=0):
    """The run that the stored files were written from, by `interrupt`."""
    model = Probe(backbone)
    model.head.weight.data.fill_(0.5)
    model.head.bias.data.zero_()
    inputs = torch.arange(48.0).view(24, 2) % 7 / 8
    targets = torch.arange(24.0) % 5 / 4
    sampler = data.SubsetRandomSampler(HALVES[0])
    run = loader(Rows(inputs, targets), batch_size=6, sampler=sampler)
    step = tl.sgd(0.05, momentum=0.5)
    return model, run | {"step": step, "validation": (inputs, targets), "patience": 5}


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_on_a_loader_resumes_and_keeps_to_its_backbone(tmp_path, version):
    path = Path(shutil.copy(STORED / f"checkpoint-{version}-loader.safetensors", tmp_path))
    whole, run = stored_run()
    train(whole, **run)
    other, run = stored_run(backbone=1)
    assert_refused(other, "frozen parameters", **run, checkpoint=path)
    steps = []
    for _ in range(2):
        model, run = stored_run()
        train(model, **run, checkpoint=path, progress=lambda done, _: steps.append(done))
        assert_same_values(model, whole, 1e-5)
    assert steps == [4, 5, 6]


def layout_of(path):
    """Every key and tensor's name in a file, without the values."""

    def keys(tree):
        if isinstance(tree, list) and tree[:1] == ["dict"]:
            return {key: keys(value) for _, (key, value) in tree[1][1]}
        return [keys(item) for item in tree[1]] if str(tree).startswith("['list'") else None

    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        description = json.loads(metadata["description"])
        found = [list(description), list(description["identity"]), keys(description["run"])]
        return metadata["format_version"], sorted(file.keys()), found


def test_the_layout_is_that_of_the_stored_format(tmp_path):
    model, run = stored_run()
    interrupt(model, **run, checkpoint=tmp_path / "c")
    assert layout_of(tmp_path / "c") == layout_of(STORED / "checkpoint-3-loader.safetensors")
