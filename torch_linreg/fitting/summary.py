"""A fit as a table, for a terminal or a notebook."""

from __future__ import annotations

import math
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from ..support.text import Grid, number, printable

if TYPE_CHECKING:
    from ..stats.variances import Robust
    from .result import Fit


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


def summarise(fit: Fit, level: float, robust: Robust) -> Summary:
    table, grids = fit.inference(level, robust), []
    tail = 50 * (1 - level)
    for index, title in enumerate(fit.targets or [""]):
        at = index if fit.targets else ()
        columns = {
            "coefficient": (table.estimate[at], ".7g"),
            f"{robust or 'std.'} error": (table.stderr[at], ".4g"),
            "t": (table.t[at], ".4g"),
            "p": (table.p[at], ".2g"),
            f"{tail:g}%": (table.lower[at], ".4g"),
            f"{100 - tail:g}%": (table.upper[at], ".4g"),
            "VIF": (np.append([math.nan] * fit.has_intercept, fit.vif), ".3g"),
        }
        shown = {name: column for name, column in columns.items() if np.isfinite(column[0]).any()}
        rows = [
            [term, *(number(values[j], style) for values, style in shown.values())]
            for j, term in enumerate(table.terms)
        ]
        quality = {
            "R²" if fit.has_intercept else "uncentred R²": (fit.r2, "z.6f"),
            "adjusted R²": (fit.adjusted_r2, ".6f"),
            "residual s.d.": (fit.residual_sd, ".6g"),
        }
        tests = {"F": (table.f, ".6g"), "p": (table.f_p, ".2g")}
        lines = [
            [
                f"{name} {number(float(np.asarray(value)[at]), style)}"
                for name, (value, style) in line.items()
            ]
            for line in (quality, tests)
        ]
        freedom = math.nan if fit.statistics.penalised else fit.degrees_of_freedom
        lines[1].append(f"degrees of freedom {number(freedom, ',')}")
        lines[1].append(f"condition number {number(fit.condition_number, '.3g')}")
        grids.append(Grid(["", *shown], rows, title, "\n".join("   ".join(line) for line in lines)))

    notes = list(fit.notes)
    if robust and (np.isnan(table.f) & ~np.isnan(fit.inference().f)).any():
        notes.append(
            "Some coefficients rest on rows that the model fits exactly, such as a level seen "
            "once, so some robust statistics have no meaning."
        )
    outcome = "Converged" if fit.converged else f"Not converged ({fit.evidence.status})"
    return Summary(grids, status_line(outcome, fit.steps, fit), notes)


def status_line(outcome: str, steps: int, fit: Fit) -> str:
    taken = f"{steps:,} step{'s' * (steps != 1)}"
    return f"{outcome} after {taken} on {fit.device}, using {fit.rows_used:,} rows."
