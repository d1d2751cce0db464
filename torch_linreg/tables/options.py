"""Define the keywords of `fit_table`.

The command makes a flag of each, with the help and the placeholder that are given here.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal, TypeAlias

from ..errors import InputError, bad_option, option, require_choice, require_count

Names: TypeAlias = Sequence[str] | str
Values: TypeAlias = Names  # in Python, numbers too
Flexible: TypeAlias = Any  # text on the command line, and in Python also a number or a function

MAX_DEGREE = 20
USUAL_HOLDOUT = 0.2


@dataclass(frozen=True)
class ReadOptions:
    """These options override what is otherwise worked out from the file."""

    sheet: Annotated[str | None, "The workbook's sheet.", "NAME"] = None
    encoding: Annotated[str | None, "Such as utf-8 or cp1250.", "NAME"] = None
    delimiter: Annotated[str | None, "One character, or tab or space.", "CHAR"] = None
    decimal: Annotated[Literal["point", "comma"] | None, "The decimal mark."] = None
    dates: Annotated[Literal["day-first", "month-first"] | None, "For 01/02/2024."] = None
    header: Annotated[bool | None, "Whether the first row is names; else 1, 2, …"] = None
    na: Annotated[
        Values, "A value that marks a gap; COL=VALUE for one column. May be repeated.", "VALUE"
    ] = ()
    not_na: Annotated[
        Values, "A value that is real, though it looks like a code for a gap.", "VALUE"
    ] = ()
    skip_rows: Annotated[int | None, "Lines above the header.", "N"] = None
    skip_footer: Annotated[int | None, "Rows below the data, such as totals.", "N"] = None

    def __post_init__(self) -> None:
        require_choice(self.decimal, "decimal", "point", "comma")
        require_choice(self.dates, "dates", "day-first", "month-first")
        if self.header is not None and not isinstance(self.header, bool):
            advice = f"Use True or False; {option('skip_rows')} says on which line it is"
            raise bad_option("header", repr(self.header), advice)
        for name in "na", "not_na":
            object.__setattr__(self, name, _as_texts(name, getattr(self, name)))
        require_count(self.skip_rows or 0, "skip_rows", least=0)
        require_count(self.skip_footer or 0, "skip_footer", least=0)


@dataclass(frozen=True)
class Recipe:
    """A recipe says which columns and rows are used, what is minimised, and how it is checked."""

    formula: Annotated[str | None, "In place of --target: log(y) ~ a + C(b) * c.", "TEXT"] = None
    features: Annotated[Names, "Use only these: a,b,c.", "COLS"] = ()
    drop: Annotated[Names, "Leave these out.", "COLS"] = ()
    categorical: Annotated[Names, "Numbers that are codes.", "COLS"] = ()
    spellings: Annotated[
        Literal["keep", "merge"] | None, "Whether AA and Aa, or 01 and 1, are two levels or one."
    ] = None
    degree: Annotated[int, "Add powers of each number up to this.", "N"] = 1
    intercept: Annotated[bool, "Whether there is a constant term."] = True
    cost: Annotated[
        Flexible, "squares, logistic, softmax, poisson, huber or quantile:Q.", "NAME"
    ] = "squares"
    l1: Annotated[Flexible, "Lasso penalty on standardised columns, or cv.", "X"] = 0.0
    l2: Annotated[Flexible, "Ridge penalty on standardised columns, or cv.", "X"] = 0.0
    folds: Annotated[Flexible, "For cv: how many, or the column that names them.", "N|COL"] = 5
    weights: Annotated[str | None, "The column of row weights.", "COL"] = None
    weights_are: Annotated[
        Literal["counts", "sampling", "precision"] | None, "What they stand for, for the errors."
    ] = None
    missing: Annotated[
        Literal["drop", "fill"] | None, "Drop rows with any gap, or fill in the mean and mark it."
    ] = None
    holdout: Annotated[float, "Share of rows to test on, not fit.", "SHARE"] = 0.0
    holdout_by: Annotated[
        str | None, "Hold out the latest rows of a date or number, or whole groups of text.", "COL"
    ] = None
    robust: Annotated[
        Literal["HC0", "HC1", "HC3"] | None, "Errors that allow unequal variances."
    ] = None
    cluster: Annotated[
        Names, "Errors for rows that come in groups: one column or two.", "COLS"
    ] = ()
    hac: Annotated[
        int | None, "Errors for a series, whose rows are alike this far apart.", "LAGS"
    ] = None
    time: Annotated[
        str | None, "The dates or numbers that order the rows, for --hac and the folds.", "COL"
    ] = None
    seed: Annotated[int, "For shuffling, the holdout and the folds.", "N"] = 0

    def __post_init__(self) -> None:
        require_choice(self.missing, "missing", "drop", "fill")
        require_choice(self.spellings, "spellings", "keep", "merge")
        require_choice(self.weights_are, "weights_are", "counts", "sampling", "precision")
        if self.weights_are and self.weights is None:
            raise bad_option(
                "weights_are", self.weights_are, f"Name their column in {option('weights')}"
            )
        require_count(self.degree, "degree")
        require_count(self.seed, "seed", least=0)
        if self.degree > MAX_DEGREE:
            advice = f"Use {MAX_DEGREE} or less"
            raise bad_option("degree", f"{self.degree}, over the limit", advice)
        for name in "l1", "l2":
            object.__setattr__(self, name, _penalty(name, getattr(self, name)))
        if not isinstance(self.folds, str) or self.folds.isdecimal():
            count = int(self.folds) if isinstance(self.folds, str) else self.folds
            require_count(count, "folds", least=2)
            object.__setattr__(self, "folds", count)
        elif not self.cross_validates:
            raise bad_option(
                "folds",
                repr(self.folds),
                f"It is for {option('l2', 'cv')} or {option('l1', 'cv')}: add one",
            )
        if not 0 <= self.holdout < 1:
            raise bad_option("holdout", self.holdout, "Use a share below 1, such as 0.2")
        if self.holdout_by is not None:
            object.__setattr__(self, "holdout_by", str(self.holdout_by))
            object.__setattr__(self, "holdout", self.holdout or USUAL_HOLDOUT)
        if self.time is not None:
            if not isinstance(self.time, str | int) or isinstance(self.time, bool):
                raise bad_option("time", "not a name", "Give the name of a column")
            object.__setattr__(self, "time", str(self.time))
        require_choice(self.robust, "robust", "HC0", "HC1", "HC3")
        require_count(self.hac or 0, "hac", least=0)
        if isinstance(self.hac, bool):
            raise bad_option("hac", self.hac, "Give a number of lags, or leave it out")
        if self.cluster is None or isinstance(self.cluster, int):
            object.__setattr__(self, "cluster", () if self.cluster is None else str(self.cluster))
        if not isinstance(self.cluster, Sequence):
            raise bad_option("cluster", "not a name", "Give the name of a column, or a list of two")
        kinds_of_error = [bool(self.robust), bool(self.cluster), self.hac is not None]
        if kinds_of_error.count(True) > 1:
            raise InputError(
                f"Give one of {option('robust')}, {option('cluster')} and {option('hac')}. The "
                "last two allow unequal variances as well."
            )
        if self.formula is not None and (self.features or self.degree > 1):
            raise InputError(
                f"A formula chooses the terms itself. Leave out {option('features')} and "
                f"{option('degree')}, and write a power as I(x**2)."
            )

    @property
    def cross_validates(self) -> bool:
        return "cv" in (self.l1, self.l2)


def scope_of(entry: str) -> tuple[str | None, str]:
    """Split an entry of `na` or `not_na` into its column, if it names one, and its value."""
    name, sign, value = entry.partition("=")
    return (name, value.strip()) if name and sign else (None, entry.strip())


def _as_texts(name: str, given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    values = [given] if isinstance(given, str | Real) else given
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise bad_option(name, repr(given), "Give a value or a list, with 'age=-99' for one column")
    return tuple(map(str, values))


def _penalty(name: str, given: Any) -> float | str:
    if isinstance(given, str) and given == "cv":
        return given
    with suppress(TypeError, ValueError):
        given = float(given)
        if 0 <= given < math.inf:
            return float(given)
    raise bad_option(name, repr(given), "Use zero or a positive number, or cv")
