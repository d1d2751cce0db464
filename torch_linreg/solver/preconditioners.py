"""Approximations H⁻¹ ≈ P Pᵀ to the inverse Hessian of squares, which are applied to gradients.

In whitened coordinates, θ = u Pᵀ, the cost of squares is as curved in every direction. A step of
size 1 then reaches its minimum, and a gradient's length tells how far off that is.
"""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..rows.sums import ROUGH, Moments
from ..rows.units import Units
from ..support.parallel import one_blas_thread
from ..support.tensors import (
    FLOAT32,
    Floats,
    in_torch,
    library,
    native,
    on_host,
    to_device,
    to_numpy,
)

MAX_CONTRACTION = 1e-4  # a condition number of about 1e5, which rounding in the sums cannot fake
GRAM_LIMIT = 1e3  # condition number up to which sums may be whitened in place of the rows
MAX_NOISE = 1 / 32  # of a column's spread: a coarse column that clearly varies still has its say
FEW = 128  # columns
PANEL = 256  # columns
DAMPINGS = [1e-13 * 100**power for power in range(10)]  # of a diagonal, until it has a factor


@dataclass(frozen=True)
class Preconditioner(ABC):
    method: str  # its name in a result's evidence
    spread: Floats  # (p,), the root of H's diagonal

    @abstractmethod
    def whiten(self, gradient: Tensor) -> Tensor:
        """Return gradient·P, along the last axis."""

    @abstractmethod
    def unwhiten(self, move: Tensor) -> Tensor:
        """Return move·Pᵀ, along the last axis."""

    @property
    @abstractmethod
    def reach(self) -> Floats:
        """Return how far each coefficient moves per unit of whitened gradient, (p,)."""

    @property
    def size(self) -> int:
        """Count the whitened coordinates."""
        return len(self.spread)

    def whiten_diagonal(self, diagonal: Tensor) -> Tensor:
        """Return PᵀDP, for the matrix D that has this diagonal."""
        return self.whiten(self.whiten(diagonal.diag()).T)

    @cached_property
    def condition(self) -> float:
        """Return ‖P‖ in standardised units: the condition number, to within a factor of √p."""
        return math.hypot(*(self.spread * self.reach).tolist())

    @property
    def contraction(self) -> float:
        """Return the most of its error that a step on squares can leave."""
        return 1.0

    def hidden_error(self, gradient: Floats, previous: Floats) -> Floats:
        """Return the whitened error that a step may leave in a coefficient that it did not move.

        The arguments are the lengths of each target's last two whitened gradients.
        """
        return np.zeros_like(gradient)

    @property
    def row_basis(self) -> Tensor | None:
        """Return P if rows must be whitened before they are multiplied, to keep their digits."""
        return None

    def whiten_products(self, products: Tensor) -> Tensor:
        """Make one whitened matrix of what `Block.sandwich` gave with the `row_basis`."""
        if self.row_basis is None:
            products = self.whiten(self.whiten(products).mT)
        return products.transpose(1, 2).flatten(2).flatten(0, 1)


@dataclass(frozen=True)
class Diagonal(Preconditioner):
    """A diagonal suits penalised columns, which may be dependent, and keeps their zeros."""

    scale: Tensor  # (p,), the diagonal of P

    @staticmethod
    def of(spread: Floats, device: torch.device) -> "Diagonal":
        return Diagonal("diagonal", spread, to_device(1 / np.where(spread > 0, spread, 1), device))

    def whiten(self, gradient: Tensor) -> Tensor:
        return gradient * self.scale

    def unwhiten(self, move: Tensor) -> Tensor:
        return move * self.scale

    @cached_property
    def reach(self) -> Floats:
        return to_numpy(self.scale)


@dataclass(frozen=True)
class LowRank(Diagonal):
    """This inverts a ridge plus a few rows: P is a diagonal, and then shrinks the rows' axes."""

    V: Tensor  # (p, any), those axes, which are orthonormal
    variance: Floats  # of the rows along each, over the ridge

    def whiten(self, gradient: Tensor) -> Tensor:
        return self._shrunk(gradient * self.scale)

    def unwhiten(self, move: Tensor) -> Tensor:
        return self._shrunk(move) * self.scale

    @cached_property
    def reach(self) -> Floats:
        V = to_numpy(self.V)
        left = 1 - np.einsum("ij,ij,j->i", V, V, self.variance / (1 + self.variance))
        # Where that cancels, a column still has the reach that it would have on its own.
        alone = 1 / np.where(self.spread > 0, self.spread, np.inf)
        return np.asarray(np.maximum(to_numpy(self.scale) * np.sqrt(left.clip(0)), alone))

    @property
    def contraction(self) -> float:
        return min(1.0, ROUGH * len(self.variance) * float(1 + self.variance.max()))

    @cached_property
    def _shrinkage(self) -> Tensor:
        return to_device(1 - (1 + self.variance) ** -0.5, self.V.device)

    def _shrunk(self, rows: Tensor) -> Tensor:
        return rows - times(times(rows, self.V) * self._shrinkage, self.V.T)


@dataclass(frozen=True)
class Factor(Preconditioner):
    """P is the inverse of a factor of H, on the directions that the data determines."""

    P: Tensor  # (p, rank)
    roundoff: float = math.inf  # in H, where that is all that keeps a step from being Newton's
    rotates_rows: bool = False  # whatever the condition, as when P leaves some rows huge

    def whiten(self, gradient: Tensor) -> Tensor:
        return times(gradient, self.P)

    def unwhiten(self, move: Tensor) -> Tensor:
        return times(move, self.P.T)

    @cached_property
    def reach(self) -> Floats:
        P = native(self.P)
        return on_host(library(P).linalg.vecdot(P, P) ** 0.5)

    @property
    def size(self) -> int:
        return self.P.shape[1]

    def whiten_diagonal(self, diagonal: Tensor) -> Tensor:
        rooted = in_torch(native(self.P) * native(diagonal)[:, None] ** 0.5)
        return times(rooted.T, rooted)

    @property
    def contraction(self) -> float:
        return min(1.0, self.roundoff * max(self.condition, 1.0) ** 2)

    @property
    def row_basis(self) -> Tensor | None:
        return self.P if self.rotates_rows or self.condition > GRAM_LIMIT else None


@dataclass(frozen=True, kw_only=True)
class SampledFactor(Factor):
    """This is the factor of a sample of the rows, which proves itself only as the steps go on."""

    momentum: float  # p/s for p columns and s rows; each step multiplies the error by its root
    trusted_below: Floats  # (k,), the whitened gradient under which it has proved itself

    def hidden_error(self, gradient: Floats, previous: Floats) -> Floats:
        """An inexact step stirs the error among the coefficients, so each gets a share of all."""
        length = gradient + self.momentum * np.nan_to_num(previous, posinf=0)
        share = min(1.0, 4 / len(self.P) ** 0.5)  # four standard deviations
        return np.where(gradient <= self.trusted_below, share * length, math.inf)


class Rank(NamedTuple):
    """This says which coefficients the data determines."""

    size: int
    dependent: NDArray[np.bool_]  # (p,), true where it does not
    forth: Floats  # (p, n), to the row space of the columns that depend on one another
    back: Floats  # (n, p), and back from it

    @staticmethod
    def without(zero: NDArray[np.bool_]) -> "Rank":
        """Return the rank of independent columns, less these columns of zeros."""
        none = np.empty((len(zero), 0))
        return Rank(len(zero) - int(zero.sum()), zero, none, none.T)


class Triangle(NamedTuple):
    """These few rows have the same cost as all at every θ: (‖Rθ − targets‖² + rest) / 2.

    They come from Z = QR, in root mean squares, and include the ridge.
    """

    R: Tensor  # (at most p, p)
    targets: Tensor  # (len(R), k), Qᵀt
    rest: Tensor  # (k,), the mean square of t outside Q

    @staticmethod
    def of(R: Tensor, targets: Tensor, squares: Floats) -> "Triangle":
        """Find the rest from the mean squares of t."""
        rest = np.maximum(squares - np.square(to_numpy(targets)).sum(axis=0), 0)
        return Triangle(R, targets, to_device(rest, R.device))


Factorisation: TypeAlias = tuple[Factor, Rank, Triangle]


def by_cholesky(moments: Moments, units: Units, l2: Floats) -> Factorisation | None:
    """Return None unless the columns are far from dependent. Columns of zeros are set aside."""
    hessian = moments.gram
    device = hessian.device
    diagonal = to_numpy(hessian.diagonal()) + l2
    zero = diagonal == 0
    if l2.any() or zero.any():
        hessian = hessian.diagonal_scatter(to_device(diagonal + zero, device))
    R, failed = cholesky_ex(hessian)
    if failed:
        return None
    P = triangular_inverse(R)
    if zero.any():
        kept = to_device(~zero, device)
        R = R[kept]
        P = P[:, kept]

    factor = Factor("cholesky", np.sqrt(diagonal), P, max(moments.roundoff, ROUGH))
    is_above_noise = np.square(input_noise(factor.spread, units, l2) * factor.reach).sum() < 1
    if not (is_above_noise and factor.contraction < MAX_CONTRACTION):
        return None
    targets = factor.whiten(moments.cross.T).T
    return factor, Rank.without(zero), Triangle.of(R, targets, moments.squares)


def input_noise(spread: Floats, units: Units, l2: Floats) -> Floats:
    """Return how much of each column may be rounding. A penalised one has an answer regardless."""
    # Columns that were computed together, as by a LayerNorm, share a rounding, which adds up.
    shared = np.minimum(units.precision, FLOAT32) * len(units.precision) ** 0.5 / 3
    precision = np.maximum(units.precision, shared)  # about five times one rounding's
    noise = units.lead(precision, 0.0) * np.hypot(spread, units.origin)
    steady = units.lead(units.steady, False)
    noise = np.where(steady, 4 * noise, np.minimum(noise, MAX_NOISE * spread))
    return np.where(l2 == 0, noise, 0.0)


# Small matrices on a CPU go to NumPy. torch would wake its threads for them, and those would then
# spin for some 8 ms, in the way of the next pass.


def cholesky_ex(H: Tensor) -> tuple[Tensor, Tensor]:
    """Return the upper triangle R with RᵀR = H, and whether that failed, with no wait."""
    if not H.is_cpu or len(H) > 4 * FEW:
        R, failed = torch.linalg.cholesky_ex(H, upper=True)
        return R, failed
    with suppress(np.linalg.LinAlgError), one_blas_thread(len(H) ** 2):
        return torch.from_numpy(np.linalg.cholesky(H.numpy(), upper=True)), H.new_zeros(())
    return H, H.new_ones(())


def times(rows: Tensor, P: Tensor) -> Tensor:
    return in_torch(native(rows) @ native(P))


def triangular_inverse(R: Tensor) -> Tensor:
    """Invert an upper triangle. A panel at a time, its zeros cost nothing."""
    if R.is_cpu and R.numel() <= (2 * FEW) ** 2:
        with one_blas_thread(R.numel()):
            return torch.from_numpy(np.linalg.inv(R.numpy()))
    P = torch.eye(len(R), dtype=R.dtype, device=R.device)
    for end in range(len(R), 0, -PANEL):
        panel = P[:end, max(end - PANEL, 0) : end]
        panel.copy_(torch.linalg.solve_triangular(R[:end, :end], panel, upper=True))
    return P
