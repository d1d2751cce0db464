"""A fit's standard errors and tests under any cost, and what each cost must supply for them."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..rows.source import at_hand
from ..support.limits import LIMITS
from ..support.tensors import Floats, quietly
from .collinearity import Collinearity
from .columns import ColumnSums
from .factored import Factored
from .intervals import CoefficientTable, Uncertainty
from .joint import JointTest, testable
from .residuals import Residuals
from .sandwiches import Scores
from .weights import Weighting

Robust: TypeAlias = Literal["classical", "HC0", "HC1", "HC3"] | None  # None for the fit's own

CANCELLED = 1e-16  # of the usual variance: what is left where scores add up to zero
MANY = 1e12  # degrees of freedom, at which t is normal


@dataclass(frozen=True)
class ErrorKind:
    name: str
    about: str = ""  # for a summary, if the name does not say it all
    degrees_of_freedom: int | None = None  # if not those of the residuals
    allows_dependence: bool = False
    unjudged: tuple[int, ...] = ()  # the places of the terms to which it can give no error

    def can_test(self, contrasts: Floats) -> bool:
        """With as many restrictions as degrees of freedom, their covariance is all but singular."""
        too_many = len(contrasts) >= max(self.degrees_of_freedom or math.inf, 2)
        return not too_many and not contrasts[:, list(self.unjudged)].any()


CLASSICAL, HC0, HC1, HC3 = map(ErrorKind, ["classical", "HC0", "HC1", "HC3"])


class Variances(Collinearity, ABC):
    """Arrays here are in the user's units, with a first axis of targets, and NaN for no meaning."""

    kinds: tuple[ErrorKind, ...] = CLASSICAL, HC0, HC1
    is_normal = False  # whether the tests are by z, and not by t
    knows_its_variance = False  # whether the errors need no residuals, as under a likelihood
    has_reference = False  # whether the first output is a class that the others are measured from

    def __init__(self, sums: ColumnSums, weighting: Weighting) -> None:
        super().__init__(sums)
        rows = sums.rows
        self.converged = sums.solution.evidence.status == "converged"
        self.weighting = weighting
        self.observations = weighting.observations
        self.degrees_of_freedom = self.observations - self.rank
        self.chosen = HC0 if weighting.meaning == "sampling" else CLASSICAL
        self._factored = dict[ErrorKind, list[Factored]]()
        work = self.count * len(self.scale) ** 2 * len(self.units.y_scale)
        self._robust_is_quick = not rows.shared and at_hand(rows) and work <= LIMITS.quick_robust
        if rows.shared:  # all ranks must take part in a pass, and only one may ask later
            self._read_for_the_summary()

    def __getstate__(self) -> dict[str, Any]:
        """The rows are left behind, so they are read first, if they are still there to read."""
        with suppress(InputError):
            self._read_for_the_summary()
            if self._robust_is_quick and not self.obstacle:
                _ = [self.factored(kind) for kind in self.kinds], self.log_likelihood
        return vars(self)

    def _read_for_the_summary(self) -> None:
        self._read_rows()
        if self.chosen != CLASSICAL and not self.obstacle:
            self.factored(self.chosen)

    @abstractmethod
    def _read_rows(self) -> None:
        """Take now all that the classical statistics will need from the rows."""

    @abstractmethod
    def _factor(self, kind: ErrorKind) -> list[Factored]:
        """The covariance of each target."""

    @abstractmethod
    def row_scores(self) -> Scores:
        """Of the first target, for errors that need to know more of the rows than a fit does."""

    @abstractmethod
    def residuals(self, at: int) -> Residuals | None:
        """Of one target, unless it has several outputs."""

    @property
    def exact(self) -> NDArray[np.bool_]:
        """For each target of squares, whether the residuals are nothing but rounding."""
        return np.zeros(len(self.units.y_scale), dtype=bool)

    @property
    @abstractmethod
    def r2(self) -> Floats: ...

    @property
    @abstractmethod
    def measures(self) -> dict[str, Floats]: ...

    @property
    @abstractmethod
    def log_likelihood(self) -> Floats: ...

    @property
    def adjusted_r2(self) -> Floats:
        return np.full(len(self.units.y_scale), np.nan)

    @property
    def residual_sd(self) -> Floats:
        return np.full(len(self.units.y_scale), np.nan)

    @property
    def uncertainty(self) -> Uncertainty | None:
        return None

    @property
    def why_no_intervals(self) -> str | None:
        return "they are for the squared cost, and the quantile cost can give each bound instead"

    def kind(self, robust: Robust) -> ErrorKind:
        if robust is None:
            return self.chosen
        if ErrorKind(robust) not in self.kinds:
            kinds = " or ".join(repr(kind.name) for kind in self.kinds[1:])
            raise InputError(f"Unknown robust errors {robust!r} for this cost. Use {kinds}.")
        return ErrorKind(robust)

    def factored(self, kind: ErrorKind) -> list[Factored]:
        if kind != CLASSICAL and self.degrees_of_freedom < 1:  # no residual is left to go by
            return [replace(own, inner=own.inner * np.nan) for own in self.factored(CLASSICAL)]
        if kind == HC1:  # HC0 with a correction, and so no pass of its own
            correction = self.observations / self.degrees_of_freedom
            return [replace(own, inner=own.inner * correction) for own in self.factored(HC0)]
        if kind not in self._factored:
            self._factored[kind] = self._factor(kind)
        return self._factored[kind]

    @property
    def has_likelihood(self) -> bool:
        """A survey's weighted cost is not the probability of any data."""
        return not self.obstacle and self.weighting.meaning != "sampling"

    @property
    def can_test(self) -> bool:
        return not self.obstacle and not self.exact.all()

    def choose(self, kind: ErrorKind, inner: Floats) -> None:
        """Make these the fit's own errors, from the covariance of its whitened coefficients."""
        (usual,) = self.factored(CLASSICAL)
        floor = CANCELLED * np.nan_to_num(np.atleast_2d(usual.inner).diagonal().mean())
        self.chosen = kind
        self._factored[kind] = [replace(usual, inner=inner, floor=floor)]

    def of_each_target(self) -> list[Residuals | None]:
        """For a later reading of the fit's own rows."""
        if self.sums.rows.shared:
            raise InputError("Ranks exchange no figures of single rows. Fit in one process.")
        return list(map(self.residuals, range(len(self.sums.solution.cost))))

    def errors(self, kind: ErrorKind) -> Floats:
        """The standard errors, (k, p)."""
        found = np.full(self._to_given.shape, np.nan)
        if not self.obstacle:
            found[self.has_reference :] = np.vstack([f.variances() for f in self.factored(kind)])
        found[:, list(kind.unjudged)] = np.nan
        return np.where(self.undetermined, np.nan, np.sqrt(found) * self._to_given)

    @quietly
    def covariance(self, kind: ErrorKind) -> Floats:
        """For each target, between its coefficients. Those of classes come class by class."""
        errors = self.errors(kind)[self.has_reference :].reshape(len(self.sums.solution.cost), -1)
        found = errors[:, :, None] * errors[:, None]
        for own, factored in zip(found, () if self.obstacle else self.factored(kind), strict=False):
            matrix = factored.matrix()
            spread = np.sqrt(matrix.diagonal())
            own *= np.nan_to_num(matrix / spread / spread[:, None])
        return np.asarray(found)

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
        """For each target, that these terms' coefficients are zero in all its classes."""
        contrasts = testable(self.sums.solution, terms)
        targets = len(self.sums.solution.cost)
        each = np.split((estimate / self._to_given)[self.has_reference :], targets)
        walds = [math.nan] * targets
        if len(contrasts) and kind.can_test(contrasts) and not self.obstacle:
            pairs = zip(self.factored(kind), each, strict=True)
            walds = [factored.wald(contrasts, own) for factored, own in pairs]
        restrictions = len(contrasts) * len(each[0])
        return [JointTest.of(wald, restrictions, self.freedom(kind)) for wald in walds]

    def freedom(self, kind: ErrorKind) -> int | None:
        """Of the tests by t. None if they are by z."""
        return None if self.is_normal else kind.degrees_of_freedom or self.degrees_of_freedom

    @property
    def _to_given(self) -> Floats:
        """(k, p), from coefficients in standard units."""
        return np.asarray(self.units.y_scale[:, None] / self.scale)

    @property
    def coefficients(self) -> int:
        """How many the data determines, for each target."""
        outputs = len(self.units.y_scale) // len(self.sums.solution.cost)
        return self.rank * (outputs - self.has_reference)

    @property
    def aic(self) -> Floats:
        return 2 * self.coefficients - 2 * self.log_likelihood

    @property
    def bic(self) -> Floats:
        return math.log(self.observations) * self.coefficients - 2 * self.log_likelihood

    @property
    def obstacle(self) -> str | None:
        """Why there are no standard errors, tests or intervals, if there are none."""
        if not self.converged:
            return "the fit has not converged"
        if self.penalised:
            return "a penalty biases the coefficients"
        if self.degrees_of_freedom < 1 and not self.knows_its_variance:
            return "there are no more rows than coefficients, so no degrees of freedom are left"
        return None
