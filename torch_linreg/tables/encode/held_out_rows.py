"""Which rows are held out: some at random, or the last in an order, with their ties."""

import math

import numpy as np
from numpy.typing import NDArray

from ...support.tensors import Floats
from .ordering import Ordered

SHUFFLED = 2**16  # rows together, so that the split does not depend on the batches


def at_random(start: int, size: int, total: int, share: float, seed: int) -> NDArray[np.bool_]:
    """For `size` rows from `start` on, in a table of `total`."""
    runs = []
    for first in range(start - start % SHUFFLED, start + size, SHUFFLED):
        rows = min(SHUFFLED, total - first)
        runs.append(np.random.default_rng([seed, first]).permutation(rows) < round(share * rows))
    return np.concatenate(runs)[start % SHUFFLED :][:size]


def first_held_out(order: Ordered, share: float) -> float:
    """The least value from which on there is no more than the share; or else the last value."""
    if not order.count:
        return math.inf
    kept = max(order.count - round(share * order.count), 1)
    last_kept, last = order.at(np.array([kept, order.count]) - 1.0)
    return min(order.least_above(last_kept), float(last))


def dividing(starts: Floats, rows: Ordered) -> Floats:
    """Return the blocks' starts, with one moved if need be so that these rows are in two blocks."""
    first, last = rows.at(np.array([0.0, rows.count - 1]))
    if first == last or ((first < starts) & (starts <= last)).any():
        return starts
    nearest = np.abs(starts - last).argmin()
    return np.sort(np.append(np.delete(starts, nearest), last))
