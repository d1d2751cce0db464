"""The batches that `train` feeds to the loop."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from .history import History

Pair: TypeAlias = tuple[Tensor, Tensor]
Progress: TypeAlias = Callable[[int, int], None]  # called with the work done and the work in all

STEPS_BETWEEN_CHECKS = 16  # reading a cost makes the host wait for a GPU


def epochs_of(X: Tensor, y: Tensor, epochs: int, batch_size: int, seed: int) -> Iterator[Pair]:
    """Every row once per epoch: all together, or in minibatches shuffled afresh each epoch."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        if batch_size >= len(X):
            yield X, y
            continue
        order = torch.randperm(len(X), generator=generator, device="cpu").to(X.device)
        for rows in order.split(batch_size):
            yield X.index_select(0, rows), y.index_select(0, rows)


def while_finite(
    batches: Iterable[Pair], history: History, steps: int, progress: Progress | None
) -> Iterator[Pair]:
    """Pass the batches on, and stop soon after the cost overflows."""
    for done, batch in enumerate(batches, start=1):
        yield batch
        if progress:
            progress(done, steps)
        if done % STEPS_BETWEEN_CHECKS == 0 and not math.isfinite(history.latest_cost()):
            return
