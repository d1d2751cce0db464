"""A problem in standard units, with its preconditioner, and its solution in the user's units."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..history import History
from ..rows.arrays import Arrays
from ..rows.operator import Block, Operator
from ..rows.source import Rows
from ..rows.sums import ExactSums, Moments
from ..rows.units import Extent, Scaling, Units, standard_units
from ..support.devices import CPU
from ..support.double_double import Wide
from ..support.limits import LIMITS
from ..support.tensors import Floats, in_torch, native, quietly, to_device, to_numpy
from .preconditioners import Diagonal, Factor, Preconditioner, Rank, Triangle, by_cholesky
from .rank import by_qr, triangle_of_rows, triangle_of_sums

STRIDES = (5, 11, 13, 17, 23, 37, 59, 101, 211, 503, 1009)  # of samples: primes, to miss cycles


@dataclass(frozen=True)
class Penalty:
    """The penalty on a row of θ is Σ l1ⱼ |θⱼ| + l2ⱼ θⱼ² / 2. Each strength is (p,) or (k, p)."""

    l1: Floats
    l2: Floats
    device: torch.device = CPU  # of θ

    def __call__(self, theta: Tensor) -> Tensor:
        """Autograd sees only the smooth part. The kink is for the step to deal with."""
        l1, l2 = self.tensors
        return (l1 * theta.detach().abs() + l2 * theta.square() / 2).sum(dim=1)

    def __bool__(self) -> bool:
        return self.has_l1 or self.has_l2

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return to_device(self.l1, self.device), to_device(self.l2, self.device)

    @cached_property
    def has_l1(self) -> bool:
        return bool(np.count_nonzero(self.l1))

    @cached_property
    def has_l2(self) -> bool:
        return bool(np.count_nonzero(self.l2))

    @property
    def is_one_ridge(self) -> bool:
        """Tell whether one factor of the Hessian can hold it, for all the targets."""
        return self.l2.ndim == 1 and not self.has_l1

    @property
    def holds_every_column(self) -> bool:
        """Tell, in the user's units, whether dependent columns need no rank to be decided."""
        return self.has_l1 or bool(self.l2.all())

    @cached_property
    def ridge_shape(self) -> Floats | None:
        """Return the first target's l2, if there is no l1 and the others' are multiples of it."""
        each = np.atleast_2d(self.l2)
        first = each[0]
        if self.has_l1:
            return None
        if len(each) > 1:
            shares = each / each.max(axis=1, keepdims=True, initial=0.0)
            if not np.allclose(shares, shares[0], rtol=1e-14, atol=0):
                return None
        return cast(Floats, first)

    def violation(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return what is left of the gradient once l1 has done all it can: 0 at the minimum."""
        if not self.has_l1:
            return gradient
        l1, _ = self.tensors
        return gradient + torch.where(theta == 0, -gradient.clamp(-l1, l1), l1 * theta.sign())

    def in_units(self, operator: Operator) -> "Penalty":
        """Move it from the user's coefficients to θ. The intercept is never penalised."""
        rows, units = operator
        l1 = units.lead(self.l1 / units.scale, 0.0)
        l2 = units.lead(self.l2 / units.scale / units.scale, 0.0)
        return Penalty(l1, l2, rows.device)

    def of_target(self, at: int) -> "Penalty":
        if self.l1.ndim == self.l2.ndim == 1:
            return self
        l1, l2 = (each[at] if each.ndim > 1 else each for each in (self.l1, self.l2))
        return Penalty(l1, l2, self.device)


@dataclass(frozen=True)
class Problem:
    """A problem holds what every target of a fit shares."""

    operator: Operator
    y: Scaling  # the standard units of y
    penalty: Penalty  # on θ
    moments: Moments | None  # of all the rows, if they have been condensed
    preconditioner: Preconditioner
    rank: Rank
    triangle: Triangle | None = None  # if the rows have been factorised

    def on(self, rows: Rows) -> "Problem":
        """Carry a sample's units and preconditioner over to all the rows."""
        return replace(self, operator=self.operator._replace(rows=rows), moments=None)


def has_a_gram(rows: Rows) -> bool:
    """Tell whether the columns are few enough for a matrix of their products."""
    return rows.schema.columns < LIMITS.hessian_size


def is_wide(rows: Rows) -> bool:
    """Tell whether the rows are at hand, and smaller than a large matrix of their columns."""
    least = max(rows.count, LIMITS.few_coefficients)
    return isinstance(rows, Arrays) and rows.schema.columns > least


def has_a_span(rows: Rows, penalty: Penalty) -> bool:
    """Tell whether every target's answer lies in one span of few rows."""
    shape = penalty.ridge_shape
    is_uniform = shape is not None and (shape.all() or not shape.any())
    return is_uniform and is_wide(rows) and rows.count <= LIMITS.principal_axes


def factorised(rows: Rows, intercept: bool, penalty: Penalty) -> Problem:
    """Factorise sums in float64 where that is safe, and else exact ones, which show the rank."""
    has_few_rows = rows.at_hand and rows.count < intercept + np.count_nonzero(penalty.l2 == 0)
    extent = rows.extent() if has_few_rows else rows.sums().extent
    operator, y, penalty = in_standard_units(rows, extent, intercept, penalty)
    units = operator.units
    if has_few_rows:
        moments = rows.sums().moments(units, y) if rows.streamed else None
        found = by_qr(triangle_of_rows(operator, y, penalty.l2), operator, penalty.l2)
        return Problem(operator, y, penalty, moments, *found)

    moments = rows.sums().moments(units, y)
    if quick := by_cholesky(moments, units, penalty.l2):
        return Problem(operator, y, penalty, moments, *quick)
    moments = rows.sums(exact=True).moments(units, y)
    triangle = triangle_of_sums(cast(ExactSums, moments.exact), penalty.l2)
    return Problem(operator, y, penalty, moments, *by_qr(triangle, operator, penalty.l2))


def factorised_sample(sample: Rows, intercept: bool, penalty: Penalty) -> Problem | None:
    """Return None if the sample leaves any doubt about the rank, which all the rows must settle."""
    try:
        operator, y, penalty = in_standard_units(sample, sample.sums().extent, intercept, penalty)
    except InputError:  # all the rows will raise it, with the right row number
        return None
    moments = sample.sums().moments(operator.units, y)
    # Whole numbers in the sample do not show that the other rows are not rounded.
    rounded = replace(operator.units, precision=sample.schema.precision)
    found = by_cholesky(moments, rounded, penalty.l2)
    if found is None or found[1].dependent.any():
        return None
    factor = Factor("sample", found[0].spread, found[0].P)
    return Problem(Operator(sample, rounded), y, penalty, moments, factor, found[1])


def unrotated(rows: Rows, intercept: bool, penalty: Penalty) -> Problem:
    """Only scale the columns, for l1 or for penalties that will differ from run to run."""
    operator, y, penalty = in_standard_units(rows, rows.sums().extent, intercept, penalty)
    moments = rows.sums().moments(operator.units, y)
    diagonal = Diagonal.of(np.sqrt(to_numpy(moments.gram.diagonal())), rows.device)
    rank = Rank.without(np.zeros(operator.units.size, bool))
    return Problem(operator, y, penalty, moments, diagonal, rank)


def scaled(rows: Rows, intercept: bool, penalty: Penalty) -> Problem:
    """Do the same with no matrix of the columns' products."""

    def squares(block: Block) -> Tensor:
        Z = native(block.Z)
        Z *= Z
        return in_torch(native(block.batch.weights_or_ones)[:, 0] @ Z)

    operator, y, penalty = in_standard_units(rows, rows.extent(), intercept, penalty)
    spread = np.sqrt(to_numpy(operator.total(squares)) / rows.total_weight)
    rank = Rank.without(np.zeros(operator.units.size, bool))
    return Problem(operator, y, penalty, None, Diagonal.of(spread, rows.device), rank)


def in_standard_units(
    rows: Rows, extent: Extent, intercept: bool, penalty: Penalty
) -> tuple[Operator, Scaling, Penalty]:
    least_scale = np.sqrt(penalty.l2 if penalty.l2.ndim == 1 else penalty.l2.min(axis=0))
    units, y = standard_units(extent, rows.schema, intercept, least_scale)
    operator = Operator(rows, units)
    return operator, y, penalty.in_units(operator)


@dataclass(frozen=True)
class Evidence:
    """This says why the fit stopped. It has converged if `error` is within `tolerance`."""

    status: str  # "converged", "stalled" or "out of steps"
    error: float  # estimated and relative: that of the worst coefficient, or else of the cost
    tolerance: float
    gradient: float  # the length of the whitened gradient in standard units: 0 at the minimum
    factor: str  # "sample", "cholesky", "qr" where the rank was in doubt, "span" or "diagonal"
    compensated: bool  # whether the last steps used double-double arithmetic
    of_cost: bool = False  # whether the error is how far the cost may be above its minimum


@dataclass(frozen=True)
class Solution:
    """A solution says where the runs ended. It holds no rows."""

    units: Units
    y: Scaling  # the units of h
    penalty: Penalty
    moments: Moments | None
    preconditioner: Preconditioner
    rank: Rank
    theta: Wide  # (k, p), in standard units, on the host
    cost: Floats  # of each target, in standard units and without the penalty
    weight: Floats  # (k, d), in the user's units
    bias: Floats  # (k,)
    path: Floats  # (steps + 1, k, p), of θ; or its end alone
    costs: Floats  # (steps + 1, targets), along it, with the penalty
    evidence: Evidence
    typical: Preconditioner | None = None  # which the steps took instead, to set wild rows apart

    @cached_property
    @quietly
    def history(self) -> History:
        """Return the run in the user's units."""
        units = self.units
        y = self.y
        mean_costs = (self.costs * y.scale * y.scale).mean(axis=1)
        history = History({})
        history.cost = mean_costs[:-1]
        history.final_cost = float(mean_costs[-1])
        history.parameters = {}
        if len(self.path) == len(self.costs):
            weights = self.path[..., units.columns] * (y.scale[:, None] / units.scale)
            history.parameters["weight"] = weights
            if units.intercept:
                earlier = (self.path[:-1] * units.origin).sum(axis=-1) * y.scale + y.shift
                history.parameters["bias"] = np.vstack([earlier, self.bias])
        return history


def solution_of(
    problem: Problem, path: Floats, costs: Floats, low: Floats, evidence: Evidence
) -> Solution:
    """Take the end of θ's path to the user's units. `low` is what float64 could not add to it."""
    units = problem.operator.units
    y = problem.y
    penalty = problem.penalty
    theta = Wide(path[-1], low)
    weight = theta.high[:, units.columns] * (y.scale[:, None] / units.scale)

    bias = np.zeros(len(low))
    if units.intercept:
        # Finding it can cancel many digits, so its terms are added exactly.
        terms = np.concatenate([*theta.times(units.origin), (y.shift / y.scale)[:, None]], axis=1)
        bias = y.scale * list(map(math.fsum, terms.tolist()))

    cost = costs[-1]
    if penalty:
        of_rows = to_numpy(penalty(to_device(theta.high, penalty.device)))
        cost = cost - of_rows.reshape(len(cost), -1).sum(axis=1)
    shared = units, y, penalty, problem.moments, problem.preconditioner, problem.rank
    return Solution(*shared, theta, cost, weight, bias, path, costs, evidence)
