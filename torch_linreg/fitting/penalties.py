"""The penalties of a fit: as they were given, or chosen by cross-validation."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError, option
from ..rows.source import Rows
from ..solver.problem import Penalty
from ..solver.targets import Target
from ..solver.tuning.path import Path, Strength, best_of, find_path
from ..support.tensors import Floats
from .request import Request


@dataclass(frozen=True)
class Penalties:
    l1: Floats  # (targets,), or (targets, d) if it was given by column
    l2: Floats
    path: Path | None
    standardised: bool
    folds: str = ""  # how they were made, in words

    def describe(self, at: int, coef: Floats) -> str:
        """Of one target, for a summary. Empty if there is no penalty."""
        named = {"l1": self.l1[at], "l2": self.l2[at]}
        sizes = [
            f"{n} by column" if v.ndim else f"{n} = {v:.6g}" for n, v in named.items() if v.any()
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


def choose_penalty(
    rows: Rows, request: Request, targets: list[Target], folds: str
) -> tuple[Penalty, Penalties]:
    """For the solver, and for the result. Squares have no `targets`."""
    asked = l1, l2 = request.strengths(rows.schema)
    count = len(targets) or rows.schema.outputs
    if l1.value == l2.value == 0:
        none = np.zeros(rows.schema.columns)
        return Penalty(none, none), Penalties(np.zeros(count), np.zeros(count), None, False)
    if request.standardised:
        deviations = rows.sums().deviations[: rows.schema.columns]
        l1 = Strength(l1.value, deviations)
        l2 = Strength(l2.value, deviations**2)
    path = None
    l1s = np.full(count, l1.value)
    l2s = np.full(count, l2.value)
    if request.cross_validates:
        if len(rows.fold_sums) < 2:
            raise InputError(
                "Cross-validation needs rows in two folds or more, but all are in one. The folds "
                f"are {folds}. Give more rows, other {option('folds')}, or the penalty as a number."
            )
        path = _cross_validate(rows, request.intercept, targets, l1, l2)
        l1s, l2s = best_of(path)
    shown = Penalties(
        _as_asked(l1s, asked[0]), _as_asked(l2s, asked[1]), path, request.standardised, folds
    )
    return Penalty(_on_columns(l1s, l1), _on_columns(l2s, l2)), shown


def _on_columns(values: Floats, strength: Strength) -> Floats:
    """(d,) if all targets have the same, and otherwise (targets, d)."""
    each = np.outer(values, strength.columns)
    return np.asarray(each[0]) if (values == values[0]).all() else each


def _as_asked(values: Floats, strength: Strength) -> Floats:
    return values if (strength.columns == 1).all() else np.outer(values, strength.columns)


def _cross_validate(
    rows: Rows, intercept: bool, targets: list[Target], l1: Strength, l2: Strength
) -> Path:
    from ..solver.tuning.any_cost import terrain_of_any
    from ..solver.tuning.squares import terrain_of_squares

    if targets:
        return find_path(terrain_of_any(rows, intercept, targets, l1, l2), l1, l2)
    return find_path(terrain_of_squares(rows, intercept, l1, l2), l1, l2)
