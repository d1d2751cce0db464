"""Coordinates from a sample of the rows. A pass costs only m·d, where a factor costs m·d²."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..rows.arrays import Arrays
from ..rows.source import Rows
from ..support.tensors import Floats, to_numpy
from .coordinates import Coordinates, Factor, by_cholesky
from .moments import Moments, moments_of
from .problem import Penalty, Problem, in_standard_units

STRIDES = (5, 11, 13, 17, 23, 37, 59, 101, 211, 503, 1009)  # primes, so that few cycles are in step
MIN_ROWS_PER_COLUMN = 8
SHORTFALL = 1e-3  # the step on the sample leaves this share of the way to its minimum
TRUSTED = 1e-7  # of a target's spread: a whitened gradient this small proves the factor


class Sample(NamedTuple):
    problem: Problem  # on the sampled rows
    coordinates: Coordinates
    momentum: float  # p/s for p columns and s rows; each step multiplies the error by its root
    start: Tensor  # (k, p), a random θ
    trusted_below: Floats  # (k,), the whitened gradient under which the factor has proved itself

    def error_left(self, gradient: Floats, previous: Floats) -> Floats:
        """The whitened error that a step may leave in any one coefficient, from gradients' lengths.

        An inexact step stirs the error among the coefficients, so none can count on its own share.
        """
        length = gradient + self.momentum * np.where(previous < math.inf, previous, 0)
        share = min(1.0, 4 / len(self.coordinates.P) ** 0.5)  # four standard deviations
        return np.where(gradient <= self.trusted_below, share * length, math.inf)


def draw_sample(rows: Rows, intercept: bool, penalty: Penalty) -> Sample | None:
    """None if a sample would not pay, or will not do."""
    p = rows.schema.columns + intercept
    strides = [stride for stride in STRIDES if rows.count // stride >= MIN_ROWS_PER_COLUMN * p]
    if not strides or not isinstance(rows, Arrays) or rows.device.type != "cpu":
        return None
    stride = min(strides, key=lambda stride: _passes(rows, stride))
    if rows.folds is not None or _passes(rows, stride) > _passes_to_condense(rows):
        return None
    sample = rows.every(stride)
    if sample.count < MIN_ROWS_PER_COLUMN * p:
        return None
    if (found := factor_of_sample(sample, intercept, penalty)) is None:
        return None
    problem, coordinates, _, moments = found
    spread = torch.from_numpy(np.sqrt(cast(Moments, moments).squares))
    start = _random_start(coordinates, TRUSTED * spread, rows.total_weight / sample.total_weight)
    return Sample(problem, coordinates, p / sample.count, start, to_numpy(TRUSTED * spread))


def factor_of_sample(sample: Arrays, intercept: bool, penalty: Penalty) -> Factor | None:
    """None if it leaves any doubt about the rank: all rows settle that."""
    try:
        problem = in_standard_units(sample, sample.sums().extent, intercept, penalty)
    except InputError:  # all rows will raise it, with the right row number
        return None
    units = replace(problem.units, precision=sample.schema.precision)
    found = by_cholesky(problem._replace(units=units), moments_of(sample.sums(), units))
    if found is None or found.coordinates.dependent.any():
        return None
    coordinates = replace(found.coordinates, method="sample", roundoff=math.inf)
    return found._replace(coordinates=coordinates)


def _random_start(coordinates: Coordinates, trusted: Tensor, most_overweight: float) -> Tensor:
    """A θ that plants an error in every direction, so that a poor factor cannot go unnoticed.

    A sample can give one direction far too much weight, as when it holds an outlier. Steps there
    are then too short, and an error looks that much smaller than it is. The planted error would
    stay, and even so understated would keep the gradient at about ten times `trusted`.
    """
    generator = torch.Generator().manual_seed(0)
    size = (len(trusted), len(coordinates.P))
    signs = torch.randint(2, size, generator=generator, device="cpu") * 2 - 1
    lengths = 0.5 + torch.rand(size, generator=generator, dtype=trusted.dtype, device="cpu")
    distance = 10 * trusted[:, None] * most_overweight / SHORTFALL
    return ((signs * lengths).to(trusted) * distance) @ coordinates.P.T


def _passes(rows: Rows, stride: int) -> float:
    """The whole fit's time, in passes for one target: the sample's factor, and then the steps."""
    gain = 1e8 if rows.schema.dtype.itemsize < 8 else 1e11
    steps = 2 * math.log(gain) / math.log(rows.count // stride / (rows.schema.columns + 1))
    return _passes_to_condense(rows) / stride + steps * rows.schema.outputs


def _passes_to_condense(rows: Rows) -> float:
    """Measured on the CPU. A pass over narrower numbers is quicker, but condensing is not."""
    return (5 + rows.schema.columns / 5) / max(rows.schema.dtype.itemsize, 4)
