"""What `train` was asked to do, and the epochs of batches that it gives to the loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..costs import Cost
from ..errors import InputError, require_count
from ..history import History
from ..loop import Objective
from ..steps import Schedule, Step, require_step, sgd
from ..support.devices import Device
from ..support.files import PathLike
from ..support.ranks import Ranks
from ..support.tensors import Batch, Progress
from .feeding import Feed
from .fingerprints import Fingerprint
from .scoring import DomainCheck, Score, score
from .sources import BatchSource, InMemory
from .state import is_least_squares, modes_restored

SCORED_ROWS = 2**16  # at a time, where that can make no difference


@dataclass(frozen=True)
class Settings:
    """These are the keywords of `train`, checked."""

    step: Step
    epochs: int
    batch_size: int | None
    patience: int | None
    seed: int
    device: Device | None
    checkpoint: PathLike | None

    def __post_init__(self) -> None:
        require_count(self.epochs, "epochs", least=0)
        require_count(self.seed, "seed", least=0)
        for name in "batch_size", "patience":
            value = getattr(self, name)
            if value is not None:
                require_count(value, name)

    @property
    def short_seed(self) -> int:
        """Return the seed cut to 62 bits. A generator takes 64, and each rank adds its number."""
        return int(self.seed) % 2**62

    def summary(self) -> dict[str, Any]:
        """Return what all ranks must agree on, beside the model and the step."""
        counts = {"epochs": self.epochs, "batch size": self.batch_size, "patience": self.patience}
        return counts | {"seed": self.seed, "checkpoint": self.checkpoint is not None}


def step_from(lr: float | Schedule | None, momentum: float, step: Step | None) -> Step:
    """Return the step that the keywords `lr`, `momentum` and `step` ask for."""
    if step is None and lr is not None:
        return sgd(lr, momentum)
    if step is None:
        raise InputError("There is no learning rate. Give lr=0.01, say, or step=tl.adam(0.001).")
    if lr is not None or momentum:
        raise InputError(
            "A step has its own lr and momentum, so they have no use beside it. Give them to the "
            "step alone, as in step=tl.sgd(0.01, momentum=0.9)."
        )
    require_step(step)
    return step


@dataclass(frozen=True)
class Task:
    """A task is a model, a cost and data that have been made ready for each other."""

    model: nn.Module
    cost: Cost
    checked_cost: DomainCheck  # for the steps on a source, whose rows are not scored beforehand
    settings: Settings
    data: BatchSource
    held_out: BatchSource | None
    feed: Feed
    ranks: Ranks
    fingerprint: Fingerprint | None  # of a source, if there is a checkpoint to hold it to
    held_out_fingerprint: Fingerprint | None

    @property
    def arrays(self) -> InMemory | None:
        """Return the training data if it is arrays in memory, and otherwise None."""
        return self.data if isinstance(self.data, InMemory) else None

    def score(self, data: BatchSource | None = None, constant: float | None = None) -> Score:
        """Score the model, or a `constant` prediction, on all rows: by default the training's."""
        data = data or self.data
        instead = None if constant is None else partial(torch.full_like, fill_value=constant)
        if isinstance(data, InMemory) and is_least_squares(self.model, self.cost):
            batches = data.in_order(SCORED_ROWS)
        else:
            batches = data.in_order()
        return score(self.model, self.cost, batches, self.ranks, instead)

    def quick_score(self, data: BatchSource | None = None) -> Score:
        """Score all of arrays, but only the first batch of a source, which may be slow to read."""
        data = data or self.data
        if isinstance(data, InMemory):
            return self.score(data)
        return score(self.model, self.cost, self.first_batch(data), self.ranks)

    def first_batch(self, data: BatchSource) -> list[Batch]:
        """Return the first batch in a list, which is empty on a rank that has no rows."""
        return [self.feed(*data.first, copy=True)] if data.first else []


class Parts(NamedTuple):
    """These are the arguments of `descend`. A wrapper gives them back with some replaced."""

    model: nn.Module
    objective: Objective[nn.Module, Any]
    batches: Iterable[Batch | None]  # None on a rank that has no rows for this step
    step: Step
    history: History


@dataclass
class Position:
    """A position says how far a run has come."""

    steps: int = 0
    epoch: int = 0
    steps_in_epoch: int = 0
    stopped: bool = False


@dataclass
class Epochs:
    """Iteration yields the batches of each epoch in turn, going on from `position`.

    `after_epoch` is called at the end of each, and returns whether to stop.
    """

    task: Task
    epochs: int
    progress: Progress | None
    after_epoch: Callable[[], bool]
    position: Position = field(default_factory=Position)

    def __iter__(self) -> Iterator[Batch | None]:
        data = self.task.data
        at = self.position
        while at.epoch < self.epochs and not at.stopped:
            for batch in data.epoch(at.epoch, skip=at.steps_in_epoch):
                at.steps_in_epoch += 1
                at.steps += 1
                yield batch
                if self.progress:
                    total = max(self.epochs * (data.steps or 0), at.steps)
                    with modes_restored(self.task.model):
                        self.progress(at.steps, total)
            if not at.steps_in_epoch:
                raise InputError(
                    f"The source gave no batches in epoch {at.epoch + 1}, so it can be read only "
                    "once. Pass a list of its batches, or an object whose __iter__ starts afresh."
                )
            data.steps = data.steps or at.steps_in_epoch
            at.epoch += 1
            at.steps_in_epoch = 0
            at.stopped = self.after_epoch()
