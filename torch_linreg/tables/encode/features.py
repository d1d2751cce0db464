"""How one column of a table becomes columns of X."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...support.tensors import Floats
from ..cells.profile import Profile
from ..cells.values import Labels, Style
from ..read.table import tidy
from .spellings import MISSING, NULLED, case_may_matter, level_key


class Candidate(NamedTuple):
    """A column that is to become a feature, with all that is known of it so far."""

    source: str
    name: str
    profile: Profile
    style: Style | None  # None for text
    asked_for: bool  # by name
    is_code: bool  # by the option `categorical`


@dataclass(frozen=True)
class Numeric:
    name: str
    kind: str  # "number" or "date"
    style: str | None  # how the fitted table wrote it, if that showed
    unit: str  # and in what unit: see Profile.unit
    degree: int
    fill: list[float] | None  # for each power, the mean that stands in for a missing value
    indicator: bool  # whether a last term marks the missing values
    centre: float = 0.0  # subtracted before the second and higher powers are taken

    @property
    def terms(self) -> list[str]:
        shift = f"{-self.centre:+}".removesuffix(".0")
        base = f"({self.name}{shift})" if self.centre else self.name
        powers = [f"{base}^{power}" for power in range(2, self.degree + 1)]
        return [self.name, *powers] + [f"{self.name}={MISSING}"] * self.indicator

    def encode(self, values: Floats, out: Floats) -> None:
        out[:, 0] = values
        with np.errstate(over="ignore"):
            for power in range(2, self.degree + 1):
                out[:, power - 1] = (values - self.centre) ** power
        if self.fill is not None:
            missing = np.isnan(values)
            out[missing, : self.degree] = self.fill
            out[:, self.degree :] = missing[:, None]


@dataclass(frozen=True)
class Categorical:
    name: str
    levels: list[str]  # in declared or sorted order, as most often spelled
    shares: list[float]  # of the fitted rows
    reference: bool  # whether the first level goes without a term
    verbatim: bool = False  # whether codes that differ in case are different levels

    @property
    def terms(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.levels[self.reference :]]

    @cached_property
    def _alike(self) -> dict[str, dict[str, int]]:
        """Each level's position, under its key and then its spelling."""
        alike = defaultdict[str, dict[str, int]](dict)
        for position, level in enumerate(self.levels):
            alike[level_key(level)][level] = position
        return dict(alike)

    def _position(self, spelling: str) -> int:
        alike = self._alike.get(level_key(spelling), {})
        for exact in (spelling or MISSING, tidy(spelling)):
            if exact in alike:
                return alike[exact]
        if len(alike) == 1 and not (self.verbatim and case_may_matter([spelling, *alike])):
            return min(alike.values())
        # The fitted table may have been through pandas, which made such a cell a blank.
        return self._position("") if spelling in NULLED else -1

    def positions(self, labels: Labels) -> NDArray[np.int64]:
        """Each row's level; -1 for one that the fit never saw."""
        known = list(map(self._position, labels.spellings))
        return np.array(known, dtype=np.int64)[labels.indices]

    def encode(self, labels: Labels, out: Floats) -> None:
        """An unseen level is a blend of the known ones, and so gets the mean of their effects."""
        positions = self.positions(labels)
        marked = np.flatnonzero(positions >= self.reference)
        out[marked, positions[marked] - self.reference] = 1
        out[positions < 0] = self.shares[self.reference :]


Feature: TypeAlias = Numeric | Categorical


def encode(
    features: list[Feature], numbers: dict[str, Floats], labels: dict[str, Labels], X: Floats
) -> None:
    """Write one batch into X, which holds zeros. A missing number that is not filled is NaN."""
    widths = [len(feature.terms) for feature in features]
    for feature, end, width in zip(features, accumulate(widths), widths, strict=True):
        if isinstance(feature, Numeric):
            feature.encode(numbers[feature.name], X[:, end - width : end])
        else:
            feature.encode(labels[feature.name], X[:, end - width : end])
