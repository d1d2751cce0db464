"""Cross-validate with more columns than rows, which are then smaller than their sums.

As with sums, each point of squares is solved directly, and only chooses the penalty that the loop
then fits.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from ...families import Target
from ...rows.arrays import Arrays
from ...rows.source import Rows
from ...support.parallel import in_parallel, unthreaded
from ...support.tensors import (
    Floats,
    on_host,
    to_numpy,
)
from ..active_set import WideActiveSet
from ..axes import Spectrum, spectrum_of
from ..problem import Penalty, in_standard_units
from .convex import convex_cv_problem
from .path import L1_POINTS, CVProblem, PathErrors, Strength, could_be_chance


class WideRows:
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

    def ridge_coef(self, metric: Floats, spectrum: Spectrum, l2s: Floats) -> Floats:
        """Return the coefficients of all the rows, (targets, points, d), in the user's units."""
        pull = self.t.T * np.sqrt(self.shares) @ spectrum.scores
        theta = spectrum.to_columns(pull[:, None] / (spectrum.variance + l2s[:, None]))
        return np.asarray(theta * (self.y.scale[:, None, None] / metric / self.units.scale))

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
    wide = WideRows(rows, intercept)
    metric, spectrum = wide.spectrum(l2)
    U = spectrum.scores / np.sqrt(wide.shares)[:, None]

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

    def try_path(_: Floats, l2s: Floats) -> PathErrors:
        with unthreaded(len(U)):
            errors = np.stack([fold(l2s[0]) for fold in folds], axis=2)
            return PathErrors(errors, wide.ridge_coef(metric, spectrum, l2s[0]))

    return wide.problem(try_path)._replace(spectrum=spectrum)


def wide_convex_cv_problem(
    rows: Rows, intercept: bool, targets: list[Target], l2: Strength
) -> CVProblem:
    """Under a ridge, any cost has the same path on the rows' principal axes, which are fewer."""
    wide = WideRows(rows, intercept)
    metric, spectrum = wide.spectrum(l2)
    turned = wide.rows.with_columns(spectrum.scores / np.sqrt(wide.shares)[:, None])
    ones = np.ones(turned.schema.columns)
    scale = wide.units.scale

    def by_column(gradient: Floats) -> Floats:
        per_spread = metric / np.sqrt(np.where(wide.variance > 0, wide.variance, np.inf))
        return np.asarray(spectrum.to_columns(gradient) * per_spread)

    strengths = Strength(0.0, ones), Strength(None, ones)
    found = convex_cv_problem(turned, intercept, targets, *strengths, by_column)

    def try_path(l1s: Floats, l2s: Floats) -> PathErrors:
        errors, coef = found.try_path(l1s, l2s)
        return PathErrors(errors, spectrum.to_columns(coef) / metric / scale)

    # The columns themselves say which penalties matter.
    of_a_row = found.curvature.sum() / (spectrum.variance.sum() or 1.0)
    curvature = of_a_row * wide.variance * scale**2
    return found._replace(try_path=try_path, curvature=curvature, units=wide.units)


def wide_lasso_cv_problem(rows: Rows, intercept: bool, l1: Strength) -> CVProblem:
    """Give each fold and target an active set, which starts each point at the last."""
    wide = WideRows(rows, intercept)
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
