"""The batches that `train` feeds to the loop, epoch after epoch."""

from collections.abc import Callable, Iterator

from ..errors import InputError
from ..support.tensors import Batch, Progress
from .modes import modes_restored
from .task import Task


class Epochs:
    """Iteration starts after the steps that are `done`, of which `within` are in this `epoch`.

    `review` is called with the number of epochs that are over, and returns whether to stop.
    """

    def __init__(
        self, task: Task, epochs: int, progress: Progress | None, review: Callable[[int], bool]
    ) -> None:
        self.task, self.epochs, self.progress, self.review = task, epochs, progress, review
        self.epoch = self.within = self.done = self.reviewed = 0
        self.stopped = False

    def __iter__(self) -> Iterator[Batch | None]:
        while self.reviewed < self.epochs and not self.stopped:
            if self.reviewed == self.epoch:
                yield from self._rest_of_the_epoch()
            self.stopped = self.review(self.epoch)
            self.reviewed = self.epoch

    def _rest_of_the_epoch(self) -> Iterator[Batch | None]:
        supply = self.task.supply
        for batch in supply.epoch(self.epoch, skip=self.within):
            self.within += 1
            self.done += 1
            yield batch
            if self.progress:
                with modes_restored(self.task.model):
                    self.progress(self.done, max(self.epochs * (supply.steps or 0), self.done))
        if not self.within:
            raise InputError(
                f"The source gave no batches in epoch {self.epoch + 1}, so it can be read only "
                "once. Pass a list of its batches, or an object whose __iter__ starts afresh."
            )
        supply.steps = supply.steps or self.within
        self.epoch, self.within = self.epoch + 1, 0
