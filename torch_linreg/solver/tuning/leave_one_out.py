"""Cross-validate a ridge by leaving out each row, with no fit but that of all the rows.

Without a row, its residual is divided by 1 − its leverage, if the total ridge is kept.
"""

import numpy as np
import torch

from ...errors import InputError
from ...rows.arrays import Arrays
from ...rows.operator import Block, Operator, PlainBlock
from ...rows.source import Rows
from ...rows.units import standard_units
from ...support.limits import LIMITS
from ...support.parallel import unthreaded
from ...support.tensors import (
    Floats,
    Native,
    in_type,
    library,
    native,
    on_host,
    to_device,
    to_numpy,
)
from ..axes import DETERMINED
from ..problem import has_a_gram
from .by_rows import WideRows
from .path import CVProblem, PathErrors, Strength
from .squares import by_eigenvalues, squares_cv_problem

TALL = 20  # rows for each column


def leave_one_out_problem(rows: Rows, intercept: bool, l2: Strength) -> CVProblem:
    is_few = isinstance(rows, Arrays) and rows.count <= min(
        rows.schema.columns, LIMITS.principal_axes
    )
    if is_few and l2.columns.all():
        found = _of_wide_rows(rows, intercept, l2)
    elif has_a_gram(rows):
        found = _of_tall_rows(rows, intercept, l2)
    else:
        raise InputError(
            f"With over {LIMITS.hessian_size - 1:,} columns, leaving out each row is for at most "
            f"{LIMITS.principal_axes:,} rows. Give folds a count."
        )
    return found._replace(weights=np.ones(2), folds=rows.count)


def _of_wide_rows(rows: Rows, intercept: bool, l2: Strength) -> CVProblem:
    """Here the residual and 1 − leverage may both be tiny, so neither is found by subtraction."""
    wide = WideRows(rows, intercept)
    metric, spectrum = wide.spectrum(l2)
    roots = np.sqrt(wide.shares)
    Q = spectrum.Q - intercept * np.outer(roots, roots @ spectrum.Q)
    along = wide.t.T * roots @ Q

    def try_path(_: Floats, l2s: Floats) -> PathErrors:
        ridges = np.maximum(l2s[0], DETERMINED * spectrum.variance.max())
        left = 1 / (spectrum.variance + ridges[:, None])
        with unthreaded(len(Q)):
            errors = (along[:, None] * left) @ Q.T / (left @ Q.T**2) / roots
            sums = _sums(errors.reshape(-1, len(Q)).T, wide.weights[:, None])
            coef = wide.ridge_coef(metric, spectrum, ridges)
        return PathErrors(_as_two_folds(rows, wide.y.scale, *sums), coef)

    return wide.problem(try_path)._replace(spectrum=spectrum)


def _of_tall_rows(rows: Rows, intercept: bool, l2: Strength) -> CVProblem:
    """One pass finds the leverages at every penalty, on axes that make the Hessian diagonal."""
    found = squares_cv_problem(rows, intercept, Strength(0.0, l2.columns), l2)
    units, y = standard_units(rows.sums().extent, rows.schema, intercept, 0 * l2.columns)
    gram, cross = map(to_numpy, rows.sums().moments(units, y)[:2])
    ridge = units.lead(l2.columns / units.scale**2, 0.0)
    # Leverages that are far from 1 need few digits, and are most of the work.
    is_tall = rows.count > TALL * units.size and rows.count * units.size > LIMITS.small_problem
    dtype = torch.float32 if is_tall and rows.schema.dtype == torch.float32 else torch.float64

    def try_path(_: Floats, l2s: Floats) -> PathErrors:
        theta, axes, curvature = by_eigenvalues(gram, cross, l2s[0], ridge)
        theta = theta @ axes.T
        by_point = to_device(theta.reshape(-1, units.size), rows.device)
        turn = to_device(axes.T, rows.device)
        per_curvature = to_device(1 / curvature.T / rows.total_weight, rows.device)

        def of(block: Block) -> tuple[Native, ...]:
            v = native(block.batch.weights_or_ones)
            U = native(PlainBlock(block.batch, units, dtype).matvec(turn))
            U *= U
            errors = native(block.matvec(by_point)).reshape(len(U), *theta.shape[:2])
            errors -= y.rounded(block.batch.y)[..., None]
            errors /= (1 - v * (U @ in_type(native(per_curvature), dtype)))[:, None]
            return _sums(errors.reshape(len(U), -1), v)

        sums = Operator(rows, units).total(of, width=units.size + len(by_point))
        coef = theta[..., units.columns] * (y.scale[:, None, None] / units.scale)
        return PathErrors(_as_two_folds(rows, y.scale, *map(on_host, sums)), coef)

    return found._replace(try_path=try_path)


def _sums(errors: Native, v: Native) -> tuple[Native, ...]:
    """Return the sums of v e², v² e², v² e⁴ and v² over the rows. The errors are overwritten."""
    errors *= errors
    first, second = library(v).hstack([v, v * v]).T @ errors
    errors *= errors
    return first, second, (v * v)[:, 0] @ errors, (v * v).sum(0)


def _as_two_folds(rows: Rows, scale: Floats, *sums: Floats) -> Floats:
    """Return the errors of two equal folds that have the rows' own mean and standard error."""
    total, weighted, fourth, spread = sums
    mean = total / rows.total_weight
    variance = (fourth - 2 * mean * weighted + mean**2 * spread).clip(0) / rows.total_weight**2
    stderr = np.sqrt(variance * rows.count / (rows.count - 1))
    errors = np.stack([mean - stderr, mean + stderr], axis=1).reshape(len(scale), -1, 2)
    return np.asarray(errors * scale[:, None, None] ** 2)
