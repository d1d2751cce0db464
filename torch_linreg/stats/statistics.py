"""A fit's standard errors and tests under any cost. squares.py and convex.py supply the rest."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..families import Family, Target
from ..rows.operator import Block
from ..solver.preconditioners import Factor
from ..support.devices import autograd_on
from ..support.limits import LIMITS
from ..support.parallel import moved
from ..support.tensors import Batch, Floats, quietly, to_numpy
from .collinearity import Collinearity
from .covariance import CLASSICAL, HC0, HC1, HC3, Covariance, ErrorKind, Scores
from .intervals import CoefficientTable, JointTest, Uncertainty
from .residuals import ALONE, Residuals
from .weights import Weighting

Robust: TypeAlias = Literal["classical", "HC0", "HC1", "HC3"] | None  # None for the fit's own
Slopes: TypeAlias = Callable[[Block], Iterable[Tensor]]  # for some targets, each row's, weighted

CANCELLED = 1e-16  # of the usual variance: what is left where scores add up to zero
MANY = 1e12  # degrees of freedom, at which t is normal
UNTIED = 1e-5  # the most that a combination may lean on a dependency, in standard units


@dataclass(eq=False)
class Statistics(Collinearity):
    """Arrays here are in the user's units, with a first axis of targets, and NaN for no meaning."""

    family: Family
    targets: list[Target]
    weighting: Weighting
    _covariances: dict[ErrorKind, list[Covariance]] = field(default_factory=dict)

    kinds: ClassVar[tuple[ErrorKind, ...]] = CLASSICAL, HC0, HC1

    # What each kind of fit supplies

    @abstractmethod
    def _estimate(self, kind: ErrorKind) -> list[Covariance]:
        """Return the covariance of each target, for the classical errors, HC0 or HC3."""

    @abstractmethod
    def _slopes_and_bread(self) -> tuple[Slopes, Floats]:
        """Return the slopes, of the first target first, and its bread."""

    @abstractmethod
    def residuals(self, at: int = 0) -> Residuals | None:
        """Return the residuals of one target, unless it has several outputs."""

    @property
    @abstractmethod
    def r2(self) -> Floats: ...

    @property
    @abstractmethod
    def measures(self) -> dict[str, Floats]: ...

    @property
    @abstractmethod
    def log_likelihood(self) -> Floats: ...

    # What only squares have

    @property
    def exact(self) -> NDArray[np.bool_]:
        return np.zeros(1, bool)

    @property
    def row_sd(self) -> Floats:
        return self.solution.bias * np.nan

    @property
    def adjusted_r2(self) -> Floats:
        return self.row_sd

    @property
    def uncertainty(self) -> Uncertainty | None:
        return None

    @property
    def why_no_intervals(self) -> str | None:
        if self.family.is_quadratic:
            return self.obstacle
        return "they are for the squared cost, and the quantile cost can give each bound instead"

    # What can be said at all

    @property
    def degrees_of_freedom(self) -> int:
        return self.weighting.observations - self.solution.rank.size

    @property
    def has_reference(self) -> bool:
        """Tell whether the first output is a class that the others are measured from."""
        return self.family.has_output_per_class and not self.penalised

    @property
    def outputs(self) -> int:
        """Count those of each target."""
        return len(self.solution.bias) // len(self.solution.cost)

    @property
    def coefficients(self) -> int:
        """Count the coefficients of each target that the data determines."""
        return self.solution.rank.size * (self.outputs - self.has_reference)

    @property
    def obstacle(self) -> str | None:
        """Say why there are no standard errors, tests or intervals, if there are none."""
        if self.solution.evidence.status != "converged":
            return "the fit has not converged"
        if self.penalised:
            return "a penalty biases the coefficients"
        if (size := self.outputs * self.units.size) > LIMITS.hessian_size:
            return (
                f"they need a Hessian, which is formed for at most {LIMITS.hessian_size:,} "
                f"coefficients, and there are {size:,}"
            )
        if self.degrees_of_freedom < 1 and not self.family.has_known_dispersion:
            return "there are no more rows than coefficients, so no degrees of freedom are left"
        return None

    @property
    def has_likelihood(self) -> bool:
        """A survey's weighted cost is not the probability of any data."""
        return not self.obstacle and self.weighting.meaning != "sampling"

    # Covariances

    @property
    def basis(self) -> Factor:
        """Return what whitens the coefficients. Beside wild rows, only the steps' own will do."""
        return cast(Factor, self.solution.typical or self.factor)

    def kind(self, robust: str) -> ErrorKind:
        """Return the kind of errors with this name, or raise if the cost has none such."""
        if ErrorKind(robust) not in self.kinds:
            kinds = " or ".join(repr(kind.name) for kind in self.kinds[1:])
            raise InputError(f"Unknown robust errors {robust!r} for this cost. Use {kinds}.")
        return ErrorKind(robust)

    def covariances(self, kind: ErrorKind) -> list[Covariance]:
        """Return each target's."""
        if kind == CLASSICAL or (kind in (HC0, HC3) and self.degrees_of_freedom > 0):
            if kind not in self._covariances:
                self._covariances[kind] = self._estimate(kind)
            return self._covariances[kind]
        if self.degrees_of_freedom < 1:  # no residual is left to go by
            return [replace(own, inner=own.inner * np.nan) for own in self.covariances(CLASSICAL)]
        if kind.inner is None:  # HC1 is HC0 with a correction, and so needs no pass of its own
            correction = self.weighting.observations / self.degrees_of_freedom
            return [replace(own, inner=own.inner * correction) for own in self.covariances(HC0)]
        (usual,) = self.covariances(CLASSICAL)
        floor = CANCELLED * np.nan_to_num(np.atleast_2d(usual.inner).diagonal().mean())
        return [replace(usual, inner=kind.inner, floor=floor)]

    def sandwiches(self, slopes: Slopes, bread: Floats, by_leverage: bool = False) -> list[Floats]:
        """Return breadᵀ (Σ s sᵀ) bread for each target's whitened scores s, in one pass.

        `by_leverage`, each score is first divided by 1 − its row's leverage, as for HC3. A last
        matrix then spans the rows of leverage 1, whose residuals say nothing.
        """
        weight = self.rows.total_weight

        def of(block: Block, whitened: Block) -> Iterator[Tensor]:
            batch = block.batch
            copies = self.weighting.copies(batch)
            room: Any = 1.0
            if by_leverage:
                squares = self.corrected(whitened.Z).square().sum(dim=1, keepdim=True)
                room = 1 - batch.weigh(squares) / (copies * weight)
                room = room.where(room >= ALONE, math.inf)
            for s in slopes(block):
                yield (s / room)[:, :, None] * (s / room / copies)[:, None] / weight
            if by_leverage:
                yield batch.weigh(room.isinf().double())[..., None]

        meats = self.outer_means(self.basis, of, self.outputs)
        return [bread.T @ meat @ bread for meat in meats]

    @autograd_on()
    @quietly
    def scores(self) -> Scores:
        """Return the first target's, for errors that need more of the rows than a fit knows."""
        slopes, bread = self._slopes_and_bread()
        P = to_numpy(self.basis.P)

        @autograd_on()
        def of(batch: Batch) -> Floats:
            block = Block(moved(batch, self.theta.device), self.units)
            s, *_ = slopes(block)
            return (to_numpy(s)[:, :, None] * to_numpy(block.Z)[:, None]).reshape(len(s), -1)

        outputs = len(bread) // P.shape[1]
        return Scores(of, np.kron(np.eye(outputs), P) @ bread / self.rows.total_weight)

    def errors(self, kind: ErrorKind) -> Floats:
        """Return the standard errors, (k, p)."""
        found = np.full(self._to_given.shape, np.nan)
        if not self.obstacle:
            found[self.has_reference :] = np.vstack([c.variances() for c in self.covariances(kind)])
        found[:, list(kind.unjudged)] = np.nan
        return np.where(self.undetermined, np.nan, np.sqrt(found) * self._to_given)

    @quietly
    def covariance(self, kind: ErrorKind) -> Floats:
        """Return a matrix for each target, in which the coefficients of classes come in turn."""
        errors = self.errors(kind)[self.has_reference :].reshape(len(self.solution.cost), -1)
        found = errors[:, :, None] * errors[:, None]
        for at, own in enumerate([] if self.obstacle else self.covariances(kind)):
            matrix = own.between(own.reported)
            spread = np.sqrt(matrix.diagonal())
            found[at] *= np.nan_to_num(matrix / spread / spread[:, None])
        return np.asarray(found)

    @property
    def _to_given(self) -> Floats:
        """Return the factors, (k, p), that take coefficients out of standard units."""
        return np.asarray(self.solution.y.scale[:, None] / self.scale)

    # Tests

    def freedom(self, kind: ErrorKind) -> int | None:
        """Return the degrees of freedom of the tests by t, or None if they are by z."""
        if self.family.tests_by_t:
            return kind.degrees_of_freedom or self.degrees_of_freedom
        return None

    @quietly
    def table(
        self, terms: list[str], estimate: Floats, kind: ErrorKind, level: float
    ) -> CoefficientTable:
        freedom = self.freedom(kind) or MANY
        return CoefficientTable.of(terms, estimate, self.errors(kind), freedom, level)

    @quietly
    def joint_tests(
        self, terms: NDArray[np.intp], estimate: Floats, kind: ErrorKind
    ) -> list[JointTest]:
        """For each target, test that these terms' coefficients are zero in all its classes."""
        contrasts = self._testable(terms)
        each = np.split((estimate / self._to_given)[self.has_reference :], len(self.solution.cost))
        walds = [math.nan] * len(each)
        if len(contrasts) and kind.can_test(contrasts) and not self.obstacle:
            walds = [
                c.wald(contrasts, e) for c, e in zip(self.covariances(kind), each, strict=True)
            ]
        restrictions = len(contrasts) * len(each[0])
        return [JointTest.of(wald, restrictions, self.freedom(kind)) for wald in walds]

    def _testable(self, terms: NDArray[np.intp]) -> Floats:
        """Return a basis, (q, p), for the combinations of these terms that the data determines.

        Testing those is the same as comparing the fit with one that lacks the terms.
        """
        _, dependent, forth, back = self.solution.rank
        chosen: Floats = (terms[:, None] == np.arange(len(dependent))).astype(float)
        if not dependent.any():
            return chosen
        of_theta = chosen.copy()
        if self.units.intercept:
            of_theta[terms == 0] = self.units.origin
        sizes = np.linalg.norm(of_theta, axis=1, keepdims=True)
        tied = of_theta[:, dependent]
        leaning = (tied @ forth[dependent] @ back[:, dependent] - tied) / sizes
        combinations, strengths, _ = np.linalg.svd(leaning)
        return np.asarray(combinations.T[(strengths > UNTIED).sum() :] @ (chosen / sizes))

    # Letting go of the rows

    def read_for_a_summary(self) -> None:
        """Take now all that the default summary will need from the rows."""
        _ = self.r2, self.means, self.vif, self.errors(CLASSICAL)
        _ = self.errors(self.weighting.usual_errors)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the rows behind, but first read them, if they are still there to read."""
        with suppress(InputError):
            self.read_for_a_summary()
            work = self.count * len(self.scale) ** 2 * len(self.solution.bias)
            if work <= LIMITS.quick_robust and self.rows.at_hand and not self.rows.shared:
                _ = list(map(self.errors, self.kinds)), self.log_likelihood
        return vars(self) | {"kept_rows": None}
