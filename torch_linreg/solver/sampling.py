"""Coordinates from a sample of the rows. A pass costs only m·d, where a factor costs m·d²."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from ..rows.arrays import Arrays
from ..rows.source import Rows
from .coordinates import Coordinates, by_cholesky
from .passes.choice import gram_of
from .problem import Problem, Ridge, RowCost, in_standard_units

STRIDES = (5, 11, 13, 17, 23, 37, 59, 101, 211, 503, 1009)  # primes, so that few cycles are in step
MIN_ROWS_PER_COLUMN = 8
SURVEY_ROWS = 512  # enough to choose units
SHORTFALL = 1e-3  # the step on the sample leaves this share of the way to its minimum
TRUSTED = 1e-7  # of a target's spread: a whitened gradient this small proves the factor


@dataclass(frozen=True)
class Sample:
    problem: Problem  # on the sampled rows
    coordinates: Coordinates
    momentum: float  # p/s for p columns and s rows; each step multiplies the error by its root
    start: Tensor  # (k, p), a random θ
    trusted_below: Tensor  # (k,), the whitened gradient under which the factor has proved itself

    def error_left(self, gradient: Tensor, previous: Tensor) -> Tensor:
        """The whitened error that a step may leave in any one coefficient, from gradients' lengths.

        An inexact step stirs the error among the coefficients, so none can count on its own share.
        """
        length = gradient + self.momentum * previous.nan_to_num(posinf=0.0)
        share = min(1.0, 4 / len(self.coordinates.P) ** 0.5)  # four standard deviations
        return torch.where(gradient <= self.trusted_below, share * length, math.inf)


def draw_sample(rows: Rows, intercept: bool, cost: RowCost, penalty: Ridge) -> Sample | None:
    """None if a sample would not pay, or leaves any doubt about the rank: all rows settle that."""
    p = rows.schema.columns + intercept
    strides = [stride for stride in STRIDES if rows.count // stride >= MIN_ROWS_PER_COLUMN * p]
    if not strides or not isinstance(rows, Arrays):
        return None
    stride = min(strides, key=lambda stride: _passes(rows.count // stride, p, stride))
    sample = rows.every(stride)
    few = sample.every(max(sample.count // SURVEY_ROWS, 1) | 1)  # odd, to see alternating flags
    if sample.count < MIN_ROWS_PER_COLUMN * p or not few.count:
        return None
    try:
        problem = in_standard_units(few, intercept, cost, penalty)
    except InputError:  # the survey of all rows will raise it, with the right row number
        return None
    units = replace(problem.units, precision=rows.schema.precision.to(rows.device))
    problem = problem._replace(rows=sample, units=units)
    found = by_cholesky(problem, gram_of(sample, units))
    if found is None or found.dependent.any():
        return None
    coordinates = replace(found, method="sample", gram=None)
    spread = torch.cat([units.targets(batch.y) for batch in few.batches()]).square().mean(0).sqrt()
    start = _random_start(coordinates, TRUSTED * spread, rows.total_weight / sample.total_weight)
    return Sample(problem, coordinates, p / sample.count, start, TRUSTED * spread)


def _random_start(coordinates: Coordinates, trusted: Tensor, most_overweight: float) -> Tensor:
    """A θ that plants an error in every direction, so that a poor factor cannot go unnoticed.

    A sample can give one direction far too much weight, as when it holds an outlier. Steps there
    are then too short, and an error looks that much smaller than it is. The planted error would
    stay, and even so understated would keep the gradient at about ten times `trusted`.
    """
    generator, size = torch.Generator().manual_seed(0), (len(trusted), len(coordinates.P))
    signs = torch.randint(2, size, generator=generator, device="cpu") * 2 - 1
    lengths = 0.5 + torch.rand(size, generator=generator, dtype=trusted.dtype, device="cpu")
    distance = 10 * trusted[:, None] * most_overweight / SHORTFALL
    return ((signs * lengths).to(trusted) * distance) @ coordinates.P.T


def _passes(sampled: int, p: int, stride: int) -> float:
    """The whole fit's time, in passes: the sample's factor, then steps to gain about 8 digits."""
    factor_of_all_rows = 6 + p / 20  # measured: standardising, then the Gram matrix
    return factor_of_all_rows / stride + 2 * math.log(1e8) / math.log(sampled / p)
