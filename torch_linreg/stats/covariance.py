"""The covariance of one target's coefficients, and the sums of row scores that estimate it.

Every kind of errors is a sandwich, bread × meat × bread. A row's score is the gradient of its
weighted cost, and the meat is Σ s sᵀ of the scores: one by one, by cluster, or over lags.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, option
from ..support.tensors import Batch, Floats

FLAT = 1e-12  # of the largest variance


@dataclass(frozen=True)
class Covariance:
    """It is (classes ⊗ reported) inner (classes ⊗ reported)ᵀ, a form that loses few digits."""

    reported: Floats  # (p, rank), from whitened coefficients to the user's, in standard units
    inner: Floats  # (k·rank, k·rank), or one number for that multiple of the identity
    classes: Floats = field(default_factory=lambda: np.ones((1, 1)))  # (m, k): the outputs shown
    lone: Floats | None = None  # (rank, rank), spanning the rows whose residuals say nothing
    floor: float = 0.0  # a whitened variance up to this is rounding

    def variances(self) -> Floats:
        """Return each coefficient's, (m, p), and NaN where there is none."""
        each = [np.kron(weights, self.reported) for weights in self.classes]
        found = np.array([(np.dot(rows, self.inner) * rows).sum(axis=1) for rows in each])
        is_known = found > self.floor * np.square(self.reported).sum(axis=1)
        return np.where(is_known & ~self._rest_on_one_row(self.reported), found, np.nan)

    def between(self, rows: Floats) -> Floats:
        """Return the covariance of these combinations of whitened coefficients, class by class."""
        whole = np.kron(self.classes, rows)
        return np.asarray(np.dot(whole, self.inner) @ whole.T)

    def wald(self, contrasts: Floats, estimates: Floats) -> float:
        """Test that q independent combinations (q, p) of the estimates (m, p) are all zero."""
        rows = contrasts @ self.reported
        values = contrasts @ estimates.T
        if not np.ndim(self.inner):  # it is the same in all directions, so no axes are needed
            effects = np.linalg.solve(np.transpose(np.linalg.qr(rows.T, mode="r")), values)
            return float(np.square(effects).sum() / self.inner) if self.inner > 0 else math.nan
        axes, triangle = np.linalg.qr(rows.T)
        covariance = self.between(axes.T)
        if not np.isfinite(covariance).all() or self._rest_on_one_row(axes.T).any():
            return math.nan
        effects = np.linalg.solve(triangle.T, values).T.ravel()
        sizes, directions = np.linalg.eigh(covariance)
        if sizes[0] <= max(FLAT * sizes[-1], self.floor):
            return math.nan
        return float(((effects @ directions) ** 2 / sizes).sum())

    def _rest_on_one_row(self, rows: Floats) -> NDArray[np.bool_]:
        shares = 0 * rows if self.lone is None else rows @ self.lone
        return np.asarray((shares * rows).sum(axis=1) > FLAT * np.square(rows).sum(axis=1))


@dataclass(frozen=True)
class ErrorKind:
    """This names a kind of standard errors. One for dependent rows brings its own covariance."""

    name: str
    about: str = ""  # for a summary, if the name does not say it all
    degrees_of_freedom: int | None = None  # if not those of the residuals
    unjudged: tuple[int, ...] = ()  # the places of the terms to which it can give no error
    inner: Floats | None = field(default=None, compare=False)  # of the whitened coefficients

    @property
    def allows_dependence(self) -> bool:
        return self.inner is not None

    def can_test(self, contrasts: Floats) -> bool:
        """With as many restrictions as degrees of freedom, their covariance is all but singular."""
        too_many = len(contrasts) >= max(self.degrees_of_freedom or math.inf, 2)
        return not too_many and not contrasts[:, list(self.unjudged)].any()


CLASSICAL, HC0, HC1, HC3 = map(ErrorKind, ["classical", "HC0", "HC1", "HC3"])


class Scores(NamedTuple):
    """The scores say how each row pulls on one target's coefficients."""

    of: Callable[[Batch], Floats]  # (n, k·p), the gradient of each row's weighted cost
    to_moves: Floats  # (k·p, k·rank), from gradients to moves of the whitened coefficients


class Clusters(NamedTuple):
    """These are scores added up by cluster; or with two columns, by each pair of values."""

    keys: NDArray[np.int64]  # (groups, 1 or 2)
    sums: Floats

    @staticmethod
    def of(keys: NDArray[np.int64], scores: Floats) -> "Clusters":
        from scipy.sparse import csr_array

        order = np.lexsort(keys.T)
        starts = np.flatnonzero(np.r_[True, np.diff(keys[order], axis=0).any(axis=1)])
        members = csr_array((np.ones(len(keys)), order, np.r_[starts, len(keys)]))
        return Clusters(keys[order[starts]], members @ scores)

    def merge(self, other: "Clusters") -> "Clusters":
        return Clusters.of(np.r_[self.keys, other.keys], np.r_[self.sums, other.sums])

    def covariance(self, to_moves: Floats) -> tuple[Floats, list[int]]:
        """Return that of the whitened coefficients, and how many clusters each column has.

        Two columns give the sum of their covariances, less that of their pairs.
        """
        each = [Clusters.of(column[:, None], self.sums).sums for column in self.keys.T]
        if min(map(len, each)) < 2:
            raise InputError(
                f"All the rows used are in one cluster. Give {option('cluster')} a column that "
                "varies."
            )

        def of(sums: Floats) -> Floats:
            moves = sums @ to_moves
            return np.asarray(moves.T @ moves * len(sums) / (len(sums) - 1))

        found = of(each[0]) if len(each) == 1 else of(each[0]) + of(each[1]) - of(self.sums)
        return found, list(map(len, each))


Ends: TypeAlias = tuple[Floats, Floats]  # the first and the last rows, as many as there are lags


class Windows(NamedTuple):
    """This is Σ (1 − |i − j| / (lags + 1)) aᵢ aⱼᵀ over the rows within `lags` of each other.

    A file's batches come in order. Files may not, so their ends are kept until all are there.
    """

    lags: int
    total: Floats
    ends: dict[int, Ends]  # by file

    @staticmethod
    def of(rows: Floats, lags: int, file: int) -> "Windows":
        return Windows(lags, _bartlett(rows, lags), {file: _ends(rows, rows, lags)})

    def merge(self, later: "Windows") -> "Windows":
        lags = self.lags
        total = self.total + later.total
        ends = self.ends | later.ends
        for file in self.ends.keys() & later.ends.keys():
            head, before = self.ends[file]
            after, tail = later.ends[file]
            total += _bartlett(np.r_[before, after], lags)
            total -= _bartlett(before, lags) + _bartlett(after, lags)
            ends[file] = _ends(np.r_[head, after], np.r_[before, tail], lags)
        return Windows(lags, total, ends)

    def joined(self) -> tuple[Floats, Ends]:
        """Return the total and the ends of the files as one table."""
        files = (Windows(self.lags, np.zeros(()), {0: self.ends[at]}) for at in sorted(self.ends))
        whole = reduce(Windows.merge, files, self._replace(ends={}))
        return whole.total, whole.ends[0]


def _ends(first: Floats, last: Floats, lags: int) -> Ends:
    return first[:lags].copy(), last[max(len(last) - lags, 0) :].copy()


def _bartlett(rows: Floats, lags: int) -> Floats:
    """Two rows share as many windows of lags + 1 rows as Bartlett's weight asks for."""
    running = np.pad(rows, ((lags + 1, lags), (0, 0))).cumsum(axis=0)
    sums = running[lags + 1 :] - running[: -lags - 1]
    return np.asarray(sums.T @ sums / (lags + 1))
