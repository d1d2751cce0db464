"""Medians and other quantiles of a value of each row, in memory that does not grow with them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from ..support.limits import LIMITS
from ..support.parallel import Value
from ..support.tensors import Batch, Floats, to_numpy
from .source import Rows

OfRows: TypeAlias = Callable[[Batch], Tensor]  # (n, 1), in float64
OfValues: TypeAlias = Callable[[Floats, Floats], Value]  # of some values and their weights

TIE = 1e-12  # of the total weight, which rounding in its sum cannot reach


def median(rows: Rows, of: OfRows) -> float:
    """Return the median, as if each row were repeated in proportion to its weight."""
    return float(np.mean(quantiles(rows, of, [0.5 - TIE, 0.5 + TIE])))


def quantiles(rows: Rows, of: OfRows, shares: Sequence[float]) -> Floats:
    """For each share, return the least value that has so much of the weight at or below it."""
    wanted = np.array(shares) * rows.total_weight
    # Ranks exchange counts, and never values.
    few = rows.count <= LIMITS.sorted_values and not rows.shared
    return least_reaching(lambda each: rows.total(lambda b: each(*_read(b, of))), wanted, few)


def least_reaching(total: Callable[[OfValues[Any]], Any], wanted: Floats, few: bool) -> Floats:
    """Return the least values with these weights at or below them. `total` makes one pass."""
    if few:
        parts = total(lambda values, weights: [(values, weights)])
        values, weights = map(np.concatenate, zip(*parts, strict=True))
        order = values.argsort()
        return np.asarray(values[order[np.searchsorted(weights[order].cumsum()[:-1], wanted)]])

    # Floats sort as their bits do, so each pass counts its way to the next sixteen of those.
    found = np.zeros(len(wanted), np.uint64)
    for place in 48, 32, 16, 0:

        def counts(values: Floats, weights: Floats, place: int = place) -> Floats:
            leading = _in_order(values.view(np.uint64)) >> np.uint64(place)
            digits = (leading & np.uint64(0xFFFF)).astype(int)
            earlier = leading >> np.uint64(16)
            alike = (earlier == start for start in found)
            return np.stack(
                [np.bincount(digits[at], weights[at], 2**16) for at in alike], dtype=float
            )

        running = np.pad(total(counts).cumsum(axis=1), ((0, 0), (1, 0)))
        wanted = np.minimum(wanted, running[:, -1])
        digit = (running[:, 1:] < wanted[:, None]).sum(axis=1)
        wanted -= running[np.arange(len(digit)), digit]
        found[:] = found << np.uint64(16) | digit.astype(np.uint64)
    return np.where(found >> np.uint64(63), found ^ np.uint64(2**63), ~found).view(np.float64)


def _read(batch: Batch, of: OfRows) -> tuple[Floats, Floats]:
    values = np.ascontiguousarray(to_numpy(of(batch))[:, 0])
    return values, np.ones(len(values)) if batch.weights is None else to_numpy(batch.weights)[:, 0]


def _in_order(bits: Any) -> Any:
    return np.where(bits >> np.uint64(63), ~bits, bits | np.uint64(2**63))
