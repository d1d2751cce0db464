"""Cross-validate least squares from each fold's sums, with no pass over the rows.

A fold is fitted to the total less its own sums, and its error is a quadratic form in θ. The cost
is a quadratic too, so each point of the path is one step.
"""

from functools import partial
from operator import sub
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from ...rows.source import Rows
from ...rows.sums import Sums
from ...rows.units import Units, survey
from ...support.parallel import in_parallel
from ...support.tensors import Floats, to_numpy
from ..moments import moments_of
from ..quadratic import DAMPING, FEW, Quadratic, unthreaded
from .path import L1_POINTS, Strength, Terrain, Walked, like_rounding


class Products(NamedTuple):
    """Sums over some rows, in standard units."""

    gram: Floats
    cross: Floats
    squares: Floats
    weight: float


def terrain_of_squares(rows: Rows, intercept: bool, l1: Strength, l2: Strength) -> Terrain:
    units = survey(rows.sums().extent, rows.schema, intercept, np.zeros(rows.schema.columns))
    folds = [_products(sums, units) for _, sums in sorted(rows.fold_sums.items())]
    total = Products._make(map(sum, zip(*folds, strict=True)))
    kinks = units.lead(l1.columns / units.scale, 0.0) / units.y_scale[:, None]
    ridge = units.lead(l2.columns / units.scale / units.scale, 0.0)
    reached = np.zeros((len(folds) + 1, len(units.y_scale), units.size))

    def without(at: int, l1s: Floats, l2s: Floats) -> Floats:
        """That fold's errors; or past the last, the θ of all the rows."""
        rest = Products._make(map(sub, total, folds[at])) if at < len(folds) else total
        gram = rest.gram / rest.weight
        cross = rest.cross / rest.weight
        if l1s.any():
            each = l1s[..., None] * kinks[:, None]
            theta = _by_steps(gram, cross, reached[at], each, l2s[0], ridge)
            axes = None
        else:
            theta, axes = _by_eigenvalues(gram, cross, l2s[0], ridge)
        if at < len(folds):
            return _mean_squares(folds[at], theta, axes) * units.y_scale[:, None] ** 2
        return theta if axes is None else _times(theta, axes.T)

    def walk(l1s: Floats, l2s: Floats) -> Walked:
        # The many small steps of l1 hold the GIL, so threads would gain nothing.
        each = map if l1s.any() or units.size > FEW else in_parallel
        with unthreaded(units.size):
            *errors, theta = each(partial(without, l1s=l1s, l2s=l2s), range(len(reached)))
        coef = theta[..., units.intercept :] * (units.y_scale[:, None, None] / units.scale)
        return Walked(np.stack(errors, axis=2), coef)

    first = int(intercept)
    centred = total.cross - first * np.outer(total.gram[0], total.cross[0] / total.weight)
    gradient = centred[first:].T / total.weight * units.y_scale[:, None] * units.scale
    curvature = total.gram.diagonal()[first:] / total.weight * units.scale**2
    weights = np.array([fold.weight for fold in folds])
    faint = like_rounding(curvature, units)
    return Terrain(
        gradient,
        curvature,
        faint,
        walk,
        weights,
        "mean squared error",
        L1_POINTS,
        of_residuals=True,
    )


def _products(sums: Sums, units: Units) -> Products:
    moments = moments_of(sums, units)
    weight = sums.extent.weight
    gram = to_numpy(moments.gram) * weight
    cross = to_numpy(moments.cross) * weight
    return Products(gram, cross, moments.squares * weight, weight)


def _times(theta: Floats, matrix: Floats) -> Floats:
    return np.asarray(theta.reshape(-1, len(matrix)) @ matrix).reshape(theta.shape)


def _mean_squares(fold: Products, theta: Floats, axes: Floats | None) -> Floats:
    """(targets, points), for θ (targets, points, p), which may be along other axes."""
    gram, cross = fold[:2] if axes is None else (axes.T @ fold.gram @ axes, axes.T @ fold.cross)
    quadratic = np.einsum("tij,tij->ti", _times(theta, gram), theta)
    linear = (theta @ cross.T[..., None])[..., 0]
    return np.asarray(np.maximum(quadratic - 2 * linear + fold.squares[:, None], 0) / fold.weight)


def _by_steps(
    gram: Floats, cross: Floats, reached: Floats, l1s: Floats, l2s: Floats, ridge: Floats
) -> Floats:
    """Each point starts from the last. `reached` is where each target was, and is moved on."""
    found = np.empty(l1s.shape)
    for theta, pull, kinks, path in zip(reached, cross.T, l1s, found, strict=True):
        for at, l2 in enumerate(l2s):
            if not at or l2 != l2s[at - 1]:
                hessian = gram + np.diag(l2 * ridge)
                quadratic = Quadratic(hessian)
                gradient = hessian @ theta - pull
            move, gradient = quadratic.step(theta, gradient, kinks[at])
            path[at] = theta = theta + move
    reached[:] = found[:, -1]
    return found


def _by_eigenvalues(
    gram: Floats, cross: Floats, l2s: Floats, ridge: Floats
) -> tuple[Floats, Floats]:
    """θ along axes that make the Hessian diagonal at every l2, and those axes.

    They are found at a middling l2, which keeps the digits of columns in very different units.
    """
    middle = np.sqrt(l2s[0] * l2s[-1])
    diagonal = gram.diagonal() + middle * ridge
    hessian = gram + np.diag(middle * ridge + np.where(diagonal > 0, DAMPING * diagonal, 1.0))
    whitening = dtrtri(np.linalg.cholesky(hessian), lower=True)[0]
    penalty = whitening * np.sqrt(middle * ridge)
    shares, axes = np.linalg.eigh(penalty @ penalty.T)
    curvature = 1 + np.outer(l2s / middle - 1, shares.clip(0, 1))
    axes = whitening.T @ axes
    return (cross.T @ axes)[:, None] / curvature, axes
