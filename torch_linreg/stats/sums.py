"""The sums behind the statistics, in standard units. What the fit did not leave costs a pass."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, plain_memory_errors
from ..rows.source import Rows, is_small
from ..rows.sums import ROUGH
from ..solver.linalg import inverse
from ..solver.moments import Moments, moments_of
from ..solver.solution import Solution
from ..solver.stopping import COST_TOLERANCE
from ..support.double_double import matmul, widen
from ..support.tensors import Batch, Floats, beside, in_torch, native, quietly, to_numpy
from .columns import CHANGED, ColumnSums
from .residuals import ALONE
from .weights import Weighting

GRAM_LIMIT = 1e4  # condition number up to which the Gram matrix gives standard errors to 9 digits


class RowSums(ColumnSums):
    """With the residuals of least squares, and with more care for the last digits."""

    def __init__(self, solution: Solution, rows: Rows) -> None:
        super().__init__(solution, rows)
        self.small = is_small(rows)

    @cached_property
    @plain_memory_errors()
    @quietly
    def squares(self) -> tuple[Floats, Floats]:
        """The weighted mean squares of the residual and of the target about its mean, each (k,)."""
        if moments := self.solution.moments:
            residual = 2 * (self.solution.cost - self.solution.penalty(self.solution.theta.high))
            mean = moments.means[self.units.size :]
            return np.maximum(residual, 0), moments.squares - mean**2 * self.units.intercept
        return self._squares_of_rows()

    def _squares_of_rows(self) -> tuple[Floats, Floats]:
        def sums(batch: Batch, r: Tensor) -> Iterator[Tensor]:
            t = self.units.split(self.units.rounded(batch))[1]
            for values in r.square(), t.square(), t:
                yield batch.weigh(values).sum(dim=0)

        residual, total, mean = map(to_numpy, self._means(sums))
        return residual, total - mean**2 * self.units.intercept

    def _condense(self) -> Moments:
        self.squares = self._squares_of_rows()  # on the way, it refuses rows that have changed
        return moments_of(self.rows.sums(), self.units)

    @cached_property
    @plain_memory_errors()
    def polish(self) -> Tensor | None:
        def sums(batch: Batch, _: Tensor) -> list[Tensor]:
            U = batch.weigh(self._whiten(batch), power=0.5)
            return [U.T @ U]

        known = self.solution.moments
        P = self.P
        if not self.small and self._gram_will_do():
            if known:  # P is from that very matrix
                return None
            inner = P.T @ self.gram @ P
        elif known and known.exact:
            wide = widen(native(P))
            inner = in_torch(matmul(wide.T, matmul(known.exact.gram, wide)).high)
            inner = inner / known.exact.weight
        else:
            inner = self._means(sums)[0]
        return inverse(torch.linalg.cholesky(inner, upper=True))

    def _gram_will_do(self) -> bool:
        loss = math.sqrt(max(self.moments.roundoff / ROUGH, 1.0))  # from a shift far from the mean
        return self.solution.coordinates.condition * loss < GRAM_LIMIT

    def sandwich(self, weighting: Weighting, by_leverage: bool) -> tuple[Tensor, Tensor]:
        """White's estimate, with each residual divided by 1 − its leverage if asked (HC3).

        Gives the covariance of the whitened coefficients (k, rank, rank), and a matrix that spans
        the rows of leverage 1, whose residuals say nothing.
        """

        def sums(batch: Batch, r: Tensor) -> Iterator[Tensor]:
            U = batch.weigh(self._polished(self._whiten(batch)), power=0.5)
            copies = weighting.copies(batch)
            r = batch.weigh(r, power=0.5) / (copies * self.rows.total_weight).sqrt()
            alone = U[:0]
            if by_leverage:
                room = 1 - U.square().sum(dim=1, keepdim=True) / (copies * self.rows.total_weight)
                r = torch.where(room < ALONE, 0.0, r / room)
                alone = U[room[:, 0] < ALONE]
            yield alone.T @ alone
            for column in r.T:
                scores = U * column[:, None]
                yield scores.T @ scores

        _ = self.polish  # a pass of its own, which all ranks must make before this one
        lone, *meat = self._means(sums)
        return torch.stack(meat), lone

    def require_unchanged(self) -> None:
        self._means(lambda *_: ())

    def _whiten(self, batch: Batch) -> Tensor:
        if self.small or self.solution.coordinates.condition > 1e6:
            Z = self.units.unrounded_apart(batch)[0]
            return in_torch(matmul(Z, widen(native(self.P))).high)
        return self.units.rounded(batch)[:, : self.units.size] @ self.P

    @quietly
    def _means(self, sums: Callable[[Batch, Tensor], Iterable[Tensor]]) -> list[Tensor]:
        """One pass, that gives `sums` each batch with its residuals.

        Large arrays are not copied, so it also checks that they still give the fit's cost.
        """
        theta = self.solution.theta
        evidence = self.solution.evidence
        wide = theta.T.map(partial(beside, other=native(self.P)))

        def with_cost(batch: Batch) -> tuple[Tensor, ...]:
            if evidence.compensated:
                Z, t = self.units.unrounded_apart(batch)
                r = in_torch(matmul(Z, wide).plus(-t).high)
            else:
                Z, t = self.units.split(self.units.rounded(batch))
                r = Z @ in_torch(wide.high) - t
            return batch.weigh(r.square()).sum(dim=0) / 2, *sums(batch, r)

        cost, *means = (total.div_(self.rows.total_weight) for total in self.rows.total(with_cost))
        found = to_numpy(cost) + self.solution.penalty(theta.high)
        same = np.allclose(found, self.solution.cost, rtol=2 * COST_TOLERANCE, atol=1e-14)
        if evidence.status == "converged" and not (same or self.rows.streamed):
            raise InputError(CHANGED)
        return means
