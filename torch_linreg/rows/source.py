"""What the solver and the statistics may ask of the rows, wherever they are."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ..support.parallel import Add, Value, added
from ..support.tensors import Batch, Progress
from .sums import Sums
from .units import Extent, Schema

OfBatch: TypeAlias = Callable[[Batch], Value]  # what one batch adds to a total


class Rows(Protocol):
    """Every answer is for all ranks' rows, less those of weight zero."""

    schema: Schema
    device: torch.device  # where batches are delivered
    progress: Progress | None  # told of every batch of a pass
    weight_unit: float  # what the user's weights were divided by, so that the largest is about 1
    among: int  # how many rows there are in all, if these are only some
    streamed: bool  # if so, its sums are known already, and `total` refuses rows that have changed
    shared: bool  # whether other ranks hold some of the rows, and so take part in every pass
    may_change: bool  # whether they are the user's own arrays, which nothing watches
    at_hand: bool  # whether they can be read again
    marks: NDArray[np.bool_] | None  # if not, these tell how many are distinct: see copies.py

    @property
    def count(self) -> int: ...

    @property
    def total_weight(self) -> float: ...

    def extent(self) -> Extent:
        """Return each column's range, or raise an error that locates a NaN or an infinity."""

    def sums(self, exact: bool = False) -> Sums:
        """Condense the rows, by one pass at most. Rows that are gone have exact sums."""

    def total(
        self, of: OfBatch[Value], add: Add[Value] = added, size: int = 0, threaded: bool = False
    ) -> Value:
        """Make one pass, and add up `of` over batches of at most `size` rows, if that is given.

        X is (n, d) and y (n, k), in the user's types. Any weights are (n, 1), in float64. If `of`
        starts no threads of its own it may be `threaded`, and its values are then added in pairs.
        """

    @property
    def fold_weights(self) -> dict[int, float]:
        """Return the total weight of each fold that has any, in the order of their numbers."""

    @property
    def fold_sums(self) -> dict[int, Sums]:
        """Return each fold's sums, from the pass that gave `sums`. There may be no folds."""

    def fold(self, number: int, inside: bool) -> "Rows":
        """Return the rows inside a fold, or else the rest."""

    def kept(self) -> "Rows":
        """Return the same rows for a result to hold, which are copied if that is cheap."""
