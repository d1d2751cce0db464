"""The batches that `train` feeds to the loop."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ..history import History
from .modes import modes_restored

Pair: TypeAlias = tuple[Tensor, Tensor]
Progress: TypeAlias = Callable[[int, int], None]  # called with the work done and the work in all

STEPS_BETWEEN_CHECKS = 16  # reading a cost makes the host wait for a GPU


class Epochs:
    """Every row once per epoch: all together, or in minibatches shuffled afresh each epoch.

    Iteration starts after the steps that are `done`. Ranks take the same number of steps, each on
    its share of a batch, out of `all_rows`. With `copy`, a model is free to overwrite its input.
    """

    def __init__(
        self,
        X: Tensor,
        y: Tensor,
        epochs: int,
        batch_size: int,
        seed: int,
        all_rows: int,
        copy: bool,
    ) -> None:
        self.X, self.y, self.share = X, y, batch_size * len(X) / all_rows
        self.per_epoch, self.copy = math.ceil(all_rows / batch_size), copy
        self.steps, self.done = epochs * self.per_epoch, 0
        self.shuffle_state = torch.Generator().manual_seed(seed).get_state()  # as the epoch began

    @property
    def finished(self) -> bool:
        return self.done == self.steps

    def __iter__(self) -> Iterator[Pair]:
        X, y, generator = self.X, self.y, torch.Generator().set_state(self.shuffle_state)
        edges = [round(step * self.share) for step in range(1, self.per_epoch)]
        while not self.finished:
            if not edges:
                self.done += 1
                yield X.clone() if self.copy else X, y.clone()
                continue
            order = torch.randperm(len(X), generator=generator, device="cpu").to(X.device)
            for rows in order.tensor_split(edges)[self.done % self.per_epoch :]:
                self.done += 1
                if self.done % self.per_epoch == 0:
                    self.shuffle_state = generator.get_state()
                yield X.index_select(0, rows), y.index_select(0, rows)


def while_finite(
    model: nn.Module, epochs: Epochs, history: History, progress: Progress | None
) -> Iterator[Pair]:
    """Pass the batches on, and stop soon after the cost overflows."""
    for batch in epochs:
        yield batch
        if progress:
            with modes_restored(model):
                progress(epochs.done, epochs.steps)
        if epochs.done % STEPS_BETWEEN_CHECKS == 0 and not math.isfinite(history.latest_cost()):
            return
