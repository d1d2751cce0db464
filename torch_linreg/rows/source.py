"""What the solver and the statistics may ask of the rows, wherever they are."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..support.ranks import Add, Value, added
from ..support.tensors import Batch

OfBatch: TypeAlias = Callable[[Batch], Value]  # what one batch adds to a total

CPU_BATCH = 2**18  # numbers: a batch stays in the cache between the operations on it
CPU_ROWS = 1024  # a CPU adds rows one after another, and longer sums drift where rows repeat
GPU_BATCH = 2**24  # numbers: enough to hide the cost of launching a kernel
GPU_WORK = 1e11  # rows × columns²: about where a CPU needs as long as CUDA does to start
SMALL = 2**21  # numbers: up to here a copy or the last digits cost milliseconds


class Schema(NamedTuple):
    columns: int  # d, of X
    outputs: int  # k, of y
    dtype: torch.dtype  # of X
    precision: Tensor  # (d,), the relative rounding error that each column arrived with
    names: list[str] | None  # of X's columns, if it named them
    targets: list[str] | None  # of y's columns; None if y was flat


class Extent(NamedTuple):
    """Of every column of X and then y."""

    least: Tensor
    most: Tensor
    mean: Tensor
    whole: Tensor  # true for a column of whole numbers
    weight: Tensor  # (), of all the rows

    def merge(self, other: "Extent") -> "Extent":
        weight = self.weight + other.weight
        least, most = self.least.minimum(other.least), self.most.maximum(other.most)
        mean = self.mean + (other.mean - self.mean) * (other.weight / weight)
        return Extent(least, most, mean, self.whole & other.whole, weight)


class Rows(Protocol):
    """Every answer is for all ranks' rows, less those of weight zero."""

    schema: Schema
    device: torch.device  # where batches are delivered
    weight_unit: float  # what the user's weights were divided by, so that the largest is about 1

    @property
    def count(self) -> int: ...

    @property
    def total_weight(self) -> float: ...

    def extent(self) -> Extent:
        """Or an error that locates a number which is not finite."""

    def total(
        self, of: OfBatch[Value], add: Add[Value] = added, start: Any = None, size: int = 0
    ) -> Value:
        """One pass, that adds up `of` over batches of at most `size` rows, if that is given.

        X is (n, d) and y (n, k), in the user's types. Any weights are (n, 1), in float64. Each rank
        adds to its own `start`, which must therefore count for nothing.
        """

    def kept(self) -> "Rows":
        """The same rows for a result to hold: copied if that is cheap, and with no `progress`."""


def batch_size(rows: Rows) -> int:
    width = rows.schema.columns + rows.schema.outputs
    if rows.device.type == "cuda":
        return GPU_BATCH // width
    return min(max(CPU_BATCH // width, 512), CPU_ROWS)


def is_small(rows: Rows) -> bool:
    return rows.count * (rows.schema.columns + 1) * rows.schema.outputs <= SMALL
