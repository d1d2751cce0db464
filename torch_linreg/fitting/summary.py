"""A fit as a table, for a terminal or a notebook."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import cast

import numpy as np

from ..costs import Huber, RowCost
from ..stats.any_cost import OfAnyCost
from ..stats.intervals import CoefficientTable
from ..stats.squares import OfSquares
from ..stats.variances import CLASSICAL, ErrorKind, Variances
from ..support.tensors import Floats, quietly
from ..support.text import (
    NO_NUMBER,
    Grid,
    as_latex,
    as_markdown,
    counted,
    number,
    p_value,
    printable,
    prints_anywhere,
)
from .penalties import Penalties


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


def grids_of(
    table: CoefficientTable,
    variances: Variances,
    targets: list[str],
    level: float,
    kind: ErrorKind,
    penalties: Penalties,
) -> Iterator[Grid]:
    """The classes of softmax share one footer, and a reference class has no grid."""
    tail = 50 * (1 - level)
    intercept = variances.units.intercept
    outputs = len(targets) // len(penalties.l1)
    for at, title in list(enumerate(targets))[variances.has_reference :]:
        digits = _digits_apart(table.estimate[at], table.upper[at])
        columns = {
            "coefficient": _numbers(table.estimate[at], np.maximum(digits, 7)),
            f"{'std.' if kind == CLASSICAL else kind.name} error": _numbers(table.stderr[at], 4),
            "z" if variances.is_normal else "t": _numbers(table.t[at], 4),
            "p": list(map(p_value, table.p[at])),
            f"{tail:g}%": _numbers(table.lower[at], digits),
            f"{100 - tail:g}%": _numbers(table.upper[at], digits),
            "VIF": _numbers(np.append([math.nan] * intercept, variances.vif), 3),
        }
        shown = {
            name: cells
            for name, cells in columns.items()
            if name == "coefficient" or set(cells) != {NO_NUMBER}
        }
        rows = list(map(list, zip(table.terms, *shown.values(), strict=True)))
        target = at // outputs
        lines = []
        if (at + 1) % outputs == 0:
            coef = table.estimate[at + 1 - outputs : at + 1, intercept:]
            lines = _footer(table, variances, target)
            if penalty := penalties.describe(target, coef):
                lines.append(f"Penalty: {penalty}")
        title += f", against {targets[0]}" * variances.has_reference
        yield Grid(["", *shown], rows, title, "\n".join(lines))


def _numbers(values: Floats, digits: Floats | int) -> list[str]:
    return [number(value, f".{count:.0f}g") for value, count in np.broadcast(values, digits)]


@quietly
def _digits_apart(estimate: Floats, bound: Floats) -> Floats:
    """Enough for two digits of the gap between them."""
    gap = np.ceil(np.log10(np.abs(estimate / (bound - estimate))))
    return np.asarray(np.nan_to_num(gap + 2).clip(4, 17))


def _footer(table: CoefficientTable, variances: Variances, at: int) -> list[str]:
    freedom = math.nan if variances.penalised else variances.degrees_of_freedom
    of_columns = (
        f"degrees of freedom {number(freedom, ',')}   "
        f"condition number {number(variances.condition_number, '.3g')}"
    )
    if isinstance(variances, OfAnyCost):
        measures = [f"{name} {number(v[at], '.6g')}" for name, v in variances.measures.items()]
        explained = f"pseudo-R² {number(variances.r2[at], 'z.6f')}"
        return [
            "   ".join([*measures, explained]),
            f"cost {_named(variances.costs[at])}   {of_columns}",
        ]
    return [
        f"{'uncentred ' * (not variances.units.intercept)}R² {number(variances.r2[at], 'z.6f')}   "
        f"adjusted R² {number(variances.adjusted_r2[at], '.6f')}   "
        f"residual s.d. {_residual_sd(cast(OfSquares, variances), at)}",
        f"F {number(table.f[at], '.6g')}   p {p_value(table.f_p[at])}   {of_columns}",
    ]


def _residual_sd(variances: OfSquares, at: int) -> str:
    """That of weight 1 can be far outside the target's range, if no row has such a weight."""
    at_one = variances.residual_sd[at]
    text = number(at_one, ".6g")
    if math.isclose(variances.weighting.mean, 1) or not at_one > 0:
        return text
    return f"{number(variances.row_sd[at], '.6g')} at the mean weight ({text} at weight 1)"


def _named(cost: RowCost | None) -> str:
    return f"huber, δ = {cost.delta:.6g}" if isinstance(cost, Huber) else str(cost or "your own")


def status_line(outcome: str, steps: int, device: object, rows: int) -> str:
    return f"{outcome} after {counted(steps, 'step')} on {device}, using {rows:,} rows."
