"""Find the values at given places in a sorted column, without holding or exchanging the column."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from ...rows.order import OfValues, least_reaching
from ...support.limits import LIMITS
from ...support.parallel import Add, Value, added, merged
from ...support.ranks import Ranks
from ...support.tensors import Floats
from ..cells.profile import Profile
from ..cells.values import read_labels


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


class Ordered:
    def __init__(self, read: Callable[[], Iterable[Floats]], ranks: Ranks) -> None:
        """`read` gives this rank's values in batches, each time it is called. NaN is left out."""
        self.read = read
        self.ranks = ranks
        self.count = self._total(lambda values, _: len(values)) or 0

    def at(self, places: Floats) -> Floats:
        """Counted from 0. A place between two is interpolated."""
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
