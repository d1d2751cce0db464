"""Principal axes, along which both the rows' squares and a ridge have a diagonal Hessian.

With more columns than rows, they come from the rows' products with one another, and no matrix of
columns by columns is made. A ridge keeps the answer within their span, whatever the cost.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..rows.operator import Block
from ..rows.source import Rows
from ..rows.units import Units
from ..support.parallel import unthreaded
from ..support.tensors import Native, in_torch, library, native, on_host, to_device, to_like
from .preconditioners import Diagonal, Factor, LowRank, Preconditioner, Rank, times
from .problem import Penalty, Problem, in_standard_units

RESOLVED = 1e-7  # of the largest variance: the rows' products give nine digits of such a one
NULL = 1e-13  # and one as small as this is their rounding
DETERMINED = 1e-20  # of the largest variance: without a penalty, less is taken for none


class Spectrum(NamedTuple):
    """This is a matrix as Q diag(√variance) Vᵀ, where Q and V have orthonormal columns."""

    Q: Native  # (rows, r)
    variance: Native  # (r,)
    left: Native  # (columns, any). V is left·right, and need not be written out.
    right: Native  # (any, r)

    @property
    def scores(self) -> Native:
        return self.Q * self.variance**0.5

    def under(self, ridge: float) -> "Spectrum":
        """Return the same axes, in the units where a ridge this many times as strong is 1."""
        return self._replace(variance=self.variance / ridge)

    def to_columns(self, theta: Native) -> Native:
        """Turn coefficients of the scores into those of the columns."""
        return theta @ self.right.T @ self.left.T


def spectrum_of(S: Native, centred: bool) -> Spectrum:
    """Decompose a matrix that has no more rows than columns. If `centred`, a row is redundant."""
    xp = library(S)
    first = int(centred)
    with unthreaded(len(S)):
        variance, Q = xp.linalg.eigh(S @ S.T)
        least = on_host(variance[:2] / variance[-1])
        if (least[:first] < NULL).all() and len(least) > first and least[first] > RESOLVED:
            size = variance[first:] ** 0.5
            return Spectrum(Q[:, first:], variance[first:], S.T, Q[:, first:] / size)
        # Rows repeat, or columns differ much in size. QR keeps the small ones, if they come last.
        order = xp.argsort(-xp.amax(abs(S), 0))
        Q, R = xp.linalg.qr(S[:, order].T)
        turn, size, back = xp.linalg.svd(R)
        return Spectrum(back.T, size**2, Q[xp.argsort(order)], turn)


class Span:
    """This has the principal axes of wide rows, in units where the ridge is the identity.

    Without a ridge, each column's variance takes its place, so that the least norm is standardised.
    """

    def __init__(
        self, rows: Rows, intercept: bool, penalty: Penalty, known: Spectrum | None = None
    ) -> None:
        operator, y, penalty = in_standard_units(rows, rows.extent(), intercept, penalty)
        units = operator.units
        block = rows.total(partial(Block, units=units), size=rows.count)
        S = native(block.Z)[:, units.columns]
        S *= (native(block.batch.weights_or_ones) / rows.total_weight) ** 0.5
        variance = on_host(library(S).einsum("ij,ij->j", S, S))
        self.ridge = float(penalty.has_l2)
        l2 = np.atleast_2d(penalty.l2)[0, units.columns]
        self.metric = np.sqrt(l2 if self.ridge else np.where(variance > 0, variance, 1.0))
        if known is None:
            S /= to_like(self.metric, S)
            known = spectrum_of(S, intercept)
        self.spectrum = known
        diagonal = Diagonal.of(units.lead(np.sqrt(variance + l2), 1.0), rows.device)
        rank = Rank.without(np.zeros(units.size, bool))
        self.problem = Problem(operator, y, penalty, None, diagonal, rank)

    def confined(self) -> Problem:
        """Return the problem whose steps stay within the span, and so have a small Hessian."""
        problem = self.problem
        _, variance, _, right = self.spectrum
        right = right / (variance + self.ridge) ** 0.5
        P = self._axes(right if self.ridge else right[:, variance > DETERMINED * variance.max()])
        P /= to_like(problem.operator.units.lead(self.metric, 1.0), P)[:, None]
        factor = Factor("span", problem.preconditioner.spread, in_torch(P), rotates_rows=True)
        rank = problem.rank if self.ridge else problem.rank._replace(size=factor.size)
        return replace(problem, preconditioner=factor, rank=rank)

    def inverted(self) -> Problem:
        """Return the problem of squares, whose steps also correct rounding outside the span."""
        problem = self.problem
        rows, units = problem.operator
        scale = to_device(units.lead(1 / self.metric, 1.0), rows.device)
        V = in_torch(self._axes(self.spectrum.right))
        variance = units.lead(on_host(self.spectrum.variance), 0.0)
        inverse = LowRank("span", problem.preconditioner.spread, scale, V, variance)
        return replace(problem, preconditioner=inverse)

    def _axes(self, right: Native) -> Native:
        """Write out the axes, after one for the intercept if there is one."""
        first = int(self.problem.operator.units.intercept)
        left = self.spectrum.left
        shape = first + len(left), first + right.shape[1]
        found = library(left).zeros(shape, dtype=left.dtype, device=left.device)
        found[:first, :first] = 1
        with unthreaded(len(right)):
            library(left).matmul(left, right, out=found[first:, first:])
        return found


class Axes(NamedTuple):
    """In these coordinates Z's columns have these variances, and are about uncorrelated."""

    preconditioner: Preconditioner
    variance: Tensor
    ridge: Tensor  # the diagonal of the l2 that they were found for
    l2: Tensor

    def under(self, l2: Tensor) -> "Axes":
        """Return the same axes with the diagonal of this ridge."""
        if l2 is self.l2:
            return self
        return self._replace(ridge=_diagonal_in(self.preconditioner, l2), l2=l2)

    def rows_of(self, block: Block, units: Units) -> Tensor:
        """Return the block's rows in these coordinates."""
        if isinstance(self.preconditioner, Factor):
            return block.matvec(self.preconditioner.P.T)
        return self.preconditioner.whiten(Block(block.batch, units).Z)

    @staticmethod
    def of(problem: Problem) -> "Axes":
        """Turn the problem's factor until it makes the ridge diagonal too."""
        given = problem.preconditioner
        l2 = problem.penalty.of_target(0).tensors[1]
        if not isinstance(given, Factor):
            return Axes(given, torch.ones_like(l2), _diagonal_in(given, l2), l2)
        if problem.penalty.has_l2 and given.method != "span":
            with unthreaded(3 * given.size):
                ridge = native(given.whiten_diagonal(l2))
                turn = in_torch(library(ridge).linalg.eigh(ridge)[1])
                given = replace(given, P=times(given.P, turn))
        shares = _diagonal_in(given, l2)
        return Axes(given, (1 - shares).clamp(min=0), shares, l2)


def _diagonal_in(preconditioner: Preconditioner, diagonal: Tensor) -> Tensor:
    """Return the diagonal of PᵀDP."""
    if not isinstance(preconditioner, Factor):
        return preconditioner.whiten(preconditioner.whiten(diagonal))
    P = native(preconditioner.P)
    return in_torch(library(P).einsum("i,ij,ij->j", native(diagonal), P, P))
