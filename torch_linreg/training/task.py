"""The keywords of `train`, checked.

What `train` was asked to do, and the parts that it passes to the loop.

The batches that `train` feeds to the loop, epoch after epoch.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..costs import Cost
from ..errors import InputError
from ..history import History
from ..loop import Objective
from ..steps import Schedule, Step, require_step, sgd
from ..support.devices import Device
from ..support.files import PathLike
from ..support.options import require_count
from ..support.ranks import Ranks
from ..support.tensors import Batch, Progress
from .feeding import Feed
from .fingerprints import Contents
from .scoring import DomainCheck, Score, score
from .sources import InMemory, Supply
from .state import is_least_squares, modes_restored

SCORED_ROWS = 2**16  # at a time, where that can make no difference


@dataclass(frozen=True)
class Settings:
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
            if (value := getattr(self, name)) is not None:
                require_count(value, name)

    @property
    def short_seed(self) -> int:
        """A generator takes 64 bits, and each rank adds its number."""
        return int(self.seed) % 2**62

    def summary(self) -> dict[str, Any]:
        """What all ranks must agree on, beside the model and the step."""
        counts = {"epochs": self.epochs, "batch size": self.batch_size, "patience": self.patience}
        return counts | {"seed": self.seed, "checkpoint": self.checkpoint is not None}


def step_from(lr: float | Schedule | None, momentum: float, step: Step | None) -> Step:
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
    model: nn.Module
    cost: Cost
    checked_cost: DomainCheck  # for the steps on a source, whose rows are not scored beforehand
    settings: Settings
    supply: Supply
    held_out: Supply | None
    feed: Feed
    ranks: Ranks
    contents: Contents | None  # of a source, if there is a checkpoint to hold it to
    held_out_contents: Contents | None

    @property
    def arrays(self) -> InMemory | None:
        return self.supply if isinstance(self.supply, InMemory) else None

    def score(self, supply: Supply | None = None, constant: float | None = None) -> Score:
        """Over all rows: by default those that are trained on. Or of predicting a `constant`."""
        supply = supply or self.supply
        instead = None if constant is None else partial(torch.full_like, fill_value=constant)
        if isinstance(supply, InMemory) and is_least_squares(self.model, self.cost):
            batches = supply.in_order(SCORED_ROWS)
        else:
            batches = supply.in_order()
        return score(self.model, self.cost, batches, self.ranks, instead)

    def glance(self, supply: Supply | None = None) -> Score:
        """The same for arrays. Any other source may be slow to read, so only its first batch."""
        supply = supply or self.supply
        if isinstance(supply, InMemory):
            return self.score(supply)
        return score(self.model, self.cost, self.first_batch(supply), self.ranks)

    def first_batch(self, supply: Supply) -> list[Batch]:
        """In a list, which is empty on a rank that has no rows."""
        return [self.feed(*supply.first, copy=True)] if supply.first else []


class Parts(NamedTuple):
    """The arguments of `descend`. A wrapper takes them, and gives them back with some replaced."""

    model: nn.Module
    objective: Objective[nn.Module, Any]
    batches: Iterable[Batch | None]  # None on a rank that has no rows for this step
    step: Step
    history: History


@dataclass
class Position:
    done: int = 0  # steps
    epoch: int = 0
    within: int = 0  # of those steps, in this epoch
    stopped: bool = False


@dataclass
class Epochs:
    """Iteration goes on from `position`. `review` follows each epoch, and says whether to stop."""

    task: Task
    epochs: int
    progress: Progress | None
    review: Callable[[], bool]
    position: Position = field(default_factory=Position)

    def __iter__(self) -> Iterator[Batch | None]:
        supply = self.task.supply
        at = self.position
        while at.epoch < self.epochs and not at.stopped:
            for batch in supply.epoch(at.epoch, skip=at.within):
                at.within += 1
                at.done += 1
                yield batch
                if self.progress:
                    with modes_restored(self.task.model):
                        self.progress(at.done, max(self.epochs * (supply.steps or 0), at.done))
            if not at.within:
                raise InputError(
                    f"The source gave no batches in epoch {at.epoch + 1}, so it can be read only "
                    "once. Pass a list of its batches, or an object whose __iter__ starts afresh."
                )
            supply.steps = supply.steps or at.within
            at.epoch = at.epoch + 1
            at.within = 0
            at.stopped = self.review()
