"""Find the rows that are copies of one another, as opposed to alike by chance.

A row here is its features and then its target, as float64. Rows of a few discrete columns repeat
by chance, and each is an observation of its own. A repeat is a copy if the row's values are too
rare among the other rows for chance to have put them together twice.
"""

from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..support.tensors import Floats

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
    """Some rows, of which only what is equal can be told."""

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
    """How often each value occurs, in a sample of the rows."""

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
            if not len(in_doubt := in_doubt[expected[in_doubt] >= CHANCE]):
                break
            expected[in_doubt] *= share(column, in_doubt)
        return np.asarray(found & (expected < CHANCE))

    @cached_property
    def _columns(self) -> NDArray[np.int32]:
        return np.sort(np.ascontiguousarray(self.sample.cells.T))

    @cached_property
    def _variety(self) -> tuple[int, float]:
        """How many rows are distinct, and what share of those have another's features."""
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
