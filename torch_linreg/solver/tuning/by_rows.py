"""Cross-validate least squares from the rows themselves, where sums of them will not do.

That is for more columns than rows, and for leaving out each row in turn. As with sums, each point
is solved directly, and only chooses the penalty that the loop then fits.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, cast

import numpy as np
import torch
from scipy.linalg import block_diag

from ...errors import InputError
from ...rows.arrays import Arrays
from ...rows.operator import Block, Operator, PlainBlock
from ...rows.source import Rows
from ...rows.units import Scaling, standard_units
from ...support.limits import LIMITS
from ...support.parallel import in_parallel, unthreaded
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
from ..active_set import WideActiveSet
from ..axes import Spectrum, spectrum_of
from ..problem import Penalty, has_a_gram, has_a_span, in_standard_units
from .path import L1_POINTS, CVProblem, PathErrors, Strength, could_be_chance
from .squares import by_eigenvalues, squares_cv_problem

TALL = 20  # rows for each column


class _Rows:
    """These are all the rows of a wide problem on the host, in standard units."""

    def __init__(self, rows: Rows, intercept: bool) -> None:
        none = np.zeros(rows.schema.columns)
        (_, self.units), self.y, _ = in_standard_units(
            rows, rows.extent(), intercept, Penalty(none, none)
        )
        self.rows = cast(Arrays, rows)
        batch = self.rows.at(slice(None))
        self.Z = on_host(self.units.rounded(batch.X))[:, self.units.columns]
        self.t = on_host(self.y.rounded(batch.y))
        self.weights = to_numpy(batch.weights_or_ones)[:, 0]
        self.shares = self.weights / self.weights.sum()
        self.variance = np.einsum("i,ij,ij->j", self.shares, self.Z, self.Z)

    def spectrum(self, l2: Strength) -> tuple[Floats, Spectrum]:
        """Return the units in which this ridge is the identity, and the rows' axes in those."""
        metric = np.sqrt(l2.columns) / self.units.scale
        S = self.Z / metric
        S *= np.sqrt(self.shares)[:, None]
        return metric, spectrum_of(S, self.units.intercept)

    def shares_of(self, fold: int, inside: bool) -> Floats:
        """Return each row's share of the weight inside a fold, or else of the rest."""
        weights = self.weights * self.rows.in_fold(fold, inside)
        return np.asarray(weights / weights.sum())

    def problem(
        self,
        try_path: Callable[[Floats, Floats], PathErrors],
        is_explained: Callable[[], bool] | None = None,
    ) -> CVProblem:
        scale = self.units.scale
        return CVProblem(
            gradient=(self.t.T * self.shares) @ self.Z * self.y.scale[:, None] * scale,
            curvature=self.variance * scale**2,
            units=self.units,
            try_path=try_path,
            measure="mean squared error",
            l1_points=L1_POINTS,
            of_residuals=True,
            weights=np.array(list(self.rows.fold_weights.values())),
            is_explained=is_explained,
        )


def wide_ridge_cv_problem(rows: Rows, intercept: bool, l2: Strength) -> CVProblem:
    """Turn the columns to the span of the rows, and then again to each fold's principal axes."""
    wide = _Rows(rows, intercept)
    metric, (scores, variance, left, right) = wide.spectrum(l2)
    roots = np.sqrt(wide.shares)[:, None]
    U = scores / roots

    def prepared(fold: int) -> Callable[[Floats], Floats]:
        """Return the function that gives this fold's errors, (targets, points), at some l2."""
        training, held_out = (wide.shares_of(fold, inside) for inside in (False, True))
        centred, t = (each - intercept * training @ each for each in (U, wide.t))
        used = training > 0
        roots = np.sqrt(training[used])[:, None]
        own = spectrum_of(centred[used] * roots, intercept)
        pull = own.scores.T @ (t[used] * roots)
        used = held_out > 0
        along = centred[used] @ own.left @ own.right

        def errors(l2s: Floats) -> Floats:
            theta = pull.T[:, None] / (own.variance + l2s[:, None])
            residuals = theta @ along.T - t[used].T[:, None]
            return np.asarray(residuals**2 @ held_out[used] * wide.y.scale[:, None] ** 2)

        return errors

    with unthreaded(len(U)):
        folds = list(in_parallel(prepared, rows.fold_weights))
    pull = scores.T @ (wide.t * roots)

    def try_path(_: Floats, l2s: Floats) -> PathErrors:
        with unthreaded(len(U)):
            theta = (pull.T[:, None] / (variance + l2s[0, :, None])) @ right.T @ left.T
            errors = np.stack([fold(l2s[0]) for fold in folds], axis=2)
        return PathErrors(errors, theta * (wide.y.scale[:, None, None] / metric / wide.units.scale))

    return wide.problem(try_path)


def wide_lasso_cv_problem(rows: Rows, intercept: bool, l1: Strength) -> CVProblem:
    """Give each fold and target an active set, which starts each point at the last."""
    wide = _Rows(rows, intercept)
    spread = np.sqrt(np.where(wide.variance > 0, wide.variance, 1.0))
    columns = np.divide(wide.Z.T, spread[:, None], order="C")
    per_coef = spread * wide.units.scale / wide.y.scale[:, None]
    kinks = l1.columns / per_coef / wide.y.scale[:, None] ** 2
    training = [*(wide.shares_of(fold, inside=False) for fold in rows.fold_weights), wide.shares]
    held_out = [wide.shares_of(fold, inside=True) for fold in rows.fold_weights]
    fits = [[_Lasso(columns, shares, intercept, t) for shares in training] for t in wide.t.T]

    def try_path(l1s: Floats, _: Floats) -> PathErrors:
        errors = np.empty((*l1s.shape, len(held_out)))
        theta = np.empty((*l1s.shape, len(columns)))
        with unthreaded(len(wide.t)):
            for at in np.ndindex(l1s.shape):
                own = fits[at[0]]
                for each in own:
                    each.reach(l1s[at] * kinks[at[0]])
                errors[at] = [
                    each.residuals**2 @ by for each, by in zip(own, held_out, strict=False)
                ]
                theta[at] = own[-1].theta
        return PathErrors(errors * wide.y.scale[:, None, None] ** 2, theta / per_coef[:, None])

    def is_explained() -> bool:
        # What the fit has spent on noise is no longer in its residuals, but would be in new rows.
        noise = [own[0].residuals ** 2 @ held_out[0] for own in fits]
        each = zip(fits, noise, strict=True)
        return all(could_be_chance(own[-1].gradient * (rows.count / by) ** 0.5) for own, by in each)

    return wide.problem(try_path, is_explained)


class _Lasso:
    """This is one target's fit to the rows that have shares."""

    def __init__(self, columns: Floats, shares: Floats, intercept: bool, t: Floats) -> None:
        self.solver = WideActiveSet(columns, shares, intercept)
        self.t = t
        self.theta = np.zeros(len(columns))
        self.gradient = -columns @ self.solver.weighed(t)

    def reach(self, l1: Floats) -> None:
        move, self.gradient = self.solver.step(self.theta, self.gradient, l1)
        self.theta += move

    @property
    def residuals(self) -> Floats:
        found = self.solver.predictions(self.theta) - self.t
        return np.asarray(found - found @ self.solver.centring)


# Leaving out each row


def leave_one_out_problem(rows: Rows, intercept: bool, l2: Strength) -> CVProblem:
    """Without a row, its residual is divided by 1 − its leverage, if the total ridge is kept."""
    wide = has_a_span(rows, Penalty(0 * l2.columns, l2.columns))
    if not (wide or has_a_gram(rows)):
        raise InputError(
            f"With over {LIMITS.hessian_size - 1:,} columns, leaving out each row needs a ridge "
            f"on all of them and at most {LIMITS.principal_axes:,} rows. Give folds a count."
        )
    found, y, axes_for = (_of_wide_rows if wide else _of_sums)(rows, intercept, l2)
    units = found.units
    weight = rows.total_weight
    # Leverages that are far from 1 need few digits, and are most of the work.
    is_tall = rows.count > TALL * units.size and rows.count * units.size > LIMITS.small_problem
    dtype = torch.float32 if is_tall and rows.schema.dtype == torch.float32 else torch.float64

    def try_path(_: Floats, l2s: Floats) -> PathErrors:
        theta, axes, curvature = axes_for(l2s[0])
        theta = theta @ axes.T
        by_point = to_device(theta.reshape(-1, units.size), rows.device)
        turn = to_device(axes.T, rows.device)
        per_curvature = in_type(native(to_device(1 / curvature.T / weight, rows.device)), dtype)

        def of(block: Block) -> tuple[Native, ...]:
            """Return the sums of v e², v² e⁴, v² e² and v², for the errors e without each row."""
            v = native(block.batch.weights_or_ones)
            U = native(PlainBlock(block.batch, units, dtype).matvec(turn))
            squares = native(block.matvec(by_point)).reshape(len(U), *theta.shape[:2])
            squares -= y.rounded(block.batch.y)[..., None]
            U *= U
            squares /= (1 - v * (U @ per_curvature))[:, None]
            squares = squares.reshape(len(U), -1)
            squares *= squares
            first = library(U).hstack([v, v * v]).T @ squares
            squares *= squares
            return first, (v * v).T @ squares, (v * v).sum(0)

        width = units.size + by_point.shape[0]
        sums = Operator(rows, units).total(of, width=width)
        (total, weighted), (fourth,), (spread,) = map(on_host, sums)
        mean = total / weight
        variance = (fourth - 2 * mean * weighted + mean**2 * spread).clip(0) / weight**2
        stderr = np.sqrt(variance * rows.count / (rows.count - 1))
        # Two equal folds with these errors have the same mean and standard error as all the rows.
        errors = np.stack([mean - stderr, mean + stderr], axis=1).reshape(*theta.shape[:2], 2)
        coef = theta[..., units.columns] * (y.scale[:, None, None] / units.scale)
        return PathErrors(errors * y.scale[:, None, None] ** 2, coef)

    return found._replace(try_path=try_path, weights=np.ones(2), folds=rows.count)


# For some l2: θ along axes that make the Hessian diagonal, those axes, and the diagonals.
_AxesFor: TypeAlias = Callable[[Floats], tuple[Floats, Floats, Floats]]


def _of_sums(rows: Rows, intercept: bool, l2: Strength) -> tuple[CVProblem, Scaling, _AxesFor]:
    found = squares_cv_problem(rows, intercept, Strength(0.0, l2.columns), l2)
    _, y = standard_units(rows.sums().extent, rows.schema, intercept, 0 * l2.columns)
    gram, cross, *_ = rows.sums().moments(found.units, y)
    ridge = found.units.lead(l2.columns / found.units.scale**2, 0.0)
    return found, y, partial(by_eigenvalues, to_numpy(gram), to_numpy(cross), ridge=ridge)


def _of_wide_rows(rows: Rows, intercept: bool, l2: Strength) -> tuple[CVProblem, Scaling, _AxesFor]:
    wide = _Rows(rows, intercept)
    metric, (scores, variance, left, right) = wide.spectrum(l2)
    first = int(intercept)
    axes = block_diag(np.eye(first), left @ right / metric[:, None])
    pull = np.c_[(wide.shares @ wide.t)[:, None][:, :first], wide.t.T * wide.shares**0.5 @ scores]

    def axes_for(l2s: Floats) -> tuple[Floats, Floats, Floats]:
        curvature = wide.units.lead(variance + l2s[:, None], 1.0)
        return pull[:, None] / curvature, axes, curvature

    return wide.problem(NotImplemented), wide.y, axes_for
