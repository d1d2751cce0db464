"""The batches that `train` feeds to the loop, epoch after epoch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..errors import InputError
from ..support.tensors import Batch, Progress
from .modes import modes_restored
from .task import Task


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
