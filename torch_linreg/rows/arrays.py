"""The user's rows, read a chunk at a time so that X is never copied whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..support.batches import Progress
from ..support.ranks import ALONE, Ranks
from ..support.tensors import require_finite
from .extent import Extent, extent_of

CPU_CHUNK = 2**18  # numbers: a chunk stays in the cache between the operations on it
CPU_ROWS = 1024  # a CPU adds rows one after another, and longer sums drift where rows repeat
GPU_CHUNK = 2**24  # numbers: enough to hide the cost of launching a kernel


class Chunk(NamedTuple):
    X: Tensor  # (n, d), in the user's type
    Y: Tensor  # (n, k), in the user's type
    weights: Tensor | None  # (n, 1), float64, positive

    def weigh(self, values: Tensor, power: float = 1.0) -> Tensor:
        return values if self.weights is None else values * self.weights**power


@dataclass(frozen=True)
class Rows:
    X: Tensor  # (m, d)
    Y: Tensor  # (m, k)
    weights: Tensor | None  # (m,), float64, the largest about 1
    weight_unit: float  # what the user's weights were divided by
    precision: Tensor  # (d,), the relative rounding error that each column arrived with
    device: torch.device  # where chunks are delivered
    names: list[str] | None  # of X's columns, if it named them
    targets: list[str] | None  # of Y's columns; None if y was flat
    progress: Progress | None
    ranks: Ranks = ALONE  # `chunks` yields this rank's rows; the counts are of all ranks'
    in_memory: ClassVar[bool] = True

    @cached_property
    def count(self) -> int:
        """Rows of weight zero are absent, here and in every chunk."""
        return len(self.X) if self.weights is None else int(self.weights.count_nonzero())

    @cached_property
    def total_weight(self) -> float:
        return len(self.X) if self.weights is None else float(self.weights.sum())

    def extent(self) -> Extent:
        return extent_of(self.chunks(max(self.chunk_size, CPU_CHUNK // (self.X.shape[1] + 1))))

    def chunks(self, size: int | None = None) -> Iterator[Chunk]:
        size = size or self.chunk_size
        for start in range(0, len(self.X), size):
            span = slice(start, start + size)
            X, Y = self.X[span].to(self.device), self.Y[span].to(self.device)
            if self.weights is None:
                yield Chunk(X, Y, None)
            else:
                weights = self.weights[span, None].to(self.device)
                if self.count < len(self.X):
                    present = weights[:, 0] > 0
                    X, Y, weights = X[present], Y[present], weights[present]
                if len(X):
                    yield Chunk(X, Y, weights)
            if self.progress:
                self.progress(min(start + size, len(self.X)), len(self.X))

    @property
    def chunk_size(self) -> int:
        width = self.X.shape[1] + self.Y.shape[1]
        if self.device.type == "cuda":
            return GPU_CHUNK // width
        return min(max(CPU_CHUNK // width, 512), CPU_ROWS)

    def uploaded(self) -> Self:
        """On the GPU once and for all if the rows fit; otherwise each pass uploads its chunks."""
        if self.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(self.device)
            if self.X.nbytes + self.Y.nbytes > free // 2:
                return self
        weights = None if self.weights is None else self.weights.to(self.device)
        return replace(self, X=self.X.to(self.device), Y=self.Y.to(self.device), weights=weights)

    def every(self, stride: int) -> Self:
        """A sample that shares the rows' memory."""
        weights = None if self.weights is None else self.weights[::stride]
        return replace(self, X=self.X[::stride], Y=self.Y[::stride], weights=weights, progress=None)

    def copy(self) -> Self:
        return replace(self, X=self.X.clone(), Y=self.Y.clone())

    def require_finite(self) -> None:
        """Locate the NaN or infinity that a pass has run into."""
        for values, name, columns in ((self.X, "X", self.names), (self.Y.squeeze(1), "y", None)):
            if self.weights is not None:
                absent = (self.weights == 0).to(values.device).view(-1, *[1] * (values.ndim - 1))
                values = values.masked_fill(absent, 0)
            require_finite(values, name, columns)
