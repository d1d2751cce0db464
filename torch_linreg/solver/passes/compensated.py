"""The passes for the last digits of least squares: by formula, in double-double arithmetic.

At the minimum the gradient's terms cancel, and what float64 leaves of them is multiplied by the
square of the condition number. Here the sum is rounded once, after the cancellation.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...rows.source import sliced_batch_size
from ...support.double_double import EPSILON, Wide, column_dots, cut, product
from ...support.tensors import Batch, in_torch, native
from ..moments import ExactSums
from ..problem import Problem
from .one_pass import Costs, Pass, Share, add_shares, one_pass


def compensated_pass(low: Tensor) -> Pass:
    """From the unrounded rows."""
    return Pass(_at_wide(low, _read_rows), EPSILON**2)


def compensated_sums(low: Tensor, sums: ExactSums, roundoff: float) -> Pass:
    """From exact sums: Σ v r z is Gθ − c, and Σ v r² is Σ v t² + θ·(Gθ − 2c)."""
    gram = cut(sums.gram, -1)

    def read(_: Problem, theta: Wide) -> Share:
        slices = cut(theta.T, 0)
        gradient = product(gram, slices).plus(-sums.cross)
        squares = column_dots(slices, cut(gradient.plus(-sums.cross), 0)).plus(sums.squares).high
        rounding = roundoff * (sums.squares.high + theta.high**2 @ sums.gram.high.diagonal())
        return squares / 2 * (squares > rounding), gradient.T

    return Pass(_at_wide(low, read), roundoff, condensed=True)


def _at_wide(low: Tensor, total: Callable[[Problem, Wide], Share]) -> Costs:
    """At θ + low. The penalty's gradient takes part in the cancellation."""

    def read(problem: Problem, high: Tensor) -> tuple[Tensor, Tensor]:
        theta = Wide(native(high), native(low))
        weight = problem.rows.total_weight
        costs, gradient = total(problem, theta)
        if penalty := problem.penalty:
            gradient = gradient.plus(penalty.wide_gradient(theta).times(weight))
            costs = costs + penalty(theta.high) * weight
        return in_torch(costs / weight), in_torch(gradient.high / weight)

    return lambda model, problem: one_pass(model.weight, partial(read, problem))


def _read_rows(problem: Problem, theta: Wide) -> Share:
    rows = problem.rows
    units = problem.units
    theta_slices = cut(theta.T, 0)

    def share(batch: Batch) -> Share:
        Z, target = units.unrounded_apart(batch)
        slices = cut(Z, (0, 1))  # one grid serves both Z and its transpose
        residual = product(slices, theta_slices).plus(-target)
        weighted = residual if batch.weights is None else residual.times(native(batch.weights))
        gradient = product([part.T for part in slices], cut(weighted, 0)).T
        return (weighted.high * residual.high).sum(0) / 2, gradient

    return rows.total(share, add_shares, size=sliced_batch_size(rows, 256), threaded=True)
