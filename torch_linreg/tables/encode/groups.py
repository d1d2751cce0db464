"""Assign rows to the holdout and to folds, in ways that do not depend on batches or ranks.

Rows go at random, in blocks of an order, or in groups that must stay together: those that a column
names, and the duplicates of a row.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...rows.copies import Frequencies, Hashed, Keys, row_keys, sample_size, scrambled
from ...rows.folds import Folds, numbered
from ...rows.order import OfValues, least_reaching
from ...support.limits import LIMITS
from ...support.parallel import Add, Value, added, merged, merged_in_pairs
from ...support.ranks import Ranks
from ...support.tensors import Floats
from ..cells.profile import Profile
from ..cells.values import read_labels
from ..options import Recipe
from ..table import tidy
from .features import case_may_matter, level_key
from .levels import is_missing_label

NO_GROUP = -1

SHUFFLED = 2**16  # rows that are shuffled together, so that batches do not affect the split


def random_holdout(start: int, size: int, total: int, share: float, seed: int) -> NDArray[np.bool_]:
    """Mark the held-out rows among `size` rows from `start` on, in a table of `total`."""
    runs = []
    for first in range(start - start % SHUFFLED, start + size, SHUFFLED):
        rows = min(SHUFFLED, total - first)
        runs.append(np.random.default_rng([seed, first]).permutation(rows) < round(share * rows))
    return np.concatenate(runs)[start % SHUFFLED :][:size]


class OrderStatistics:
    """This finds order statistics of a column, without holding it or sending it between ranks.

    `read` gives this rank's values in batches, each time it is called. NaN is left out.
    """

    def __init__(self, read: Callable[[], Iterable[Floats]], ranks: Ranks) -> None:
        self.read = read
        self.ranks = ranks
        self.count = self._total(lambda values, _: len(values)) or 0

    def at(self, places: Floats) -> Floats:
        """Return the values at these places, counted from 0. One between two is interpolated."""
        wanted = np.r_[np.floor(places), np.ceil(places)] + 0.5
        few = self.count <= LIMITS.sorted_values and self.ranks.size == 1
        below, above = least_reaching(self._total, wanted, few).reshape(2, -1)
        return np.asarray(below + places % 1 * (above - below))

    def least_above(self, value: float) -> float:
        return self._total(lambda values, _: float(values[values > value].min(initial=np.inf)), min)

    def block_starts(self, count: int) -> Floats:
        """Return where each block but the first begins: up to `count` blocks, that part no ties."""
        least, *starts = self.at(np.floor(np.arange(count) * self.count / count))
        found = np.unique(np.maximum(starts, self.least_above(least)))
        return np.asarray(found[np.isfinite(found)])

    def _total(self, of: OfValues[Value], add: Add[Value] = added) -> Value:
        known = (values[~np.isnan(values)] for values in self.read())
        return self.ranks.merge(
            merged((of(values, np.ones(len(values))) for values in known), add), add
        )


def first_held_out(order: OrderStatistics, share: float) -> float:
    """Return the least value from which on there is no more than the share, or else the last."""
    if not order.count:
        return math.inf
    kept = max(order.count - round(share * order.count), 1)
    last_kept, last = order.at(np.array([kept, order.count]) - 1.0)
    return min(order.least_above(last_kept), float(last))


def split_between_blocks(starts: Floats, rows: OrderStatistics) -> Floats:
    """Return the blocks' starts, with one moved if need be so that these rows are in two blocks."""
    first, last = rows.at(np.array([0.0, rows.count - 1]))
    if first == last or ((first < starts) & (starts <= last)).any():
        return starts
    nearest = np.abs(starts - last).argmin()
    return np.sort(np.append(np.delete(starts, nearest), last))


def origin_of(found: Profile) -> int:
    """Return what to count a column from, if float64 would merge its whole numbers, or else 0."""
    return int(found.largest) if found.kind == "number" and 2**53 <= found.largest < 2**128 else 0


def counted_from(origin: int, column: pa.ChunkedArray, values: Floats) -> Floats:
    """Return the column's values less the origin, which is taken off before they are rounded."""
    if not origin:
        return values
    spellings, indices = read_labels(column)
    exact = [int(text) - origin if text.strip().isdecimal() else np.nan for text in spellings]
    found = np.array(exact, dtype=float)[indices]
    return np.where(np.isnan(found) | np.isnan(values), values - origin, found)


def group_keys(column: pa.ChunkedArray, recipe: Recipe) -> Keys:
    """Return a key for each row's group that is as good as random, and the same on every rank."""
    spellings, indices = read_labels(column)
    keys = numbered(f"{recipe.seed} {_group_name(text, recipe.spellings)}" for text in spellings)
    gaps = list(map(is_missing_label, spellings))
    return np.asarray(np.where(gaps, NO_GROUP, keys)[indices])


def _group_name(spelling: str, choice: str | None) -> str:
    """Normalise a group's name. By default a word is the same in any case, and a code is not."""
    is_a_code = choice is None and case_may_matter({spelling, spelling.swapcase()})
    return tidy(spelling) if choice == "keep" or is_a_code else level_key(spelling)


class GroupCounts(NamedTuple):
    """This counts how many rows each group has of each class.

    Of very many groups it keeps those with the least keys. They are a sample, with exact counts,
    that does not depend on how the rows were batched or shared among ranks.
    """

    keys: Keys
    classes: Keys
    rows: Keys

    @staticmethod
    def of(keys: Keys, classes: Keys | None = None, rows: Keys | None = None) -> "GroupCounts":
        classes = np.zeros_like(keys) if classes is None else classes
        if not len(keys):
            return GroupCounts(keys, classes, keys)
        order = keys.argsort()
        order = order[classes[order].argsort(kind="stable")]
        keys = keys[order]
        classes = classes[order]
        starts = np.flatnonzero(np.r_[True, (np.diff(keys) != 0) | (np.diff(classes) != 0)])
        counts = np.add.reduceat(np.ones_like(keys) if rows is None else rows[order], starts)
        own = classes[starts]
        kept = np.arange(len(own)) - own.searchsorted(own) < LIMITS.counted_groups
        return GroupCounts(keys[starts][kept], own[kept], counts[kept])

    def merge(self, other: "GroupCounts") -> "GroupCounts":
        return GroupCounts.of(*map(np.concatenate, zip(self, other, strict=True)))

    @staticmethod
    def total(parts: Iterable["GroupCounts"], ranks: Ranks) -> "GroupCounts":
        return ranks.merge(merged_in_pairs(parts, GroupCounts.merge), GroupCounts.merge)


class GroupFolds:
    """This deals whole groups to the folds, by the rarest class in each, and the largest first."""

    def __init__(self, counts: GroupCounts, count: int) -> None:
        self.count = count
        self.keys, group = np.unique(counts.keys, return_inverse=True)
        classes, of_class = np.unique(counts.classes, return_inverse=True)
        self.by_class = len(classes) > 1
        rarity = np.bincount(of_class).argsort(kind="stable").argsort()
        rarest = np.full(len(self.keys), len(classes))
        np.minimum.at(rarest, group, rarity[of_class])
        order = np.lexsort((-np.bincount(group, counts.rows), rarest))
        self.folds = order.argsort() % count

    def of(self, keys: Keys) -> Folds:
        """Return each row's fold. Uncounted groups are many, so their keys share them evenly."""
        at = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        return np.where(self.keys[at] == keys, self.folds[at], keys % self.count)


class _RowSample(NamedTuple):
    """This random sample is made of the rows with the least of some random priorities."""

    priorities: Keys
    rows: Hashed

    @staticmethod
    def of(rows: Floats, priorities: Keys) -> "_RowSample":
        size = sample_size(rows.shape[1])
        if size < len(priorities):
            drawn = priorities.argpartition(size)[:size]
        else:
            drawn = np.arange(len(priorities))
        return _RowSample(priorities[drawn], Hashed.of(rows[drawn]))

    def merge(self, other: "_RowSample") -> "_RowSample":
        priorities = np.r_[self.priorities, other.priorities]
        drawn = priorities.argsort()[: sample_size(self.rows.cells.shape[1])]
        return _RowSample(priorities[drawn], self.rows.merge(other.rows).at(drawn))


class Duplicates(NamedTuple):
    """This tells which rows of a table would be duplicates if they repeated, and not chance."""

    frequencies: Frequencies
    among: int

    @staticmethod
    def find(
        read: Callable[[], Iterable[tuple[Floats, Keys]]], ranks: Ranks
    ) -> "Duplicates | None":
        """Return None if there are none. `read` gives this rank's rows and their numbers."""

        def add(
            a: tuple[int, GroupCounts, _RowSample], b: tuple[int, GroupCounts, _RowSample]
        ) -> tuple[int, GroupCounts, _RowSample]:
            return a[0] + b[0], a[1].merge(b[1]), a[2].merge(b[2])

        parts = (
            (len(rows), GroupCounts.of(row_keys(rows)), _RowSample.of(rows, scrambled(numbers)))
            for rows, numbers in read()
        )
        count, counts, sample = ranks.merge(merged_in_pairs(parts, add), add)
        repeated = counts.keys[counts.rows > 1]
        if not len(repeated):
            return None
        duplicates = Duplicates(Frequencies(sample.rows), count)
        each = (
            duplicates._are_duplicates(rows[np.isin(row_keys(rows), repeated)])
            for rows, _ in read()
        )
        own = merged(int(found.sum()) for found in each)
        return duplicates if ranks.merge(own) else None

    def keys(self, rows: Floats, numbers: Keys, seed: int) -> Keys:
        """Return a random key for each row, which only its copies share."""
        return scrambled(np.where(self._are_duplicates(rows), row_keys(rows), numbers), seed)

    def _are_duplicates(self, rows: Floats) -> NDArray[np.bool_]:
        return self.frequencies.beyond_chance(rows, self.among)
