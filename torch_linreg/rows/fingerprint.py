"""Whether a source gave the same rows again: in any order, and but for their last bits."""

import numpy as np
import torch
from torch import Tensor

from ..support.native import on_host
from ..support.tensors import FLOAT32, Batch, to_numpy
from .arrays import Arrays
from .scan import Scan
from .units import Scaling

JITTER = 1e-6  # of a column's spread: float64 values may have been computed in float32


class Fingerprint:
    """For each target, the root mean square of its sum with a random mix of the columns."""

    def __init__(self, scan: Scan) -> None:
        sums = scan.sums
        (d, k) = scan.schema[:2]
        self.unit = scan.weight_unit
        self.weight = sums.extent.weight
        self.total = np.zeros(k)
        self.scaling = Scaling.of(sums.shift, sums.scale, d)
        spread = sums.deviations / sums.scale
        draws = np.random.default_rng(0).standard_normal(d) / max(d, 1) ** 0.5
        per_spread = 1 / np.where(spread > 0, spread, 1.0)
        self.mix = np.append(0, draws * per_spread[:d])
        self.own = per_spread[d:]

        mixed = self.mix @ on_host(sums.products.high)
        targets = (2 * mixed[1 + d :] + sums.squares.high * self.own) * self.own
        self.expected = np.sqrt(np.maximum(mixed[: 1 + d] @ self.mix + targets, 0) / self.weight)

        # A target may come from the columns, and so share their jitter, but has its own last bit.
        sizes = per_spread * np.hypot(sums.shift / sums.scale, spread)
        precision = scan.schema.precision
        own = np.append(precision, np.full(k, scan.schema.y_precision)) * sizes
        own[d:] += precision.max(initial=0)
        # The last bits of a 16-bit type would hide real changes, but they average out.
        averaged = np.minimum(own, own**2 + 4 * own / scan.rows**0.5)
        jitter = JITTER + 2 * np.maximum(averaged, np.minimum(own, FLOAT32 * sizes))
        self.slack = np.linalg.norm(draws * jitter[:d]) + jitter[d:]

    def add(self, part: Arrays) -> None:
        mix, own = (torch.from_numpy(values).to(part.device) for values in (self.mix, self.own))

        def squares(batch: Batch) -> Tensor:
            Z, t = self.scaling.split(self.scaling.rounded(batch))
            return batch.weigh((Z @ mix[:, None] + t * own).square()).sum(dim=0)

        self.total += to_numpy(part.total(squares)) * (part.weight_unit / self.unit)

    def matches(self) -> bool:
        """Whether the rows that have been added are those of the scan."""
        return bool((np.abs(np.sqrt(self.total / self.weight) - self.expected) <= self.slack).all())
