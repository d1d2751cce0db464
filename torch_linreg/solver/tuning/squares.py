"""Cross-validate least squares from each fold's sums, with no pass over the rows.

A fold is fitted to the total less its own sums, and its error is a quadratic form in θ. The cost is
a quadratic too, so each point of the path is one exact step. Those are taken here, on the host, and
not by the loop. They only choose the penalty, which the loop then fits.
"""

from functools import partial
from operator import sub
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from ...rows.arrays import Arrays
from ...rows.operator import Operator
from ...rows.source import Rows
from ...rows.sums import Sums
from ...rows.units import standard_units
from ...support.parallel import UNTHREADED, in_parallel, unthreaded
from ...support.tensors import Floats, to_numpy
from ..active_set import ActiveSet
from ..preconditioners import DAMPINGS
from ..problem import Penalty
from .path import L1_POINTS, CVProblem, PathErrors, Strength


class _Products(NamedTuple):
    """These are sums over some rows, in standard units."""

    gram: Floats
    cross: Floats
    squares: Floats
    weight: float


def squares_cv_problem(rows: Rows, intercept: bool, l1: Strength, l2: Strength) -> CVProblem:
    units, y = standard_units(rows.sums().extent, rows.schema, intercept, 0 * l1.columns)

    def products(sums: Sums) -> _Products:
        gram, cross, squares, *_ = sums.moments(units, y)
        means = to_numpy(gram), to_numpy(cross), squares, 1.0
        return _Products._make(each * sums.extent.weight for each in means)

    folds = [products(sums) for _, sums in sorted(rows.fold_sums.items())]
    total = products(rows.sums())
    training = {len(folds): total}
    if isinstance(rows, Arrays) and rows.splits:  # whose rows are not just those of the others
        each = enumerate(rows.fold_weights)
        training |= {at: products(rows.fold(fold, inside=False).sums()) for at, fold in each}
    shape = Penalty(l1.columns, l2.columns).in_units(Operator(rows, units))
    kinks = shape.l1 / y.scale[:, None]
    reached = np.zeros((len(folds) + 1, y.size, units.size))

    def without(at: int, l1s: Floats, l2s: Floats) -> Floats:
        """Return that fold's errors; or past the last fold, the θ of all the rows."""
        rest = training.get(at) or _Products._make(map(sub, total, folds[at]))
        gram = rest.gram / rest.weight
        cross = rest.cross / rest.weight
        axes = None
        if l1s.any():
            each = l1s[..., None] * kinks[:, None]
            theta = _by_active_sets(gram, cross, reached[at], each, l2s[0], shape.l2)
        else:
            theta, axes, _ = by_eigenvalues(gram, cross, l2s[0], shape.l2)
        if at < len(folds):
            return _mean_squares(folds[at], theta, axes) * y.scale[:, None] ** 2
        return theta if axes is None else _times(theta, axes.T)

    def try_path(l1s: Floats, l2s: Floats) -> PathErrors:
        # The many small steps of l1 hold the GIL, so threads would gain nothing.
        each = map if l1s.any() or units.size > UNTHREADED else in_parallel
        with unthreaded(units.size):
            *errors, theta = each(partial(without, l1s=l1s, l2s=l2s), range(len(reached)))
        coef = theta[..., units.columns] * (y.scale[:, None, None] / units.scale)
        return PathErrors(np.stack(errors, axis=2), coef)

    centred = total.cross
    if intercept:
        centred = centred - np.outer(total.gram[0], total.cross[0] / total.weight)
    return CVProblem(
        gradient=centred[units.columns].T / total.weight * y.scale[:, None] * units.scale,
        curvature=total.gram.diagonal()[units.columns] / total.weight * units.scale**2,
        units=units,
        try_path=try_path,
        measure="mean squared error",
        l1_points=L1_POINTS,
        of_residuals=True,
        weights=np.array([fold.weight for fold in folds]),
    )


def _times(theta: Floats, matrix: Floats) -> Floats:
    return np.asarray(theta.reshape(-1, len(matrix)) @ matrix).reshape(theta.shape)


def _mean_squares(fold: _Products, theta: Floats, axes: Floats | None) -> Floats:
    """Return the errors (targets, points) of θ (targets, points, p), which may be along `axes`."""
    gram, cross = fold[:2] if axes is None else (axes.T @ fold.gram @ axes, axes.T @ fold.cross)
    quadratic = np.einsum("tij,tij->ti", _times(theta, gram), theta)
    linear = (theta @ cross.T[..., None])[..., 0]
    return np.asarray(np.maximum(quadratic - 2 * linear + fold.squares[:, None], 0) / fold.weight)


def _by_active_sets(
    gram: Floats, cross: Floats, reached: Floats, l1s: Floats, l2s: Floats, ridge: Floats
) -> Floats:
    """Start each point from the last. `reached` is where each target was, and is moved on."""
    found = np.empty(l1s.shape)
    for theta, pull, kinks, path in zip(reached, cross.T, l1s, found, strict=True):
        for at, l2 in enumerate(l2s):
            if not at or l2 != l2s[at - 1]:
                hessian = gram + np.diag(l2 * ridge)
                solver = ActiveSet(hessian)
                gradient = hessian @ theta - pull
            move, gradient = solver.step(theta, gradient, kinks[at])
            path[at] = theta = theta + move
    reached[:] = found[:, -1]
    return found


def by_eigenvalues(
    gram: Floats, cross: Floats, l2s: Floats, ridge: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return θ along axes that make the Hessian diagonal at every l2, the axes, and the diagonals.

    They are found at a middling l2, which keeps the digits of columns in very different units.
    """
    middle = np.sqrt(l2s[0] * l2s[l2s > 0][-1]) if l2s.any() else 1.0
    diagonal = gram.diagonal() + middle * ridge
    hessian = gram + np.diag(middle * ridge + np.where(diagonal > 0, DAMPINGS[0] * diagonal, 1.0))
    whitening = dtrtri(np.linalg.cholesky(hessian), lower=True)[0]
    penalty = whitening * np.sqrt(middle * ridge)
    shares, axes = np.linalg.eigh(penalty @ penalty.T)
    curvature = 1 + np.outer(l2s / middle - 1, shares.clip(0, 1))
    axes = whitening.T @ axes
    return (cross.T @ axes)[:, None] / curvature, axes, curvature
