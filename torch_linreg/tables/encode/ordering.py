"""Find the values at given places in a sorted column, without holding or exchanging the column."""

from collections.abc import Callable, Iterable

import numpy as np

from ...rows.order import MAX_HELD, OfValues, least_reaching
from ...support.merging import Add, Value, added, merged
from ...support.ranks import Ranks
from ...support.tensors import Floats


class Ordered:
    def __init__(self, read: Callable[[], Iterable[Floats]], ranks: Ranks) -> None:
        """`read` gives this rank's values in batches, each time it is called. NaN is left out."""
        self.read, self.ranks = read, ranks
        self.count = self._total(lambda values, _: len(values)) or 0

    def at(self, places: Floats) -> Floats:
        """Counted from 0. A place between two is interpolated."""
        wanted = np.r_[np.floor(places), np.ceil(places)] + 0.5
        few = self.count <= MAX_HELD and self.ranks.size == 1
        below, above = least_reaching(self._total, wanted, few).reshape(2, -1)
        return np.asarray(below + places % 1 * (above - below))

    def least_above(self, value: float) -> float:
        return self._total(lambda values, _: float(values[values > value].min(initial=np.inf)), min)

    def _total(self, of: OfValues[Value], add: Add[Value] = added) -> Value:
        known = (values[~np.isnan(values)] for values in self.read())
        return self.ranks.merge(
            merged((of(values, np.ones(len(values))) for values in known), add), add
        )
