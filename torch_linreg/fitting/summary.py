"""A fit in words: its table for a terminal or a notebook, and the notes on its numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import compress

import numpy as np

from ..errors import option
from ..families import Family, LikelihoodFamily
from ..solver.tuning.path import Path
from ..stats.covariance import CLASSICAL, ErrorKind
from ..stats.intervals import CoefficientTable
from ..stats.statistics import Statistics
from ..stats.weights import MEANINGS, WeightsAre
from ..support.tensors import Floats, quietly
from ..support.text import (
    NO_NUMBER,
    Grid,
    as_latex,
    as_markdown,
    counted,
    listed,
    number,
    p_value,
    printable,
    prints_anywhere,
)

OVERDISPERSED = 2  # times the variance that the cost assumes


@prints_anywhere
@dataclass(frozen=True, repr=False)
class Summary:
    grids: list[Grid]  # one per target
    status: str
    notes: list[str]
    table: CoefficientTable  # the numbers behind the grids

    def to_markdown(self) -> str:
        return as_markdown(self.grids, [self.status, *self.notes])

    def to_latex(self) -> str:
        return as_latex(self.grids, [self.status, *self.notes])

    def __repr__(self) -> str:
        lines = "\n".join(map(printable, [self.status, *self.notes]))
        return "\n\n".join(map(str, self.grids)) + "\n" + lines

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{escape(line)}</p>" for line in [self.status, *self.notes])
        grids = "".join(grid.html() for grid in self.grids)
        # These classes stop a notebook from typesetting the text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{grids}{paragraphs}</div>'


@dataclass(frozen=True)
class Penalties:
    """These are a fit's penalties: as they were given, or as cross-validation chose them."""

    l1: Floats  # (targets,), or (targets, d) if it was given by column
    l2: Floats
    path: Path | None
    standardised: bool
    folds: str  # how they were made, in words

    def describe(self, at: int, coef: Floats) -> str:
        """Describe one target's, or return nothing if it has none."""
        sizes = [
            f"{name} by column" if value.ndim else f"{name} = {value:.6g}"
            for name, value in (("l1", self.l1[at]), ("l2", self.l2[at]))
            if value.any()
        ]
        if not sizes:
            return ""
        columns = "standardised columns" if self.standardised else "raw columns, in their own units"
        text = f"{' and '.join(sizes)}, on {columns}."
        if self.l1[at].any():
            text += f" It leaves {np.count_nonzero(coef):,} of {coef.size:,} coefficients nonzero."
        if path := self.path:
            error = np.nanmin(path.error[at])
            text += f"\nChosen by {path.folds}-fold cross-validation: {path.measure} {error:.6g}."
            text += f"\nThe folds are {self.folds}."
        return text


def status_line(outcome: str, steps: int, device: object, rows: int) -> str:
    return f"{outcome} after {counted(steps, 'step')} on {device}, using {rows:,} rows."


# The table


def grids_of(
    table: CoefficientTable,
    statistics: Statistics,
    targets: list[str],
    level: float,
    kind: ErrorKind,
    penalties: Penalties,
) -> Iterator[Grid]:
    """The classes of softmax share one footer, and a reference class has no grid."""
    tail = 50 * (1 - level)
    units = statistics.units
    outputs = len(targets) // len(penalties.l1)
    for at, title in list(enumerate(targets))[statistics.has_reference :]:
        digits = _digits_apart(table.estimate[at], table.upper[at])
        columns = {
            "coefficient": _numbers(table.estimate[at], np.maximum(digits, 7)),
            f"{'std.' if kind == CLASSICAL else kind.name} error": _numbers(table.stderr[at], 4),
            "t" if statistics.family.tests_by_t else "z": _numbers(table.t[at], 4),
            "p": list(map(p_value, table.p[at])),
            f"{tail:g}%": _numbers(table.lower[at], digits),
            f"{100 - tail:g}%": _numbers(table.upper[at], digits),
            "VIF": _numbers(units.lead(statistics.vif, math.nan), 3),
        }
        shown = {
            name: cells
            for name, cells in columns.items()
            if name == "coefficient" or set(cells) != {NO_NUMBER}
        }
        rows = list(map(list, zip(table.terms, *shown.values(), strict=True)))

        lines = []
        if (at + 1) % outputs == 0:
            lines = _footer(table, statistics, at // outputs)
            coef = table.estimate[at + 1 - outputs : at + 1, units.columns]
            if penalty := penalties.describe(at // outputs, coef):
                lines.append(f"Penalty: {penalty}")
        if statistics.has_reference:
            title += f", against {targets[0]}"
        yield Grid(["", *shown], rows, title, "\n".join(lines))


def _numbers(values: Floats, digits: Floats | int) -> list[str]:
    return [number(value, f".{count:.0f}g") for value, count in np.broadcast(values, digits)]


@quietly
def _digits_apart(estimate: Floats, bound: Floats) -> Floats:
    """Return enough digits to show two of the gap between them."""
    gap = np.ceil(np.log10(np.abs(estimate / (bound - estimate))))
    return np.asarray(np.nan_to_num(gap + 2).clip(4, 17))


def _footer(table: CoefficientTable, statistics: Statistics, at: int) -> list[str]:
    freedom = math.nan if statistics.penalised else statistics.degrees_of_freedom
    of_columns = (
        f"degrees of freedom {number(freedom, ',')}   "
        f"condition number {number(statistics.condition_number, '.3g')}"
    )
    r2 = f"R² {number(statistics.r2[at], 'z.6f')}"
    if not statistics.family.is_quadratic:
        measures = [f"{name} {number(v[at], '.6g')}" for name, v in statistics.measures.items()]
        cost = f"cost {statistics.targets[at].family}"
        return ["   ".join([*measures, f"pseudo-{r2}"]), f"{cost}   {of_columns}"]

    if not statistics.units.intercept:
        r2 = f"uncentred {r2}"
    row_sd = statistics.row_sd[at]
    mean_weight = statistics.weighting.mean
    spread = number(row_sd * mean_weight**0.5, ".6g")
    # That of weight 1 can be far outside the target's range, if no row has such a weight.
    if row_sd > 0 and not math.isclose(mean_weight, 1):
        spread = f"{number(row_sd, '.6g')} at the mean weight ({spread} at weight 1)"
    return [
        f"{r2}   adjusted R² {number(statistics.adjusted_r2[at], '.6f')}   residual s.d. {spread}",
        f"F {number(table.f[at], '.6g')}   p {p_value(table.f_p[at])}   {of_columns}",
    ]


# The notes


def notes_on(
    statistics: Statistics, errors: ErrorKind, dependent: list[str], targets: list[str] | None
) -> list[str]:
    notes = []
    if dependent:
        notes.append(
            "Dependent columns (constant, or a combination of others, to the precision of "
            f"their type): {listed(dependent)}. The data cannot separate their effects, so "
            "they have no single estimate. The exact fit takes the smallest coefficients that fit."
        )
    if len(statistics.dependencies.columns):
        notes[-1] += (
            " With fewer rows than coefficients, new predictions rest on that choice."
            if statistics.dependencies.few_rows
            else " A new row that breaks their dependency gets no prediction."
        )
    if statistics.obstacle:
        notes.append(f"No standard errors, tests or intervals: {statistics.obstacle}.")
    if statistics.family.is_quadratic:
        notes += _on_squares(statistics, targets)
    elif not statistics.obstacle:
        notes += _on_other_costs(statistics, errors)
    return notes


def _on_squares(statistics: Statistics, targets: list[str] | None) -> Iterator[str]:
    is_constant = np.isnan(statistics.r2)
    if is_constant.any():
        which = listed(list(compress(targets, is_constant))) if targets else "The target"
        yield f"{which} is constant, so R² and the tests have no meaning."
    elif statistics.exact.any() and statistics.degrees_of_freedom > 0:
        yield (
            "The features reproduce the target exactly, so tests and intervals have no meaning. "
            "If that is a surprise, look for a column that was computed from the target."
        )


def _on_other_costs(statistics: Statistics, errors: ErrorKind) -> Iterator[str]:
    family = statistics.family
    if np.isnan(statistics.errors(CLASSICAL)).all() and not statistics.undetermined.all():
        yield (
            "No standard errors, tests or intervals: at its minimum the cost is flat, has a kink "
            "or bends too sharply to measure, or most rows are fitted exactly."
        )
    elif isinstance(family, LikelihoodFamily) and family.has_known_dispersion:
        dispersion = np.max(statistics.measures.get("dispersion", 0))
        if dispersion > OVERDISPERSED and errors == CLASSICAL:
            yield (
                f"The counts vary {dispersion:.3g} times as much as {family.assumed_variance}. "
                "Only robust standard errors allow for that, such as those of "
                f"{option('robust', 'HC0')}."
            )


def notes_on_errors(
    statistics: Statistics, kind: ErrorKind, table: CoefficientTable
) -> Iterator[str]:
    """Say what errors other than the classical ones are, and what they leave undone."""
    if kind.about:
        yield f"The errors are {kind.about}."
    is_squares = statistics.family.is_quadratic
    has_slopes = statistics.solution.rank.size > statistics.units.intercept
    has_lost_f = is_squares and has_slopes and np.isnan(table.f).any()
    if has_lost_f or (np.isnan(table.stderr) & ~np.isnan(statistics.errors(CLASSICAL))).any():
        yield (
            "Some statistics have no meaning, since there are too few clusters for them. A level "
            "that lies within one cluster has no error."
            if kind.name == "clustered"
            else "Some coefficients rest on rows that the model fits exactly, such as a level seen "
            "once, so some robust statistics have no meaning."
        )
    if is_squares:
        yield note_on_intervals()


def note_on_weights(meaning: WeightsAre | None) -> list[str]:
    """Say what the weights were taken for, if there are any."""
    if meaning is None:
        return []
    others = " or ".join(option("weights_are", other) for other in MEANINGS if other != meaning)
    return [f"The weights are taken as {MEANINGS[meaning]}. If they are not, give {others}."]


def note_on_intervals() -> str:
    return (
        "Prediction intervals assume equal variance in every row, whatever the standard errors "
        "allow. For bounds that follow the spread, fit each with a cost such as "
        f"{option('cost', 'quantile:0.95')}."
    )


def advice_when_stalled(family: Family) -> str:
    """Say what to try when the steps have gained nothing more."""
    remedy = f"drop some, or give {option('l2')} a small penalty"
    if family.is_quadratic:
        return f"The columns are too nearly dependent: {remedy}"
    return f"The cost's curvature is too uneven. If columns are near copies or rare, {remedy}"
