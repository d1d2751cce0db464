"""The batches that `train` feeds to the loop."""

import math
from collections.abc import Iterator

import torch

from ..support.tensors import Batch, Progress
from .modes import is_plain, modes_restored
from .task import Task


class Epochs:
    """Every row once per epoch: all together, or in minibatches shuffled afresh each epoch.

    Iteration starts after the steps that are `done`, with `shuffle_state` as that epoch began.
    Ranks take the same number of steps, each on its share of a batch.
    """

    def __init__(self, task: Task, epochs: int, progress: Progress | None) -> None:
        self.task, self.progress = task, progress
        self.per_epoch = math.ceil(task.rows / task.batch_size)
        self.steps, self.done = epochs * self.per_epoch, 0
        self.shuffle_state = torch.Generator().manual_seed(task.seed).get_state()

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._batches():
            self.done += 1
            yield batch
            if self.progress:
                with modes_restored(self.task.model):
                    self.progress(self.done, self.steps)

    def _batches(self) -> Iterator[Batch]:
        X, y, generator = self.task.X, self.task.y, torch.Generator().set_state(self.shuffle_state)
        share, plain = self.task.batch_size * len(X) / self.task.rows, is_plain(self.task.model)
        edges = [round(step * share) for step in range(1, self.per_epoch)]
        while self.done < self.steps:
            if not edges:
                yield Batch(X if plain else X.clone(), y.clone())
                continue
            order = torch.randperm(len(X), generator=generator, device="cpu").to(X.device)
            for rows in order.tensor_split(edges)[self.done % self.per_epoch :]:
                if (self.done + 1) % self.per_epoch == 0:
                    self.shuffle_state = generator.get_state()
                yield Batch(X.index_select(0, rows), y.index_select(0, rows))
