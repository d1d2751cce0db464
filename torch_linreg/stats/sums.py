"""The sums behind the statistics, in standard units. Each costs at most one pass, when read."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, plain_memory_errors
from ..rows.source import Rows, is_small
from ..solver.coordinates import inverse
from ..solver.descent import Solution
from ..solver.passes.gram import gram_of_batch
from ..support.double_double import matmul, widen
from ..support.tensors import Batch

GRAM_LIMIT = 1e4  # condition number up to which the Gram matrix gives standard errors to 9 digits


class RowSums:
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

        def sums(batch: Batch, r: Tensor) -> Iterator[Tensor]:
            t = self.units.targets(batch.y)
            for values in r.square(), t.square(), t:
                yield batch.weigh(values).sum(dim=0)

        residual, total, mean = self._means(sums)
        return residual, total - mean.square() * self.units.intercept

    @cached_property
    @plain_memory_errors()
    def gram(self) -> Tensor:
        if (known := self.solution.coordinates.gram) is not None:
            return known
        return self._means(lambda batch, _: [gram_of_batch(self.units, batch)])[0]

    @cached_property
    @plain_memory_errors()
    def polish(self) -> Tensor:
        """The matrix C, close to the identity, for which the columns of Z P C are orthonormal."""

        def sums(batch: Batch, _: Tensor) -> list[Tensor]:
            U = batch.weigh(self._whiten(batch), power=0.5)
            return [U.T @ U]

        quick = not is_small(self.rows) and self.solution.coordinates.condition < GRAM_LIMIT
        inner = self.P.T @ self.gram @ self.P if quick else self._means(sums)[0]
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

    def sandwich(self, by_leverage: bool) -> tuple[Tensor, Tensor, Tensor]:
        """White's estimate, with each residual divided by 1 − its leverage if asked (HC3).

        Gives the whitened coefficients (k, rank), their covariance (k, rank, rank), and a matrix
        that spans the rows of leverage 1, whose residuals say nothing.
        """

        def sums(batch: Batch, r: Tensor) -> Iterator[Tensor]:
            U = batch.weigh(self._whiten(batch) @ self.polish, power=0.5)
            r, alone = batch.weigh(r, power=0.5) / self.rows.total_weight**0.5, U[:0]
            if by_leverage:
                room = 1 - U.square().sum(dim=1, keepdim=True) / self.rows.total_weight
                r, alone = torch.where(room < 1e-9, 0.0, r / room), U[room[:, 0] < 1e-9]
            yield batch.weigh(self.units.targets(batch.y), power=0.5).T @ U
            yield alone.T @ alone
            for column in r.T:
                scores = U * column[:, None]
                yield scores.T @ scores

        _ = self.polish  # a pass of its own, which all ranks must make before this one
        effects, lone, *meat = self._means(sums)
        return effects, torch.stack(meat), lone

    def _whiten(self, batch: Batch) -> Tensor:
        if is_small(self.rows) or self.solution.coordinates.condition > 1e6:
            return matmul(self.units.unrounded(batch)[0], widen(self.P)).high
        return self.units.features(batch.X) @ self.P

    def _means(self, sums: Callable[[Batch, Tensor], Iterable[Tensor]]) -> list[Tensor]:
        """One pass, that gives `sums` each batch with its residuals.

        Large arrays are not copied, so it also checks that they still give the fit's cost.
        """
        theta, evidence = self.solution.theta, self.solution.evidence

        def with_cost(batch: Batch) -> tuple[Tensor, ...]:
            if evidence.compensated:
                Z, t = self.units.unrounded(batch)
                r = matmul(Z, theta.T).plus(-t).high
            else:
                r = self.units.features(batch.X) @ theta.high.T - self.units.targets(batch.y)
            return batch.weigh(r.square()).sum(dim=0) / 2, *sums(batch, r)

        cost, *means = (total.div_(self.rows.total_weight) for total in self.rows.total(with_cost))
        cost += self.solution.penalty(theta.high)
        same = torch.allclose(cost, self.solution.cost, rtol=1e-8, atol=1e-14)
        if evidence.status == "converged" and not same:
            raise InputError(
                "X or y has changed since the fit, so its statistics can no longer be computed. "
                "Read them before changing the arrays, or fit again."
            )
        return means
