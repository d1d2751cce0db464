"""What the solver and the statistics may ask of the rows, wherever they are."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ..support.devices import CPU, Device, choose_device
from ..support.double_double import MAX_TERMS
from ..support.parallel import Add, Value, added
from ..support.tensors import SHORT_SUM, Batch
from .sums import Sums
from .units import Extent, Schema

OfBatch: TypeAlias = Callable[[Batch], Value]  # what one batch adds to a total

CPU_BATCH = 2**18  # numbers: a batch stays in the cache between the operations on it
GPU_BATCH = 2**24  # numbers: enough to hide the cost of launching a kernel
GPU_WORK = 1e11  # rows × columns²: about where a CPU needs as long as CUDA does to start
SMALL = 2**21  # numbers: up to here a copy or the last digits cost milliseconds


WORTH_COMPILING = 2**23  # numbers in X: below this, loading the compiler costs more than it saves


class Rows(Protocol):
    """Every answer is for all ranks' rows, less those of weight zero."""

    schema: Schema
    device: torch.device  # where batches are delivered
    streamed: bool  # if so, its sums are known already, and `total` refuses rows that have changed
    marks: NDArray[np.bool_] | None  # only if the rows are gone: see distinct.py

    @property
    def shared(self) -> bool:
        """Whether other ranks hold some of them, and so take part in every pass."""

    @property
    def weight_unit(self) -> float:
        """What the user's weights were divided by, so that the largest is about 1."""

    @property
    def count(self) -> int: ...

    @property
    def total_weight(self) -> float: ...

    def extent(self) -> Extent:
        """Or an error that locates a number which is not finite."""

    def sums(self, exact: bool = False) -> Sums:
        """The rows condensed, by one pass at most. Rows that are gone have exact sums."""

    def total(
        self,
        of: OfBatch[Value],
        add: Add[Value] = added,
        start: Any = None,
        size: int = 0,
        threaded: bool = False,
    ) -> Value:
        """One pass, that adds up `of` over batches of at most `size` rows, if that is given.

        X is (n, d) and y (n, k), in the user's types. Any weights are (n, 1), in float64. Each rank
        adds to its own `start`, which must therefore count for nothing. If `of` works on
        native arrays it may be `threaded`, and its values are then added in pairs.
        """

    @property
    def fold_sums(self) -> dict[int, Sums]:
        """Of each fold, from the pass that gave `sums`. Empty if the rows have no folds."""

    def beside_fold(self, fold: int, inside: bool) -> "Rows":
        """The rows inside a fold, or else the rest."""

    def kept(self) -> "Rows":
        """The same rows for a result to hold: copied if that is cheap, and with no `progress`."""


def batch_size(rows: Rows) -> int:
    width = rows.schema.columns + rows.schema.outputs
    numbers = GPU_BATCH if rows.device.type == "cuda" else CPU_BATCH
    return max(numbers // width // SHORT_SUM, 2) * SHORT_SUM


def sliced_batch_size(rows: Rows, least: int) -> int:
    """For double-double arithmetic, which makes many copies. Small ones need no fresh memory."""
    width = rows.schema.columns + rows.schema.outputs
    on_cpu = min(max(rows.count * width // 8, CPU_BATCH // 16), CPU_BATCH // 2)
    return min(
        max((GPU_BATCH if rows.device.type == "cuda" else on_cpu) // width, least), MAX_TERMS
    )


def is_small(rows: Rows) -> bool:
    return rows.count * (rows.schema.columns + 1) * rows.schema.outputs <= SMALL


def at_hand(rows: Rows) -> bool:
    """Whether they can be read again."""
    return rows.marks is None


def device_for(request: Device, home: torch.device, rows: int, columns: int) -> torch.device:
    """The exact fit is written for a CPU and for CUDA. The host stands in for any other device."""
    chosen = choose_device(request, home, worth_a_gpu=rows * columns**2 > GPU_WORK)
    return chosen if chosen.type == "cuda" else CPU
