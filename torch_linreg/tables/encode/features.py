"""Define the kinds of feature, which turn a table's variables into columns of X.

The rules for when two spellings are one level are here too, since prediction needs them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...support.tensors import Floats, quietly
from ..cells.profile import Profile
from ..cells.values import IS_MISSING, Labels, Style
from ..table import match_key, tidy

MISSING = "(missing)"
# What pandas.read_csv turns into a null, besides a blank.
PANDAS_NULLS = {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None"}
SHORT_WORDS = {"no", "on", "off", "ok", "na", "n/a"}


@dataclass(frozen=True)
class Numeric:
    """A numeric feature has a term for each power of its variable."""

    name: str  # of a column, or of arithmetic on some
    degree: int
    fill: list[float] | None  # for each power, the mean that stands in for a missing value
    indicator: bool  # whether a further term marks the missing values
    centre: float = 0.0  # subtracted before the second and higher powers are taken
    complement: bool = False  # whether a comparison has a last term for the rows that fail it

    @property
    def terms(self) -> list[str]:
        shift = f"{-self.centre:+}".removesuffix(".0")
        base = f"({self.name}{shift})" if self.centre else self.name
        powers = [f"{base}^{power}" for power in range(2, self.degree + 1)]
        terms = [self.name, *powers]
        if self.indicator:
            terms.append(f"{self.name}={MISSING}")
        if self.complement:
            terms.append(f"not {self.name}")
        return terms

    @property
    def width(self) -> int:
        return self.degree + int(self.indicator) + int(self.complement)

    def encode(self, values: Floats, out: Floats) -> None:
        out[:, 0] = values
        with np.errstate(over="ignore"):
            for power in range(2, self.degree + 1):
                out[:, power - 1] = (values - self.centre) ** power
        if self.fill is not None:
            missing = np.isnan(values)
            out[missing, : self.degree] = self.fill
            if self.indicator:
                out[:, self.degree] = missing
        if self.complement:
            out[:, -1] = 1 - out[:, 0]


@dataclass(frozen=True)
class Spline:
    """A spline has a term for each B-spline but the first, and extrapolates its end polynomials."""

    name: str
    knots: list[float]  # the least and the most fitted value, with the inner knots between
    degree: int
    fill: float | None  # the mean, which stands in for a missing value
    indicator: bool

    @property
    def terms(self) -> list[str]:
        curves = [f"{self.name}[{at}]" for at in range(1, len(self.knots) + self.degree - 1)]
        return [*curves, f"{self.name}={MISSING}"] if self.indicator else curves

    @property
    def width(self) -> int:
        return len(self.terms)

    def encode(self, values: Floats, out: Floats) -> None:
        from scipy.interpolate import BSpline

        missing = np.isnan(values)
        if self.fill is not None:
            values = np.where(missing, self.fill, values)
        size = len(self.knots) + self.degree - 2
        knots = np.pad(self.knots, self.degree, "edge")
        curves = BSpline(knots, np.eye(size + 1)[:, 1:], self.degree)
        out[:, :size] = curves(values)
        if self.indicator:
            out[:, size] = missing


@dataclass(frozen=True)
class Categorical:
    """A categorical feature has an indicator term for each level but the reference."""

    name: str
    levels: list[str]  # as most often spelled: any chosen reference, then declared or sorted order
    shares: list[float]  # of the fitted rows
    reference: bool  # whether the first level goes without a term
    verbatim: bool = False  # whether codes that differ in case are different levels
    counts: Sequence[int] = ()  # the fitted rows of each level
    # "drop" if a missing value gets no prediction, and "fill" if it is the level (missing).
    # With None, only a blank is missing, and it is that level.
    missing: str | None = None

    @property
    def first_term(self) -> int:
        """Return the position of the first level that has a term."""
        return 1 if self.reference else 0

    @property
    def terms(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.levels[self.first_term :]]

    @property
    def width(self) -> int:
        return len(self.levels) - self.first_term

    @cached_property
    def _alike(self) -> dict[str, dict[str, int]]:
        """Return each level's position, under its key and then its spelling."""
        alike = defaultdict[str, dict[str, int]](dict)
        for position, level in enumerate(self.levels):
            alike[level_key(level)][level] = position
        return dict(alike)

    def position(self, spelling: str) -> int:
        alike = self._alike.get(level_key(spelling), {})
        for exact in (spelling or MISSING, tidy(spelling)):
            if exact in alike:
                return alike[exact]
        if len(alike) == 1 and not (self.verbatim and case_may_matter([spelling, *alike])):
            return min(alike.values())
        # The fitted table may have been through pandas, which made such a cell a blank.
        if spelling in PANDAS_NULLS or (spelling and self.missing and is_na_mark(spelling)):
            return self.position("")
        return -1

    def positions(self, labels: Labels) -> NDArray[np.int64]:
        """Return each row's level, or -1 for one that the fit never saw."""
        known = list(map(self.position, labels.spellings))
        return np.array(known, dtype=np.int64)[labels.indices]

    def encode(self, labels: Labels, out: Floats) -> None:
        """Write the indicators. An unseen level gets the shares, and so the mean of the effects."""
        positions = self.positions(labels)
        marked = np.flatnonzero(positions >= self.first_term)
        out[marked, positions[marked] - self.first_term] = 1
        out[positions < 0] = self.shares[self.first_term :]
        if self.missing == "drop" and (positions < 0).any():
            out[(positions < 0) & labels.where(is_na_mark)] = np.nan


Factor: TypeAlias = Numeric | Spline | Categorical


@dataclass(frozen=True)
class Product:
    """A product is an interaction: each term of one factor times each term of the next."""

    factors: list[Factor]

    @property
    def name(self) -> str:
        return ":".join(factor.name for factor in self.factors)

    @property
    def terms(self) -> list[str]:
        return list(map(":".join, product(*(factor.terms for factor in self.factors))))

    @property
    def width(self) -> int:
        return math.prod(factor.width for factor in self.factors)


Feature: TypeAlias = Factor | Product


def factors_of(features: Iterable[Feature]) -> list[Factor]:
    return [one for f in features for one in (f.factors if isinstance(f, Product) else [f])]


def encode(
    features: Sequence[Feature], numbers: dict[str, Floats], labels: dict[str, Labels], X: Floats
) -> None:
    """Write one batch into X, which holds zeros. A missing number that is not filled is NaN."""
    for feature, end in zip(features, accumulate(f.width for f in features), strict=True):
        out = X[:, end - feature.width : end]
        if isinstance(feature, Product):
            out[:] = _multiplied(feature, numbers, labels, len(X))
        elif isinstance(feature, Categorical):
            feature.encode(labels[feature.name], out)
        else:
            feature.encode(numbers[feature.name], out)


@quietly
def _multiplied(
    feature: Product, numbers: dict[str, Floats], labels: dict[str, Labels], rows: int
) -> Floats:
    found = np.ones((1, rows))
    for factor in feature.factors:
        own = np.zeros((rows, factor.width), order="F")
        encode([factor], numbers, labels, own)
        found = (found[:, None] * own.T).reshape(len(found) * factor.width, rows)
    return found.T


@dataclass(frozen=True)
class Input:
    """An input is a column of numbers or dates that some feature needs."""

    name: str
    kind: str  # "number" or "date"
    style: str | None  # how the fitted table wrote it, if that showed
    unit: str  # and in what unit: see Profile.unit
    bounds: list[float]  # round ones, that hold its numbers; none if they are not known


class SelectedColumn(NamedTuple):
    """This is a column that is to become a feature, with all that is known of it so far."""

    source: str
    name: str
    profile: Profile
    style: Style | None  # None for text
    asked_for: bool  # by name
    is_code: bool  # by the option `categorical`
    missing: str | None = None  # of levels: see Categorical

    def is_missing(self, spelling: str) -> bool:
        """Return whether a cell is missing. Among text, NA and None may be levels."""
        return is_na_mark(spelling) if self.profile.only_values else _is_blank(spelling)


def level_key(spelling: str) -> str:
    """Return a key that ignores case, and is the same for 020, 20 and 20.0 as a spreadsheet is."""
    key = match_key(spelling) or MISSING
    whole = re.fullmatch(r"(-?)0*(\d+)(\.0)?", key)
    return whole[1] + whole[2] if whole else key


def _is_blank(spelling: str) -> bool:
    return level_key(spelling) == MISSING


def is_na_mark(spelling: str) -> bool:
    """Return whether a cell would be missing in a column of numbers, as a blank, NA or ? is."""
    return _is_blank(spelling) or bool(IS_MISSING.fullmatch(spelling))


def case_may_matter(spellings: Collection[str]) -> bool:
    """Return whether spellings of one key differ in case, but not within a word.

    That is true of AA and Aa, and of Type A and Type a.
    """
    differing = _differing(spellings)
    return bool(differing) and not any(map(_is_a_word, differing))


def case_is_careless(spellings: Collection[str]) -> bool:
    """Return whether spellings differ in the case of a word, or of a quantity within a phrase.

    That is true of Leeds and LEEDS, and of 90Nm at 3500 and 90nm at 3500.
    """
    in_phrase = " " in tidy(min(spellings))
    return any(
        _is_a_word(cases) or (in_phrase and min(cases)[0].isdigit())
        for cases in _differing(spellings)
    )


def _differing(spellings: Collection[str]) -> list[set[str]]:
    """Return the ways in which each word is written, where those differ in case."""
    words = map(set, zip(*(tidy(spelling).split() for spelling in spellings), strict=False))
    return [cases for cases in words if len(cases) > len(set(map(str.casefold, cases)))]


def _is_a_word(cases: set[str]) -> bool:
    folded = min(cases).casefold()
    spelled_out = any(len(set(run)) > 2 for run in re.findall(r"[^\W\d_]+", folded))
    like_a_code = re.search(r"\d", folded) or re.fullmatch(r"(?:(.)\1\W?)+", folded)  # aabbcc
    unusual = [word for word in cases if word not in (word.lower(), word.upper(), word.title())]
    return folded in SHORT_WORDS or (spelled_out and not like_a_code and len(unusual) < 2)


def zeros_may_matter(spellings: Collection[str]) -> bool:
    """Return whether spellings of one key differ in leading zeros, as 01 and 1 do."""
    return len({s.removesuffix(".0") for s in spellings if re.fullmatch(r"-?[\d.]+", s)}) > 1
