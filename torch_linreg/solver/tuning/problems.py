"""Choose the quickest way to try penalties on some rows."""

from ...errors import InputError, option
from ...families import Target
from ...families.builtin import squares_by_column
from ...rows.arrays import Arrays
from ...rows.source import Rows
from ..problem import Penalty, has_a_gram, has_a_span, is_wide
from .by_rows import wide_convex_cv_problem, wide_lasso_cv_problem, wide_ridge_cv_problem
from .convex import convex_cv_problem
from .leave_one_out import leave_one_out_problem
from .path import CVProblem, Strength
from .squares import squares_cv_problem


def cv_problem(
    rows: Rows,
    intercept: bool,
    targets: list[Target],
    l1: Strength,
    l2: Strength,
    is_loo: bool,
    folds: str,
) -> CVProblem:
    """Squares have no `targets`. `folds` describes the folds."""
    if is_loo and rows.count > 1:
        return leave_one_out_problem(rows, intercept, l2)
    if not _has_rows_on_both_sides(rows):
        raise InputError(
            "Cross-validation needs rows in two folds or more, but all are in one. The folds "
            f"are {folds}. Give more rows, other {option('folds')}, or the penalty as a number."
        )
    ridge = Penalty(0 * l2.columns, l2.columns)
    is_in_a_span = l1.value == 0 and ridge.holds_every_column and has_a_span(rows, ridge)
    if targets and is_in_a_span:
        return wide_convex_cv_problem(rows, intercept, targets, l2)
    if not targets:
        if has_a_gram(rows) and not is_wide(rows):
            return squares_cv_problem(rows, intercept, l1, l2)
        if is_in_a_span:
            return wide_ridge_cv_problem(rows, intercept, l2)
        if l2.value == 0 and is_wide(rows):
            return wide_lasso_cv_problem(rows, intercept, l1)
    targets = targets or squares_by_column(rows, intercept)
    return convex_cv_problem(rows, intercept, targets, l1, l2)


def _has_rows_on_both_sides(rows: Rows) -> bool:
    folds = rows.fold_weights
    if folds and isinstance(rows, Arrays) and rows.splits:
        return all(rows.fold(fold, inside=False).count for fold in folds)
    return len(folds) > 1
