"""Coordinates from a sample of the rows. A pass costs only m·d, where a factor costs m·d²."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..errors import InputError
from .coordinates import Coordinates, by_cholesky
from .gram import gram_of
from .rows import Rows
from .units import Units, survey

STRIDES = (5, 11, 13, 17, 23, 37, 59, 101, 211, 503, 1009)  # primes, so that few cycles are in step
MIN_ROWS_PER_COLUMN = 8
SURVEY_ROWS = 512  # enough to choose units


@dataclass(frozen=True)
class Sample:
    rows: Rows
    units: Units
    coordinates: Coordinates
    momentum: float  # p/s for p columns and s rows; each step multiplies the error by its root


def draw_sample(rows: Rows, intercept: bool, l2: Tensor) -> Sample | None:
    """None if a sample would not pay, or leaves any doubt about the rank: all rows settle that."""
    p = rows.X.shape[1] + intercept
    strides = [stride for stride in STRIDES if rows.count // stride >= MIN_ROWS_PER_COLUMN * p]
    if not strides or not rows.in_memory:
        return None
    stride = min(strides, key=lambda stride: _passes(rows.count // stride, p, stride))
    sample = rows.every(stride)
    few = sample.every(max(sample.count // SURVEY_ROWS, 1) | 1)  # odd, to see alternating flags
    if sample.count < MIN_ROWS_PER_COLUMN * p or not few.count:
        return None
    try:
        units = replace(survey(few, intercept, l2), precision=rows.precision.to(rows.device))
    except InputError:  # the survey of all rows will raise it, with the right row number
        return None
    found = by_cholesky(gram_of(sample, units), units)
    if found is None or found.dependent.any():
        return None
    coordinates = replace(found, method="sample", gram=None)
    return Sample(sample, units, coordinates, p / sample.count)


def _passes(sampled: int, p: int, stride: int) -> float:
    """The whole fit's time, in passes: the sample's factor, then steps to gain about 8 digits."""
    factor_of_all_rows = 6 + p / 20  # measured: standardising, then the Gram matrix
    return factor_of_all_rows / stride + 2 * math.log(1e8) / math.log(sampled / p)
