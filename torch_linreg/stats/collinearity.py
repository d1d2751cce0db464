"""What a fit's columns are like, whatever the cost: their spreads, and how they overlap."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError, plain_memory_errors
from ..rows.operator import Block, Operator, sandwich_width
from ..rows.source import Rows
from ..rows.sums import ROUGH, Moments
from ..rows.units import Scaling, Units
from ..solver.preconditioners import Factor, triangular_inverse
from ..solver.problem import Solution
from ..support.double_double import matmul, widen
from ..support.limits import LIMITS
from ..support.tensors import Batch, Floats, quietly, to_device, to_numpy
from .dependencies import Dependencies

GRAM_ERRORS = 1e4  # condition number up to which the Gram matrix gives standard errors to 9 digits
ROUNDED_ROWS = 1e6  # condition number up to which float64 can whiten the rows


@dataclass(eq=False)
class Collinearity(ABC):
    """Each figure is found when it is first read, by a pass over the rows if it needs one."""

    solution: Solution
    count: int  # of the rows
    dependencies: Dependencies
    kept_rows: Rows | None  # which a pickle leaves behind

    @property
    def units(self) -> Units:
        return self.solution.units

    @property
    def penalised(self) -> bool:
        return bool(self.solution.penalty)

    @property
    def has_factor(self) -> bool:
        """Tell whether the fit's preconditioner inverts the Gram matrix."""
        return not self.penalised and self.units.size <= LIMITS.hessian_size

    @cached_property
    def scale(self) -> Floats:
        """Return the scale of each term, the intercept first."""
        return self.units.lead(self.units.scale, 1.0)

    # Reading the rows again

    @property
    def rows(self) -> Rows:
        if self.kept_rows is None:
            raise InputError(
                "This statistic needs the rows, which a pickled or copied result does not hold. "
                "Read it once before pickling, or fit again."
            )
        return self.kept_rows

    def operator(self) -> Operator:
        """Return the rows for another pass, once they have shown that they have not changed.

        Large arrays are not copied, so they must still give the fit's cost. A cost that moves as
        much when h is barely shifted is no evidence of a change.
        """
        solution = self.solution
        rows = self.rows
        operator = Operator(rows, self.units)
        if not rows.may_change or solution.evidence.status != "converged":
            return operator
        theta = self.theta
        shift = 1e-7 * self._spread_of_h + 1e-12 * np.abs(solution.theta.high).max()

        def of(block: Block) -> Tensor:
            h = block.matvec(theta)
            return torch.stack([self._totals(block.batch, at) for at in (h, h + shift)])

        cost, shifted = to_numpy(operator.total(of, vectors=len(theta))) / rows.total_weight
        if not (abs(cost - solution.cost) <= 1e-7 * abs(cost) + abs(shifted - cost)).all():
            raise InputError(
                "X or y has changed since the fit, so its statistics can no longer be computed. "
                "Read them before changing the arrays, or fit again."
            )
        return operator

    @abstractmethod
    def _totals(self, batch: Batch, h: Tensor) -> Tensor:
        """Return each target's weighted total cost."""

    @property
    def _spread_of_h(self) -> float:
        return 1.0

    @cached_property
    def theta(self) -> Tensor:
        return to_device(self.solution.theta.high, self.solution.penalty.device)

    def outer_means(
        self, factor: Factor, of: Callable[[Block, Block], Iterable[Tensor]], k: int = 1
    ) -> list[Floats]:
        """Return the mean of c u uᵀ over the whitened rows u, for each c (n, k, k) that `of` gives.

        `of` is given each block, and the same as it will be multiplied. Its c are weighted.
        """

        def sums(block: Block) -> tuple[Tensor, ...]:
            rotated = block.rotated(factor.row_basis)
            return tuple(map(rotated.sandwich, of(block, rotated)))

        operator = self.operator()
        total = operator.exact_total if self._needs_exact_sums else operator.total
        found = total(sums, width=sandwich_width(k, self.units.size))
        return [to_numpy(factor.whiten_products(each)) / self.rows.total_weight for each in found]

    @cached_property
    def factor(self) -> Factor:
        """Return the fit's preconditioner as a basis. Only an unpenalised fit needs one."""
        factor = cast(Factor, self.solution.preconditioner)
        return replace(factor, rotates_rows=True) if self._needs_exact_sums else factor

    @property
    def _needs_exact_sums(self) -> bool:
        """Tell whether a pass should be in double-double arithmetic."""
        return self._wants_last_digits or self.solution.preconditioner.condition > ROUNDED_ROWS

    @property
    def _wants_last_digits(self) -> bool:
        return False

    # The Gram matrix and its inverse

    @cached_property
    @plain_memory_errors()
    @quietly
    def moments(self) -> Moments:
        return self.solution.moments or self.operator().rows.sums().moments(self.units, self._y)

    @property
    def _y(self) -> Scaling | None:
        """Return the units of y for its sums, if they matter."""
        return None

    @cached_property
    @plain_memory_errors()
    @quietly
    def correction(self) -> Tensor | None:
        """Return C, for which the columns of Z P C are orthonormal, or None for the identity.

        This is the second round of CholeskyQR2, which makes up for whatever P lacks.
        """
        factor = self.factor
        moments = self.moments
        loss = math.sqrt(max(moments.roundoff / ROUGH, 1.0))  # from a shift far from the mean
        if factor.condition * loss < GRAM_ERRORS and not self._wants_last_digits:
            if factor.contraction < 1:  # P is from that very matrix
                return None
            inner = factor.P.T @ moments.gram @ factor.P
        elif moments.exact:
            inner = moments.exact.gram_in(factor.P)
        else:
            (found,) = self.outer_means(factor, _weights)
            inner = to_device(found, factor.P.device)
        return triangular_inverse(torch.linalg.cholesky(inner, upper=True))

    def corrected(self, matrix: Tensor) -> Tensor:
        return matrix if self.correction is None else matrix @ self.correction

    @cached_property
    def root(self) -> Floats:
        """Return a matrix, (p, rank), whose product with its transpose inverts the Gram matrix."""
        return to_numpy(self.corrected(self.factor.P))

    @cached_property
    def reported_root(self) -> Floats:
        """Return the same with the intercept at x = 0, where the user's intercept is."""
        if not self.units.intercept:
            return self.root
        P = self.factor.P
        at_origin = matmul(widen(self.units.origin[None]), widen(to_numpy(P))).high
        return np.vstack([to_numpy(self.corrected(to_device(at_origin, P.device))), self.root[1:]])

    # The columns

    @cached_property
    @quietly
    def _powers(self) -> Floats:
        """Return the mean and the mean square of each term, (2, p)."""

        def of(block: Block) -> Tensor:
            weighted = block.batch.weigh(block.Z)
            return torch.stack([weighted.sum(dim=0), (weighted * block.Z).sum(dim=0)])

        if self.solution.moments or self.has_factor:
            moments = self.moments
            return np.stack([moments.means[: self.units.size], to_numpy(moments.gram.diagonal())])
        return to_numpy(self.operator().total(of)) / self.rows.total_weight

    @property
    def means(self) -> Floats:
        """Return the weighted mean of each column."""
        units = self.units
        return np.asarray(units.shift + self._powers[0, units.columns] * units.scale)

    def deviations(self, about_means: bool = True) -> Floats:
        """Return each column's root mean square about its mean, or else about the fit's centre."""
        return np.sqrt(self._variances(about_means)) * self.units.scale

    def _variances(self, about_means: bool) -> Floats:
        means, squares = self._powers[:, self.units.columns]
        return np.asarray(np.maximum(squares - means**2, 0) if about_means else squares)

    @cached_property
    def condition_number(self) -> float:
        """Return that of the weighted matrix as it was given, with its column of ones."""
        if not self.has_factor or self.solution.rank.dependent.any():
            return math.nan
        to_given = np.diag(self.scale)  # (1, x) = z · to_given
        if self.units.intercept:
            to_given[0, 1:] = self.units.shift
        root = self.reported_root / self.scale[:, None]
        sizes = np.abs(to_given).max(), np.abs(root).max()  # squares must not overflow
        gram = self.moments.gram
        A = to_device(to_given / sizes[0], gram.device)
        B = to_device(root / sizes[1], gram.device)
        largest = torch.linalg.eigvalsh(A.T @ gram @ A)[-1] * torch.linalg.eigvalsh(B @ B.T)[-1]
        return float(largest.sqrt() * sizes[0] * sizes[1])

    @cached_property
    def vif(self) -> Floats:
        if not self.has_factor:
            return np.full(len(self.units.scale), np.nan)
        at = self.units.columns
        inflation = self._variances(self.units.intercept) * np.square(self.root[at]).sum(axis=1)
        return np.where(self.solution.rank.dependent[at], np.nan, inflation)

    @cached_property
    def undetermined(self) -> NDArray[np.bool_]:
        """Mark the dependent terms, and the intercept if their dependency involves a constant."""
        terms = self.solution.rank.dependent.copy()
        if self.units.intercept:
            unprinted = replace(self.dependencies, slack=4 * self.dependencies.drift)
            terms[0] = unprinted.breaches(-self.units.shift[None]).any()
        return terms


def _weights(block: Block, _: Block) -> list[Tensor]:
    return [block.batch.weights_or_ones[..., None]]
