"""Find the rows that are copies of one another, as opposed to alike by chance.

A row here is its features and then its target, as float64. Rows of a few discrete columns repeat
by chance, and each is an observation of its own. A repeat is a copy if the row's values are too
rare among the other rows for chance to have put them together twice.

The rank needs a count of the distinct rows too, since rows that repeat round alike.
"""

from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..support.tensors import SIGNED, Batch, Floats
from .source import Rows
from .units import LONG_INTEGERS

Keys: TypeAlias = NDArray[np.int64]

CHANCE = 0.1  # how many more of a row chance must be expected to give, for a repeat to be its work
COMMON = 0.2  # of the rows: one that makes up so many is a usual value, such as all zeros
FEW = 10  # rows, which are too few to show that
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scrambled(numbers: NDArray[np.int64] | NDArray[np.uint64], seed: int = 0) -> Keys:
    """Return a hash of each number, which is as good as random and not negative."""
    bits = (numbers.view(np.uint64) ^ np.uint64(int(seed) * int(GOLDEN) % 2**64)) * GOLDEN
    for _ in range(2):
        bits ^= bits >> np.uint64(32)
        bits *= np.uint64(0x2545F4914F6CDD1D)
    return (bits >> np.uint64(1)).view(np.int64)


def row_keys(rows: Floats) -> Keys:
    """Return a hash of each row."""
    factors = scrambled(np.arange(1, rows.shape[1] + 1)).view(np.uint64) | np.uint64(1)
    return scrambled(np.einsum("ij,j->i", _folded(rows), factors))


def sample_size(columns: int) -> int:
    return min(max(2**20 // columns, 256), 2048)


class Hashed(NamedTuple):
    """These hashes of some rows show only which of their values are equal."""

    keys: Keys
    features: Keys  # of each row without its target
    cells: NDArray[np.int32]

    @staticmethod
    def of(rows: Floats) -> "Hashed":
        cells = ((_folded(rows) * GOLDEN) >> np.uint64(33)).astype(np.int32)
        return Hashed(row_keys(rows), row_keys(rows[:, :-1]), cells)

    def at(self, rows: NDArray[np.intp] | slice) -> "Hashed":
        return Hashed._make(values[rows] for values in self)

    def merge(self, later: "Hashed") -> "Hashed":
        return Hashed._make(np.r_[a, b] for a, b in zip(self, later, strict=True))


class Frequencies:
    """This counts how often each value occurs, in a sample of the rows."""

    def __init__(self, sample: Hashed) -> None:
        self.sample = sample
        self.keys = np.sort(sample.keys)
        self.features = np.sort(sample.features)

    def beyond_chance(self, rows: Floats, among: int) -> NDArray[np.bool_]:
        """Return for each row whether a repeat of it, `among` so many rows, would be a copy."""
        hashed = Hashed.of(rows)
        size = len(self.keys)
        own = _count(self.keys, hashed.keys)
        distinct, with_other_targets = self._variety
        rarest = size / among / distinct**2

        def share(column: int, at: NDArray[np.intp] | slice) -> Floats:
            others = _count(self._columns[column], hashed.cells[at, column]) - own[at]
            return np.maximum(others / size, rarest)

        # Features may depend on one another, so first ask whether they repeat as a whole.
        target = share(-1, slice(None))
        same_features = np.maximum(_count(self.features, hashed.features) - own, with_other_targets)
        found = (same_features * target < CHANCE) & (own <= max(COMMON * size, FEW))

        if not with_other_targets:  # the target may follow from the features, and so say little
            target = np.maximum(target, 1 / distinct)
        expected = among * target  # repeats by chance, if the columns are independent
        in_doubt = np.flatnonzero(found)
        for column in range(rows.shape[1] - 1):
            in_doubt = in_doubt[expected[in_doubt] >= CHANCE]
            if not len(in_doubt):
                break
            expected[in_doubt] *= share(column, in_doubt)
        return np.asarray(found & (expected < CHANCE))

    @cached_property
    def _columns(self) -> NDArray[np.int32]:
        return np.sort(np.ascontiguousarray(self.sample.cells.T))

    @cached_property
    def _variety(self) -> tuple[int, float]:
        """Return how many rows are distinct, and what share of those have another's features."""
        _, first = np.unique(self.sample.keys, return_index=True)
        features = np.sort(self.sample.features[first])
        return len(first), float(np.mean(_count(features, features) > 1))


def _count(ordered: NDArray[np.integer], values: NDArray[np.integer]) -> NDArray[np.intp]:
    return ordered.searchsorted(values, "right") - ordered.searchsorted(values, "left")


def _folded(rows: Floats) -> NDArray[np.uint64]:
    """Round numbers differ only in their high bits, which a product would lose."""
    bits = (rows + 0.0).view(np.uint64)  # adding zero makes −0 the same as 0
    bits ^= bits >> np.uint64(32)
    return bits


# Counting the distinct rows

PLACES = 1024  # enough to tell a few thousand values from more
MARKED = 2**17  # numbers of a batch
ALL = slice(None)


def marks_of(X: Tensor) -> NDArray[np.bool_]:
    """Mark where each column's values fall by their hashes, and then whole rows: (PLACES, d + 1).

    Of many columns, each need show only a few values, since their counts will be multiplied.
    """
    few = X[:: X.numel() // MARKED | 1]
    rows = _hashes(X.view(SIGNED[X.itemsize]).sum(dim=1, keepdim=True))
    places = [hashes >> 32 & (PLACES - 1) for hashes in (_hashes(few), rows)]
    marks = [at.new_zeros(PLACES, at.shape[1]).bool().scatter_(0, at, True) for at in places]
    return torch.cat(marks, dim=1).cpu().numpy()


def distinct_rows(rows: Rows, columns: Tensor, most: int, targets: bool = False) -> float:
    """Count no further than `most`, or estimate from their marks if the rows are gone.

    With `targets`, rows that differ only in those are distinct too. The marks cannot show that.
    """

    seen = columns[:0]

    def union(a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b]).unique() if len(a) < most else a

    def so_far(batch: Batch) -> Tensor:
        nonlocal seen
        if len(seen) < most:
            hashes = _hashes(batch.X, columns)
            hashes = torch.cat([hashes, _hashes(batch.y)], dim=1) if targets else hashes
            seen = union(seen, _of_rows(hashes))
        return seen

    if rows.marks is None:
        return len(rows.total(so_far, union))
    counts = -PLACES * np.log1p(-rows.marks.mean(axis=0))
    # The columns cancel, so some follow from the rest. Half are taken to vary freely.
    free = np.sort(counts[columns.tolist()])[::-1][: len(columns) // 2]
    return float(min(free.prod(), counts[-1], most))


def _hashes(X: Tensor, columns: Tensor | slice = ALL) -> Tensor:
    bits = X.view(torch.int64) if X.dtype in LONG_INTEGERS else X.double().view(torch.int64)
    return _mixed(_mixed(bits[:, columns]))


def _of_rows(hashes: Tensor) -> Tensor:
    odd = torch.arange(1, 2 * hashes.shape[1] + 1, 2, device=hashes.device)
    return _mixed((hashes * odd).sum(dim=1))


def _mixed(bits: Tensor) -> Tensor:
    return (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D  # an odd number; overflow wraps
