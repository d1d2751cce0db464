"""A fit as a table, for a terminal or a notebook."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

import numpy as np

from ..stats.intervals import CoefficientTable
from ..stats.variances import Robust, Variances
from ..support.text import Grid, number, printable


@dataclass(frozen=True, repr=False)
class Summary:
    grids: list[Grid]  # one per target
    status: str
    notes: list[str]

    def __repr__(self) -> str:
        lines = "\n".join(map(printable, [self.status, *self.notes]))
        return "\n\n".join(map(str, self.grids)) + "\n" + lines

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{escape(line)}</p>" for line in [self.status, *self.notes])
        grids = "".join(grid.html() for grid in self.grids)
        # These classes stop a notebook from typesetting the text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{grids}{paragraphs}</div>'


def grids_of(
    table: CoefficientTable, variances: Variances, targets: list[str], level: float, robust: Robust
) -> Iterator[Grid]:
    tail, intercept = 50 * (1 - level), variances.units.intercept
    freedom = math.nan if variances.penalised else variances.degrees_of_freedom
    for at, title in enumerate(targets):
        columns = {
            "coefficient": (table.estimate[at], ".7g"),
            f"{robust or 'std.'} error": (table.stderr[at], ".4g"),
            "t": (table.t[at], ".4g"),
            "p": (table.p[at], ".2g"),
            f"{tail:g}%": (table.lower[at], ".4g"),
            f"{100 - tail:g}%": (table.upper[at], ".4g"),
            "VIF": (np.append([math.nan] * intercept, variances.vif), ".3g"),
        }
        shown = {name: column for name, column in columns.items() if np.isfinite(column[0]).any()}
        rows = [
            [term, *(number(values[j], style) for values, style in shown.values())]
            for j, term in enumerate(table.terms)
        ]
        footer = (
            f"{'uncentred ' * (not intercept)}R² {number(1 - variances.unexplained[at], 'z.6f')}   "
            f"adjusted R² {number(variances.adjusted_r2[at], '.6f')}   "
            f"residual s.d. {number(variances.residual_sd[at], '.6g')}\n"
            f"F {number(table.f[at], '.6g')}   p {number(table.f_p[at], '.2g')}   "
            f"degrees of freedom {number(freedom, ',')}   "
            f"condition number {number(variances.condition_number, '.3g')}"
        )
        yield Grid(["", *shown], rows, title, footer)


def status_line(outcome: str, steps: int, device: object, rows: int) -> str:
    return f"{outcome} after {steps:,} step{'s' * (steps != 1)} on {device}, using {rows:,} rows."
