"""Coordinates in which the cost is a round bowl, found by factorising the features alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .gram import gram_of
from .rows import Rows
from .units import Units

QR_ROWS = 2**12  # a sum of n equal terms can be off by n roundings, so sums are kept short
CHOLESKY_LIMIT = 1e5  # a condition number that rounding in a Gram matrix cannot fake
ARITHMETIC_NOISE = 1e-13  # of a column's spread: what QR of 10,000 rows cannot tell from zero
MAX_NOISE = 1 / 32  # of a column's spread: a coarse column that clearly varies still has its say


@dataclass(frozen=True)
class Coordinates:
    method: str
    P: Tensor  # (p, rank), with Pᵀ H P = I for the Hessian H; a Newton step is P Pᵀ gradient
    spread: Tensor  # (p,), the root of H's diagonal
    dependent: Tensor  # (p,), true for the columns whose coefficients the data does not determine
    gram: Tensor | None = None  # H without the penalty, if all rows went into it

    @cached_property
    def reach(self) -> Tensor:
        """How far each coefficient moves per unit of whitened gradient, (p,)."""
        return self.P.square().sum(dim=1).sqrt()

    @property
    def condition(self) -> float:
        """‖P‖ in standardised units: the condition number, to within a factor of √p."""
        return float((self.spread * self.reach).norm())


def factorise(rows: Rows, units: Units) -> Coordinates:
    """Cholesky where that is safe; QR, three times dearer, where columns are nearly dependent."""
    if rows.count < int((units.penalty == 0).sum()):
        return by_qr(rows, units)
    gram = gram_of(rows, units)
    return by_cholesky(gram, units) or replace(by_qr(rows, units), gram=gram)


def by_cholesky(gram: Tensor, units: Units) -> Coordinates | None:
    """None unless the columns are far from dependent. Columns of zeros are set aside."""
    spread = (gram.diagonal() + units.penalty).sqrt()
    zero = spread == 0
    R, failed = torch.linalg.cholesky_ex(gram + torch.diag(units.penalty + zero), upper=True)
    if failed:
        return None
    P = inverse(R)
    found = Coordinates("cholesky", P[:, ~zero] if zero.any() else P, spread, zero, gram)
    above_noise = (_input_noise(spread, units) * found.reach).norm() < 1
    return found if above_noise and found.condition < CHOLESKY_LIMIT else None


def by_qr(rows: Rows, units: Units) -> Coordinates:
    """Steps are confined to what the data determines, so from zero they reach the minimum norm."""
    p = len(units.penalty)
    R = units.penalty.new_zeros(0, p)
    for chunk in rows.chunks(max(QR_ROWS, 2 * p)):
        R = _triangle(torch.cat([R, chunk.weigh(units.features(chunk.X), power=0.5)]))
    R = _triangle(torch.cat(rows.ranks.each(R))) / rows.total_weight**0.5
    if units.penalty.any():
        R = _triangle(torch.cat([R, torch.diag(units.penalty.sqrt())]))

    # Below the intercept's row, R is the factor of the exactly centred columns.
    spread, centred = R.norm(dim=0), R[units.intercept :]
    arithmetic_noise = ARITHMETIC_NOISE * max(1.0, rows.count / 1e4) ** 0.5 * spread
    noise, deviation = _input_noise(spread, units).hypot(arithmetic_noise), centred.norm(dim=0)
    varies = deviation > noise
    tied, nullity = torch.zeros_like(varies), 0
    if varies.any():
        tied[varies], nullity = _tied_columns(centred[:, varies] / noise[varies])
    dependent = tied | ~varies
    dependent[: units.intercept] = False

    free = (~dependent).nonzero()[:, 0]
    basis = R.new_zeros(p, len(free) + int(tied.sum()) - nullity)
    basis[free, torch.arange(len(free), device=R.device)] = 1
    if nullity:
        block = centred[:, tied]
        U = torch.linalg.svd(block / noise[tied], full_matrices=False, driver=_driver(R)).U
        metric = _metric(deviation[tied], units.penalty[tied].sqrt())
        row_space = (block / metric).T @ U[:, : block.shape[1] - nullity]
        basis[tied, len(free) :] = torch.linalg.qr(row_space).Q / metric[:, None]
    return Coordinates("qr", basis @ inverse(_triangle(R @ basis)), spread, dependent)


def _metric(deviation: Tensor, penalty: Tensor) -> Tensor:
    """The norm to keep least. A penalty too faint for the factor to show still decides that."""
    if not penalty.any():
        return deviation
    faintest = (penalty / deviation)[penalty > 0].min()
    return torch.where(penalty > 0, penalty, 1e-5 * faintest * deviation)


def _driver(matrix: Tensor) -> str | None:
    return "gesvd" if matrix.is_cuda else None  # CUDA's default is loose with small singular values


def _tied_columns(columns: Tensor) -> tuple[Tensor, int]:
    """Which columns, given in units of their noise, take part in a dependency; and how many exist.

    A combination smaller than 1 is a dependency. A column takes part if its share in one is more
    than noise could have put there.
    """
    _, sizes, directions = torch.linalg.svd(columns, driver=_driver(columns))
    rank = int((sizes > 1).sum())
    share = directions[rank:].norm(dim=0)
    from_noise = (directions[:rank] / sizes[:rank, None]).norm(dim=0)
    return share > from_noise.clamp(max=0.1 / len(share) ** 0.5), len(share) - rank


def _input_noise(spread: Tensor, units: Units) -> Tensor:
    """How much of each column may be rounding. A penalised column has one answer regardless."""
    size_as_given = torch.hypot(spread, units.origin[0])
    noise = units.lead(units.precision, 0.0) * size_as_given  # about five times one rounding's
    steady = units.lead(units.steady, False)
    return torch.where(steady, 4 * noise, noise.minimum(MAX_NOISE * spread)) * (units.penalty == 0)


def _triangle(matrix: Tensor) -> Tensor:
    R: Tensor = torch.linalg.qr(matrix, mode="r").R
    return R


def inverse(R: Tensor) -> Tensor:
    """The inverse of an upper triangular matrix."""
    identity = torch.eye(len(R), dtype=R.dtype, device=R.device)
    result: Tensor = torch.linalg.solve_triangular(R, identity, upper=True)
    return result
