"""Which passes to make. The plain ones serve anywhere, and the others where they win."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from ...rows.source import WORTH_COMPILING, Rows, at_hand, is_small
from ..coordinates import Factor
from ..moments import ExactSums, moments_of
from .compensated import compensated_pass, compensated_sums
from .fused import FUSED
from .one_pass import Pass
from .plain import PLAIN

MAX_TARGETS = 8  # beyond this, matrix products beat the fused pass


def quickest_pass(rows: Rows) -> Pass:
    """Of those that read the rows."""
    return FUSED if suits_kernels(rows) and rows.schema.outputs <= MAX_TARGETS else PLAIN


def suits_kernels(rows: Rows) -> bool:
    floats = rows.schema.dtype in (torch.float32, torch.float64) and rows.device.type == "cpu"
    return floats and rows.count * rows.schema.columns >= WORTH_COMPILING


def finer_passes(factor: Factor, low: Tensor) -> Iterator[Pass]:
    """After the condensed rows. Each is dearer than the last, or more careful."""
    (rows, units, _) = factor.problem
    moments = factor.moments
    small = is_small(rows)
    if moments and moments.exact and not (small and at_hand(rows)):
        yield compensated_sums(low, moments.exact, moments.roundoff)
    elif not small:
        yield quickest_pass(rows)
    if at_hand(rows):
        yield compensated_pass(low)
    if moments and not moments.exact:  # steps cannot settle on rows that differ a little each time
        moments = moments_of(rows.sums(exact=True), units)
        yield compensated_sums(low, cast(ExactSums, moments.exact), moments.roundoff)
