"""Coordinates in which the cost is a round bowl, found by factorising the features."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from .passes.choice import gram_of
from .passes.triangle import svd, triangle_of
from .problem import Problem
from .rank import find_rank, input_noise

CHOLESKY_LIMIT = 1e5  # a condition number that rounding in a Gram matrix cannot fake


@dataclass(frozen=True)
class Coordinates:
    method: str
    P: Tensor  # (p, rank), with Pᵀ H P = I for the Hessian H; a Newton step is P Pᵀ gradient
    spread: Tensor  # (p,), the root of H's diagonal
    dependent: Tensor  # (p,), true for the columns whose coefficients the data does not determine
    gram: Tensor | None  # H without the penalty, if all rows went into it
    ties: tuple[Tensor, Tensor]  # (p, n) and (n, p): to the dependent columns' row space, and back

    @cached_property
    def reach(self) -> Tensor:
        """How far each coefficient moves per unit of whitened gradient, (p,)."""
        return self.P.square().sum(dim=1).sqrt()

    @property
    def condition(self) -> float:
        """‖P‖ in standardised units: the condition number, to within a factor of √p."""
        return float((self.spread * self.reach).norm())


def factorise(problem: Problem) -> Coordinates:
    """Cholesky where that is safe; QR, three times dearer, where columns are nearly dependent."""
    if problem.rows.count < int((problem.penalty.curvature == 0).sum()):
        return by_qr(problem, None)
    gram = gram_of(problem.rows, problem.units)
    return by_cholesky(problem, gram) or by_qr(problem, gram)


def by_cholesky(problem: Problem, gram: Tensor) -> Coordinates | None:
    """None unless the columns are far from dependent. Columns of zeros are set aside."""
    penalty = problem.penalty.curvature
    spread = (gram.diagonal() + penalty).sqrt()
    zero = spread == 0
    R, failed = torch.linalg.cholesky_ex(gram + torch.diag(penalty + zero), upper=True)
    if failed:
        return None
    P = inverse(R)
    P = P[:, ~zero] if zero.any() else P
    found = Coordinates("cholesky", P, spread, zero, gram, (P[:, :0], P[:, :0].T))
    above_noise = (input_noise(spread, problem) * found.reach).norm() < 1
    return found if above_noise and found.condition < CHOLESKY_LIMIT else None


def by_qr(problem: Problem, gram: Tensor | None) -> Coordinates:
    """Steps are confined to what the data determines, so from zero they reach the minimum norm."""
    units, triangle = problem.units, triangle_of(problem, gram)
    R, centred = triangle.R, triangle.below(units.intercept).R
    spread, deviation = R.norm(dim=0), centred.norm(dim=0)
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
        metric = _metric(deviation[tied], problem.penalty.curvature[tied].sqrt())
        row_space = (block / metric).T @ U[:, : block.shape[1] - nullity]
        Q = torch.linalg.qr(row_space).Q
        basis[tied, len(free) :], back[:, tied] = Q / metric[:, None], Q.T * metric
    P = basis @ inverse(torch.linalg.qr(R @ basis, mode="r").R)
    return Coordinates("qr", P, spread, dependent, gram, (basis[:, len(free) :], back))


def _metric(deviation: Tensor, penalty: Tensor) -> Tensor:
    """The norm to keep least. A penalty too faint for the factor to show still decides that."""
    if not penalty.any():
        return deviation
    faintest = (penalty / deviation)[penalty > 0].min()
    return torch.where(penalty > 0, penalty, 1e-5 * faintest * deviation)


def inverse(R: Tensor) -> Tensor:
    """The inverse of an upper triangular matrix."""
    identity = torch.eye(len(R), dtype=R.dtype, device=R.device)
    return cast(Tensor, torch.linalg.solve_triangular(R, identity, upper=True))
