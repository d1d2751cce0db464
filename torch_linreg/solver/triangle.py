"""The rows and their penalty as a triangle: a few rows with the same cost at every θ."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..rows.source import Rows
from ..rows.units import Units
from ..support.double_double import EPSILON, cholesky_rows, two_sum
from ..support.tensors import Batch, beside, in_torch, library, native, on_host
from .linalg import svd
from .moments import ExactSums, Moments
from .problem import Problem


class Triangle(NamedTuple):
    """Z = QR, in root mean squares. A target's cost is (‖Rθ − targets‖² + rest) / 2."""

    R: Tensor  # (at most p, p)
    targets: Tensor  # (len(R), k), Qᵀt
    rest: Tensor  # (k,), the mean square of t outside Q

    def below(self, intercept: bool) -> "Triangle":
        """Without the intercept's row, it is the triangle of the exactly centred columns."""
        return Triangle(self.R[intercept:], self.targets[intercept:], self.rest)


def triangle_beside(R: Tensor, P: Tensor, moments: Moments) -> Triangle:
    """Given the Cholesky factor of the Hessian, and its inverse."""
    targets = P.T @ moments.cross
    rest = moments.squares - on_host((native(targets) ** 2).sum(0))
    return Triangle(R, targets, beside(np.maximum(rest, 0), targets))


def triangle_of_sums(sums: ExactSums, problem: Problem) -> Triangle:
    """By Cholesky in double-double arithmetic, which rounded to float64 is as good as QR.

    A ridge at the level of the sums' rounding takes it past dependent columns.
    """
    products = sums.products
    p = problem.units.size
    xp = library(sums.products.high)
    penalty = beside(problem.penalty.l2 * sums.weight, products.high)
    ridge = p * EPSILON**2 / 4
    identity = beside(np.eye(*products.high.shape, dtype=bool), products.high)
    while True:
        added = two_sum(penalty, ridge * (products.high.diagonal() + penalty))
        found = cholesky_rows(products.plus(added.map(lambda part: identity * part[:, None]))).high
        if xp.isfinite(found).all() or ridge > 1:
            break
        ridge *= 16
    rows = in_torch(found) / sums.weight**0.5
    rest = in_torch(sums.squares.high) / sums.weight - rows[:, p:].square().sum(dim=0)
    return Triangle(rows[:, :p], rows[:, p:], rest.clamp(min=0))


def triangle_of_rows(problem: Problem) -> Triangle:
    """By Householder's QR, for fewer rows than columns, whose sums would be larger than they are.

    Where rows repeat, their roundings add up, and can pass for a direction that the data lacks.
    But each column's error is relative to its own size. So the columns are first turned to their
    principal axes, where a dependency is a column of its own, and nearly zero.
    """
    rows, units, penalty = problem
    rough = _of_rows(rows, units, lambda Z: Z).R
    spread = rough.norm(dim=0)
    axes = svd(rough * _reciprocal(spread))[2].T
    turn = _reciprocal(spread)[:, None] * axes
    found = _of_rows(rows, units, lambda Z: Z @ turn)
    found = _reduced(found._replace(R=found.R @ axes.T * spread))
    if penalty:
        zeros = found.targets.new_zeros(len(spread), len(found.rest))
        found = _stacked(
            found, Triangle(torch.diag(beside(np.sqrt(penalty.l2), spread)), zeros, zeros[0])
        )
    return found


def _reciprocal(spread: Tensor) -> Tensor:
    return torch.where(spread > 0, 1 / spread, 0.0)


def _of_rows(rows: Rows, units: Units, transform: Callable[[Tensor], Tensor]) -> Triangle:
    p = units.size
    k = len(units.y_shift)
    zeros = torch.zeros((), dtype=torch.float64, device=rows.device).new_zeros

    def tall(batch: Batch) -> Triangle:
        Z, t = units.split(batch.weigh(units.rounded(batch), power=0.5))
        return Triangle(transform(Z), t, zeros(k))

    empty = Triangle(transform(zeros(0, p)), zeros(0, k), zeros(k))
    R, targets, rest = rows.total(tall, _stacked, empty, size=p)
    root = rows.total_weight**0.5
    return Triangle(R / root, targets / root, rest / rows.total_weight)


def _stacked(a: Triangle, b: Triangle) -> Triangle:
    R = torch.cat([a.R, b.R])
    targets = torch.cat([a.targets, b.targets])
    return _reduced(Triangle(R, targets, a.rest + b.rest))


def _reduced(tall: Triangle) -> Triangle:
    reflectors, factors = torch.geqrf(tall.R)
    size = len(factors)
    turned = torch.ormqr(reflectors[:, :size], factors, tall.targets, transpose=True)
    rest = tall.rest + turned[size:].square().sum(dim=0)
    return Triangle(reflectors[:size].triu(), turned[:size], rest)
