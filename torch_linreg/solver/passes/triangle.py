"""The rows reduced to a triangle by Householder's QR, a batch at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...rows.source import Rows
from ...rows.units import Units
from ...support.tensors import Batch
from ..problem import Problem

QR_ROWS = 2**12  # a sum of n equal terms can be off by n roundings, so sums are kept short
NO_CONVERGENCE = torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Triangle(NamedTuple):
    """Z = QR, in root mean squares. The targets come along only to help decide the rank."""

    R: Tensor  # (at most p, p)
    targets: Tensor  # (len(R), k), Qᵀt
    rest: Tensor  # (k,), the mean square of t outside Q

    def below(self, intercept: bool) -> "Triangle":
        """Without the intercept's row, it is the triangle of the exactly centred columns."""
        return Triangle(self.R[intercept:], self.targets[intercept:], self.rest)


def triangle_of(problem: Problem, gram: Tensor | None) -> Triangle:
    """Of the rows and their penalty, with an error that does not grow with the rows.

    Where rows repeat, their roundings add up, and can pass for a direction that the data lacks.
    But each column's error is relative to its own size. So the columns are first turned to their
    principal axes, where a dependency is a column of its own, and nearly zero.
    """
    rows, units, _, penalty = problem
    if gram is None:  # with few rows, a first triangle is the smaller way to the axes
        rough = _of_rows(rows, units, lambda Z: Z).R
        spread = rough.norm(dim=0)
        axes = svd(rough * _reciprocal(spread))[2].T
    else:
        spread = gram.diagonal().sqrt()
        axes = torch.linalg.eigh(gram * _reciprocal(spread) * _reciprocal(spread)[:, None])[1]
    turn = _reciprocal(spread)[:, None] * axes
    found = _of_rows(rows, units, lambda Z: Z @ turn)
    found = _reduced(found._replace(R=found.R @ axes.T * spread))
    if penalty:
        zeros = found.targets.new_zeros(len(spread), len(found.rest))
        found = _stacked(found, Triangle(torch.diag(penalty.curvature.sqrt()), zeros, zeros[0]))
    return found


def _reciprocal(spread: Tensor) -> Tensor:
    return torch.where(spread > 0, 1 / spread, 0.0)


def _of_rows(rows: Rows, units: Units, transform: Callable[[Tensor], Tensor]) -> Triangle:
    p, k, zeros = units.size, len(units.y_shift), units.shift.new_zeros

    def tall(batch: Batch) -> Triangle:
        Z, t = transform(units.features(batch.X)), units.targets(batch.y)
        return Triangle(batch.weigh(Z, 0.5), batch.weigh(t, 0.5), zeros(k))

    empty = Triangle(transform(zeros(0, p)), zeros(0, k), zeros(k))
    R, targets, rest = rows.total(tall, _stacked, empty, size=max(QR_ROWS, 2 * p))
    root = rows.total_weight**0.5
    return Triangle(R / root, targets / root, rest / rows.total_weight)


def _stacked(a: Triangle, b: Triangle) -> Triangle:
    R, targets = torch.cat([a.R, b.R]), torch.cat([a.targets, b.targets])
    return _reduced(Triangle(R, targets, a.rest + b.rest))


def _reduced(tall: Triangle) -> Triangle:
    reflectors, factors = torch.geqrf(tall.R)
    size = len(factors)
    turned = torch.ormqr(reflectors[:, :size], factors, tall.targets, transpose=True)
    rest = tall.rest + turned[size:].square().sum(dim=0)
    return Triangle(reflectors[:size].triu(), turned[:size], rest)


def svd(matrix: Tensor, full: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """LAPACK's quick driver now and then gives up on a cluster of zeros. Its slow one does not."""
    driver = "gesvd" if matrix.is_cuda else None  # CUDA's default is loose with small values
    with suppress(NO_CONVERGENCE):
        U, sizes, directions = torch.linalg.svd(matrix, full, driver=driver)
        return U, sizes, directions
    with suppress(NO_CONVERGENCE):
        V, sizes, Ut = torch.linalg.svd(matrix.T, full, driver=driver)
        return Ut.T, sizes, V.T
    from scipy import linalg

    slow = linalg.svd(matrix.cpu().numpy(), full, lapack_driver="gesvd")
    U, sizes, directions = (torch.from_numpy(part).to(matrix) for part in slow)
    return U, sizes, directions
