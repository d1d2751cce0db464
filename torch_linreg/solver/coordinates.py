"""Coordinates in which the cost is a round bowl, found by factorising the features."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..rows.source import Rows, at_hand
from ..rows.sums import ROUGH
from ..support.tensors import Floats, beside, native, on_host, to_numpy
from .linalg import cholesky, inverse, svd
from .moments import ExactSums, Moments, moments_of
from .problem import Penalty, Problem, in_standard_units
from .rank import find_rank, input_noise
from .triangle import Triangle, triangle_beside, triangle_of_rows, triangle_of_sums

MAX_CONTRACTION = 1e-4  # a condition number of about 1e5, which rounding in the sums cannot fake


@dataclass(frozen=True)
class Coordinates:
    method: str
    P: Tensor  # (p, rank), with Pᵀ H P = I for the Hessian H; a Newton step is P Pᵀ gradient
    spread: Floats  # (p,), the root of H's diagonal
    dependent: NDArray[np.bool_]  # (p,), true where the data does not determine the coefficient
    ties: tuple[Floats, Floats]  # (p, n) and (n, p): to the dependent columns' row space, and back
    roundoff: float = math.inf  # in H, where that is all that keeps a step from being Newton's
    wild: bool = False  # whether P suits only the typical rows, and leaves some others huge

    @cached_property
    def reach(self) -> Floats:
        """How far each coefficient moves per unit of whitened gradient, (p,)."""
        return np.sqrt(on_host((native(self.P) ** 2).sum(1)))

    @cached_property
    def condition(self) -> float:
        """‖P‖ in standardised units: the condition number, to within a factor of √p."""
        return math.hypot(*(self.spread * self.reach).tolist())

    @property
    def contraction(self) -> float:
        """The most of its error that a step on squares can leave."""
        return min(1.0, self.roundoff * max(self.condition, 1.0) ** 2)


class Factor(NamedTuple):
    problem: Problem
    coordinates: Coordinates
    triangle: Triangle
    moments: Moments | None  # unless they are arrays with fewer rows than columns


def factorise(rows: Rows, intercept: bool, penalty: Penalty) -> Factor:
    """From sums in float64 where that is safe, and from exact ones for nearly dependent columns."""
    unpenalised = intercept + int((penalty.l2 == 0).sum())
    if rows.count < unpenalised and at_hand(rows):
        problem = in_standard_units(rows, rows.extent(), intercept, penalty)
        triangle = triangle_of_rows(problem)
        known = moments_of(rows.sums(), problem.units) if rows.streamed else None
        return Factor(problem, by_qr(problem, triangle), triangle, known)
    problem = in_standard_units(rows, rows.sums().extent, intercept, penalty)
    if factor := by_cholesky(problem, moments_of(rows.sums(), problem.units)):
        return factor
    moments = moments_of(rows.sums(exact=True), problem.units)
    triangle = triangle_of_sums(cast(ExactSums, moments.exact), problem)
    return Factor(problem, by_qr(problem, triangle), triangle, moments)


def unrotated(spread: Floats, device: torch.device) -> Coordinates:
    """For penalised columns, which may be dependent, and whose zeros a rotation would lose."""
    P = torch.from_numpy(1 / np.where(spread > 0, spread, 1.0)).to(device).diag()
    no_ties = np.empty((len(P), 0)), np.empty((0, len(P)))
    return Coordinates("diagonal", P, spread, np.zeros(len(P), bool), no_ties)


def by_cholesky(problem: Problem, moments: Moments) -> Factor | None:
    """None unless the columns are far from dependent. Columns of zeros are set aside."""
    diagonal = on_host(native(moments.gram).diagonal()) + problem.penalty.l2
    spread = np.sqrt(diagonal)
    zero = diagonal == 0
    hessian = moments.gram
    if problem.penalty or zero.any():
        hessian = hessian.diagonal_scatter(beside(diagonal + zero, hessian))
    if (R := cholesky(hessian)) is None:
        return None
    P = inverse(R)
    if zero.any():
        R, P = R[beside(~zero, R)], P[:, beside(~zero, R)]
    roundoff = max(moments.roundoff, ROUGH)
    found = Coordinates(
        "cholesky", P, spread, zero, (np.empty((len(P), 0)), np.empty((0, len(P)))), roundoff
    )
    above_noise = np.square(input_noise(spread, problem) * found.reach).sum() < 1
    if not (above_noise and found.contraction < MAX_CONTRACTION):
        return None
    return Factor(problem, found, triangle_beside(R, P, moments), moments)


def by_qr(problem: Problem, triangle: Triangle) -> Coordinates:
    """Steps are confined to what the data determines, so from zero they reach the minimum norm."""
    units = problem.units
    R = triangle.R
    centred = triangle.below(units.intercept).R
    spread = R.norm(dim=0)
    deviation = centred.norm(dim=0)
    noise, tied, constant, nullity, *_ = find_rank(triangle, problem)
    dependent = tied | constant
    dependent[: units.intercept] = False

    free = (~dependent).nonzero()[:, 0]
    basis = R.new_zeros(units.size, len(free) + int(tied.sum()) - nullity)
    basis[free, torch.arange(len(free), device=R.device)] = 1
    back = torch.zeros_like(basis[:, len(free) :].T)
    if nullity:
        block = centred[:, tied]
        U = svd(block / noise[tied])[0]
        metric = _metric(deviation[tied], beside(problem.penalty.l2, R)[tied].sqrt())
        row_space = (block / metric).T @ U[:, : block.shape[1] - nullity]
        Q = torch.linalg.qr(row_space).Q
        basis[tied, len(free) :] = Q / metric[:, None]
        back[:, tied] = Q.T * metric
    P = basis @ inverse(torch.linalg.qr(R @ basis, mode="r").R)
    ties = to_numpy(basis[:, len(free) :].clone()), to_numpy(back)
    return Coordinates("qr", P, to_numpy(spread), dependent.cpu().numpy(), ties)


def _metric(deviation: Tensor, penalty: Tensor) -> Tensor:
    """The norm to keep least. A penalty too faint for the factor to show still decides that."""
    if not penalty.any():
        return deviation
    faintest = (penalty / deviation)[penalty > 0].min()
    return torch.where(penalty > 0, penalty, 1e-5 * faintest * deviation)
