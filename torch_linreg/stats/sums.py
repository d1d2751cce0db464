"""The sums behind the statistics, in standard units. Each costs at most one pass, when read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..rows.arrays import Chunk, Rows
from ..solver.coordinates import inverse
from ..solver.descent import Solution, is_small
from ..solver.double_double import matmul, widen
from ..solver.passes.gram import gram_matrix
from ..support.memory import plain_memory_errors

GRAM_LIMIT = 1e4  # condition number up to which the Gram matrix gives standard errors to 9 digits


@dataclass(frozen=True)
class Sandwich:
    meat: Tensor  # (k, rank, rank), the covariance of the whitened coefficients
    effects: Tensor  # (k, rank), the whitened coefficients
    lone: Tensor  # (rank, rank), spans the rows of leverage 1, whose residuals say nothing


class Moments:
    def __init__(self, solution: Solution, rows: Rows) -> None:
        self.solution, self.units, self.P = solution, solution.units, solution.coordinates.P
        self._rows: Rows | None = rows

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": None}

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            raise InputError(
                "This statistic needs the rows, which a pickled or copied result does not hold. "
                "Read it once before pickling, or fit again."
            )
        return self._rows

    @cached_property
    @plain_memory_errors()
    def squares(self) -> tuple[Tensor, Tensor]:
        """The weighted mean squares of the residual and of the target about its mean, each (k,)."""
        residual, total, mean = self.P.new_zeros(3, len(self.units.y_shift))
        for chunk, r in self._residuals():
            t = self.units.targets(chunk.Y)
            residual += chunk.weigh(r.square()).sum(dim=0) / self.rows.total_weight
            total += chunk.weigh(t.square()).sum(dim=0) / self.rows.total_weight
            mean += chunk.weigh(t).sum(dim=0) / self.rows.total_weight
        residual, total, mean = self.rows.ranks.sum(torch.stack([residual, total, mean]))
        return residual, total - mean.square() * self.units.intercept

    @cached_property
    @plain_memory_errors()
    def gram(self) -> Tensor:
        known = self.solution.coordinates.gram
        if known is not None:
            return known
        chunks = (chunk for chunk, _ in self._residuals())
        return self.rows.ranks.sum(gram_matrix(chunks, self.units)) / self.rows.total_weight

    @cached_property
    @plain_memory_errors()
    def polish(self) -> Tensor:
        """The matrix C, close to the identity, for which the columns of Z P C are orthonormal."""
        if not is_small(self.rows) and self.solution.coordinates.condition < GRAM_LIMIT:
            inner = self.P.T @ self.gram @ self.P
        else:
            inner = self.P.new_zeros(self.P.shape[1], self.P.shape[1])
            for chunk, _ in self._residuals():
                U = chunk.weigh(self._whiten(chunk), power=0.5)
                inner += U.T @ U / self.rows.total_weight
            inner = self.rows.ranks.sum(inner)
        return inverse(torch.linalg.cholesky(inner, upper=True))

    @cached_property
    def root(self) -> Tensor:
        """(p, rank): root·rootᵀ is the inverse of the Hessian."""
        return self.P @ self.polish

    @cached_property
    def reported_root(self) -> Tensor:
        """The same with the intercept at x = 0, where the user's intercept is."""
        if not self.units.intercept:
            return self.root
        at_origin = matmul(widen(self.units.origin), widen(self.P)).high
        return torch.cat([at_origin @ self.polish, self.root[1:]])

    def sandwich(self, by_leverage: bool) -> Sandwich:
        """White's estimate, with each residual divided by 1 − its leverage if asked (HC3)."""
        k, rank = len(self.units.y_shift), self.P.shape[1]
        meat, effects = self.P.new_zeros(k, rank, rank), self.P.new_zeros(k, rank)
        lone = self.P.new_zeros(rank, rank)
        share = self.rows.total_weight**-0.5
        for chunk, r in self._residuals():
            U = chunk.weigh(self._whiten(chunk) @ self.polish, power=0.5) * share
            r = chunk.weigh(r, power=0.5) * share
            effects += (chunk.weigh(self.units.targets(chunk.Y), power=0.5) * share).T @ U
            if by_leverage:
                room = 1 - U.square().sum(dim=1, keepdim=True)
                alone = U[room[:, 0] < 1e-9]
                lone += alone.T @ alone
                r = torch.where(room < 1e-9, 0.0, r / room)
            for target, column in enumerate(r.T):
                scores = U * column[:, None]
                meat[target] += scores.T @ scores
        return Sandwich(*map(self.rows.ranks.sum, (meat, effects, lone)))

    def _whiten(self, chunk: Chunk) -> Tensor:
        if is_small(self.rows) or self.solution.coordinates.condition > 1e6:
            return matmul(self.units.unrounded(chunk)[0], widen(self.P)).high
        return self.units.features(chunk.X) @ self.P

    def _residuals(self) -> Iterator[tuple[Chunk, Tensor]]:
        """One pass. Large arrays are not copied, so it checks they still give the fit's cost."""
        theta, evidence = self.solution.theta, self.solution.evidence
        cost = torch.zeros_like(self.solution.cost)
        for chunk in self.rows.chunks():
            if evidence.compensated:
                Z, t = self.units.unrounded(chunk)
                r = matmul(Z, theta.T).plus(-t).high
            else:
                r = self.units.features(chunk.X) @ theta.high.T - self.units.targets(chunk.Y)
            cost += chunk.weigh(r.square()).sum(dim=0) / (2 * self.rows.total_weight)
            yield chunk, r
        cost = self.rows.ranks.sum(cost) + (self.units.penalty * theta.high.square()).sum(1) / 2
        same = torch.allclose(cost, self.solution.cost, rtol=1e-8, atol=1e-14)
        if evidence.status == "converged" and not same:
            raise InputError(
                "X or y has changed since the fit, so its statistics can no longer be computed. "
                "Read them before changing the arrays, or fit again."
            )
