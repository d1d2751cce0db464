"""Fit a small, well-conditioned problem of squares, whose time is mostly the count of its calls.

The method is that of squares.py: one step on the condensed rows, and a compensated one on the rows
themselves. But the rows are one block in NumPy, and only the usual case is provided for. A fit that
is in any doubt, or would not be right to the last digit, is left to squares.py.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..history import Unrecorded
from ..loop import descend
from ..model import LinearModel
from ..rows.arrays import Arrays, is_small
from ..rows.condensing import gram_of, is_worth_compiling
from ..rows.operator import Operator
from ..rows.source import Rows
from ..rows.sums import ROUGH, Moments
from ..rows.units import LONG_INTEGERS, Scaling, Units
from ..support.compat import SUM, huber_loss
from ..support.devices import CPU
from ..support.double_double import EPSILON, Wide, sliced_product, two_sum, widen
from ..support.limits import LIMITS
from ..support.parallel import one_blas_thread
from ..support.tensors import Floats, readable
from . import preconditioners
from .preconditioners import MAX_CONTRACTION, Factor, Rank
from .problem import Evidence, Penalty, Problem, Solution, solution_of
from .stopping import AIM

MAX_OFFSET = 2.0**18  # of a column's range, for adding a number to round it to a grid
MAX_EXPONENT = 400  # of a range, so that any ratio of two is far from overflow
LONG_EXPONENT = 32  # the same for long integers, which float64 then holds exactly


def minimise_small(rows: Rows, intercept: bool, penalty: Penalty) -> Solution | None:
    """Return None unless the problem suits, and its answer is right to the last digit."""
    if not (isinstance(rows, Arrays) and rows.device == CPU and is_small(rows)):
        return None
    is_one_block = rows.width <= LIMITS.narrow_block and rows.count <= LIMITS.array_rows
    if not is_one_block or is_worth_compiling(rows):
        return None
    with one_blas_thread(rows.count * rows.width):
        block = _read(rows, intercept)
        if block is None:
            return None
        factorised = _factorised(rows, block, intercept, penalty)
        return _minimise(*factorised, block) if factorised else None


class SplitRows(NamedTuple):
    """These are the columns of Z and then t, each exactly the sum of a coarse and a fine part."""

    coarse: Floats  # (p + k, m), on a grid
    fine: Floats  # (p + k, m), within half a step of that grid
    bits: int  # of a vector, that the coarse part multiplies exactly. The grid has twice as many.
    weights: Floats | None  # (m,)
    shift: Floats  # (d + k,), the means, on the grid
    scale: Floats  # (d + k,), powers of two
    offset: float  # the length of the shifts, over their scales
    products: Floats  # the means of those of (1, z, t), even if there is no intercept


def _read(rows: Arrays, intercept: bool) -> SplitRows | None:
    """Put the rows in standard units. Return None for numbers that need more care."""
    X, y, weights = rows.whole()
    p = 1 + rows.schema.columns
    coarse, values = np.empty((2, rows.width, rows.count))
    values[0] = 1
    values[1:p] = readable(X).T
    values[p:] = readable(y).T
    v = None if weights is None else weights.numpy()[:, 0]

    least = np.minimum.reduce(values, 1)
    most = np.maximum.reduce(values, 1)
    exponents = np.frexp(most - least if intercept else np.maximum(-least, most))[1]
    exponents[0] = 0
    scale = np.ldexp(1.0, exponents)
    is_long = X.dtype in LONG_INTEGERS or y.dtype in LONG_INTEGERS
    if max(map(abs, exponents.tolist())) >= (LONG_EXPONENT if is_long else MAX_EXPONENT):
        return None
    values /= scale[:, None]

    # Three times these bits, and those that a sum over the rows or the columns adds, fit in 53.
    bits = (52 - max(values.shape).bit_length()) // 3
    carrier = 1.5 * 2.0 ** (52 - 2 * bits)  # adding it rounds to the grid
    total = np.add.reduce(values, 1) if v is None else values @ v
    shift = (total * (intercept / rows.total_weight) + carrier) - carrier
    shift[0] = 0
    offset = math.hypot(*shift.tolist())
    if not offset < MAX_OFFSET:  # nor is it if any number is not finite
        return None
    np.subtract(values, shift[:, None], out=coarse)
    if v is not None:
        coarse *= np.sqrt(v)
    products = gram_of(coarse.T) / rows.total_weight

    np.add(values, carrier, out=coarse)
    coarse -= carrier
    values -= coarse
    coarse -= shift[:, None]
    first = 0 if intercept else 1
    units = (shift * scale)[1:], scale[1:]
    return SplitRows(coarse[first:], values[first:], bits, v, *units, offset, products)


def _factorised(
    rows: Arrays, block: SplitRows, intercept: bool, penalty: Penalty
) -> tuple[Problem, Tensor] | None:
    """Return the problem and its condensed rows, or None if columns may be dependent."""
    shift = block.shift
    scale = block.scale
    d = rows.schema.columns
    precision = rows.schema.precision
    units = Units(intercept, shift[:d], scale[:d], precision, np.zeros(d, bool))
    operator = Operator(rows, units)
    p = units.size
    none = np.zeros(p)
    first = 0 if intercept else 1
    means = block.products[0, first:]
    products = block.products[first:, first:]
    hessian = gram = products[:p, :p]
    if np.count_nonzero(penalty.l2):
        penalty = penalty.in_units(operator)
        hessian = gram + np.diag(penalty.l2)
    else:
        penalty = Penalty(none, none)
    try:
        R = torch.from_numpy(np.linalg.cholesky(hessian, upper=True))
    except np.linalg.LinAlgError:
        return None
    P = preconditioners.triangular_inverse(R)
    factor = Factor("cholesky", np.sqrt(hessian.diagonal()), P, ROUGH)

    # No column's own rounding, as `input_noise` finds it, is as much as this.
    noise = max(precision.tolist(), default=0.0) * max(4, d) * (1 + block.offset)
    if not (noise * sum(factor.reach.tolist()) < 1 and factor.contraction < MAX_CONTRACTION):
        return None
    cross = torch.from_numpy(products[:p, p:])
    moments = Moments(torch.from_numpy(gram), cross, products.diagonal()[p:], means, ROUGH, None)
    y = Scaling(False, shift[d:], scale[d:])
    rank = Rank(p, np.zeros(p, bool), np.empty((p, 0)), np.empty((0, p)))
    return Problem(operator, y, penalty, moments, factor, rank), R


class _Line(LinearModel):
    """This `LinearModel` has an array's memory for its weight, and so is quicker to make."""

    def __init__(self, weight: Floats) -> None:
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.from_numpy(weight))
        self.bias = None


def _minimise(problem: Problem, R: Tensor, block: SplitRows) -> Solution | None:
    """Take one step on the condensed rows R, and one on the compensated gradient."""
    P = cast(Factor, problem.preconditioner).P.numpy()
    moments = cast(Moments, problem.moments)
    path = np.zeros((3, problem.y.size, len(P)))  # θ before each step, and after the last
    costs = np.empty((3, problem.y.size))
    weight = np.zeros(path.shape[1:])
    falls = []

    def batches() -> Iterator[tuple[Tensor | None, Floats]]:
        yield R, P.T @ moments.cross.numpy()
        path[1] = weight
        weight[:] = 0  # and so the next step is kept apart from θ, which would round it
        costs[1], gradient = _compensated(problem, block, path[1])
        yield None, -gradient

    def cost(model: LinearModel, batch: tuple[Tensor | None, Floats]) -> Tensor:
        """Return Σ (h − t)² / 2 in one operation. With no rows, its gradient at zero is −t."""
        rows, targets = batch
        h = model.weight if rows is None else model(rows)
        return huber_loss(h, torch.from_numpy(targets), SUM, math.inf)

    def step(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Take the step θ ← θ − P Pᵀ g."""
        whitened = gradients[0].numpy() @ P
        np.subtract(weight, whitened @ P.T, out=weight)
        falls.append(np.vecdot(whitened, whitened) / 2)

    descend(_Line(weight), cost, batches(), step, Unrecorded())
    path[2], low = two_sum(path[1], weight)
    costs[0] = moments.squares / 2
    costs[2] = costs[1] - falls[1]
    error = _error(problem, path[2], costs[2], falls, block.bits)
    if not error <= EPSILON / 2:
        return None
    gradient = math.sqrt(2 * max(falls[1].tolist()))
    evidence = Evidence("converged", error, AIM, gradient, "cholesky", True)
    return solution_of(problem, path, costs, low, evidence)


def _compensated(problem: Problem, block: SplitRows, theta: Floats) -> tuple[Floats, Floats]:
    """Return each target's cost, and its gradient, rounded only after its terms have cancelled."""
    coarse, fine, bits, weights, *_ = block
    k, p = theta.shape
    total = problem.operator.rows.total_weight
    mix = np.zeros((k, p + k))
    mix[:, :p] = theta
    mix.flat[p :: p + k + 1] = -1  # each residual takes away its own target
    r = two_sum(*sliced_product(Wide(mix, 0.0), coarse, fine, bits))
    weighted = r if weights is None else r.times(weights)
    costs = np.vecdot(weighted.high, r.high) / (2 * total)
    gradient = sliced_product(weighted, coarse[:p].T, fine[:p].T, bits)
    if problem.penalty:
        l2 = problem.penalty.l2
        costs += theta**2 @ l2 / 2
        gradient = gradient.plus(widen(theta).times(l2).times(total))
    return costs, (gradient.high + gradient.low) / total


def _error(problem: Problem, theta: Floats, costs: Floats, falls: list[Floats], bits: int) -> float:
    """Return the worst relative error in a coefficient or a cost. It is reckoned as in stopping.py.

    `falls` has each step's fall in each cost, which is half the square of its whitened length.
    """
    factor = cast(Factor, problem.preconditioner)
    units = problem.operator.units
    sensitivity = math.hypot(*factor.reach.tolist())
    per_whitened = factor.reach / abs(theta)
    if units.intercept:  # which the user sees at x = 0
        reach = math.hypot(*(units.origin @ factor.P.numpy()).tolist())
        per_whitened[:, 0] = reach / abs(theta @ units.origin + problem.y.shift / problem.y.scale)

    roundoff = EPSILON * 2.0 ** (-2 * bits - 1)  # of the fine parts' products
    errors = []
    by_target = (each.tolist() for each in (theta, per_whitened, costs, *falls))
    for own, per_unit, cost, first, last in zip(*by_target, strict=True):
        if not (cost > 0 and first > 0):
            return math.inf
        noise = math.sqrt(2 * cost)
        move = math.sqrt(2 * last)
        in_residuals = roundoff * math.hypot(1, *own)
        # The factor is trusted only as far as the first step has borne it out.
        left = max(factor.contraction, math.sqrt(last / first)) * move
        whitened = left + in_residuals + roundoff * sensitivity * noise
        errors += [whitened * max(per_unit), (in_residuals + whitened * move / noise) / noise]
    return max(errors)
