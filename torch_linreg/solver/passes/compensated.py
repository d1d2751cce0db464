"""The pass for the last digits of least squares: by formula, in double-double arithmetic.

At the minimum the gradient's terms cancel, and what float64 leaves of them is multiplied by the
square of the condition number. Here the sum is rounded once, after the cancellation.
"""

from functools import partial

from torch import Tensor

from ...rows.source import batch_size
from ...support.double_double import EPSILON, MAX_TERMS, Wide, cut, product
from ...support.tensors import Batch
from ..problem import Problem
from .one_pass import Pass, Share, add_shares, one_pass


def compensated_pass(low: Tensor) -> Pass:
    """At θ + low, from the unrounded rows."""
    return Pass(lambda theta, problem: one_pass(theta, partial(_read, problem, low)), EPSILON**2)


def _read(problem: Problem, low: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    (rows, units, _, penalty), wide = problem, Wide(theta, low)
    theta_slices = cut(wide.T, 0)

    def share(batch: Batch) -> Share:
        Z, target = units.unrounded(batch)
        slices = cut(Z, (0, 1))  # one grid serves both Z and its transpose
        residual = product(slices, theta_slices).plus(-target)
        weighted = residual if batch.weights is None else residual.times(batch.weights)
        gradient = product([part.T for part in slices], cut(weighted, 0)).T
        return (weighted.high * residual.high).sum(dim=0) / 2, gradient

    costs, gradient = rows.total(share, add_shares, size=min(batch_size(rows), MAX_TERMS))
    if penalty:  # it takes part in the cancellation
        weight = low.new_tensor(rows.total_weight)
        gradient = gradient.plus(penalty.wide_gradient(wide).times(weight))
    return costs / rows.total_weight + penalty(theta), gradient.high / rows.total_weight
