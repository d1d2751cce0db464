"""Sums of products of rows that lie near one another, a batch at a time."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ..support.tensors import Floats


class Ends(NamedTuple):
    """The first and the last rows of a run, as many as there are lags."""

    head: Floats
    tail: Floats


class Windows(NamedTuple):
    """Σ (1 − |i − j| / (lags + 1)) aᵢ aⱼᵀ over the rows within `lags` of each other.

    A file's batches come in order. Files may not, so their ends are kept until all are there.
    """

    lags: int
    total: Floats
    ends: dict[int, Ends]  # by file

    @staticmethod
    def of(rows: Floats, lags: int, file: int) -> "Windows":
        return Windows(lags, _products(rows, lags), {file: _ends(rows, rows, lags)})

    def merge(self, later: "Windows") -> "Windows":
        total = self.total + later.total
        ends = self.ends | later.ends
        for file in self.ends.keys() & later.ends.keys():
            (head, before) = self.ends[file]
            (after, tail) = later.ends[file]
            total += _products(np.r_[before, after], self.lags)
            total -= _products(before, self.lags) + _products(after, self.lags)
            ends[file] = _ends(np.r_[head, after], np.r_[before, tail], self.lags)
        return Windows(self.lags, total, ends)

    def joined(self) -> tuple[Floats, Ends]:
        """The total and the ends of the files as one table."""
        files = (Windows(self.lags, np.zeros(()), {0: self.ends[at]}) for at in sorted(self.ends))
        whole = reduce(Windows.merge, files, self._replace(ends={}))
        return whole.total, whole.ends[0]


def _ends(first: Floats, last: Floats, lags: int) -> Ends:
    return Ends(first[:lags].copy(), last[max(len(last) - lags, 0) :].copy())


def _products(rows: Floats, lags: int) -> Floats:
    """Two rows share as many windows of lags + 1 rows as Bartlett's weight asks for."""
    running = np.pad(rows, ((lags + 1, lags), (0, 0))).cumsum(axis=0)
    sums = running[lags + 1 :] - running[: -lags - 1]
    return np.asarray(sums.T @ sums / (lags + 1))
