"""What an error in a coefficient is measured against, and how much of one rounding can leave.

This is on the host, in NumPy, where so many small operations are quickest.
"""

import math
from functools import lru_cache

import numpy as np

from ..support.double_double import EPSILON
from ..support.parallel import one_blas_thread
from ..support.tensors import Floats, beside, native, on_host
from .coordinates import Coordinates
from .problem import Problem

NEGLIGIBLE = 1e-14  # of the largest effect: an error this small passes even for a coefficient of 0
STDERR_ROWS = 10_000  # more rows do not tighten the tolerance of a coefficient near zero


class Gauge:
    def __init__(
        self, problem: Problem, coordinates: Coordinates, typical: Floats | None = None
    ) -> None:
        """`typical` has the spreads that effects are measured by, if wild cells count for less."""
        self.typical = coordinates.spread if typical is None else typical
        self.problem = problem
        self.units = problem.units
        P = native(coordinates.P)
        # How far each coefficient moves per unit of whitened gradient, and per unit of effect.
        self.spread = coordinates.spread
        self.reach = coordinates.reach.copy()
        self.per_effect = 1 / np.where(self.spread > 0, self.spread, np.inf)
        with one_blas_thread(len(P) ** 2):
            if self.units.intercept:
                self.reach[0] = lengths(on_host(beside(self.units.origin, P) @ P))
                self.per_effect[0] = lengths(self.per_effect * self.units.origin)
            # And how far with a unit of rounding in each term of the gradient, by a few trials.
            trials = on_host(beside(_trials(len(P)) * self.spread, P) @ P @ P.T)
        self.sensitivity = lengths(self.as_reported(trials).T) / len(trials) ** 0.5

    def as_reported(self, theta: Floats) -> Floats:
        """With the intercept taken at x = 0, as the user sees it, and not at the mean row."""
        reported = theta.copy()
        if self.units.intercept:
            reported[:, 0] = (theta * self.units.origin).sum(axis=1)
        return reported

    def values(self, theta: Floats) -> Floats:
        """The coefficients' own sizes."""
        values = self.as_reported(theta)
        if self.units.intercept:
            values[:, 0] += self.units.y_shift / self.units.y_scale
        return np.abs(values)

    def least_sizes(self, theta: Floats, noise: Floats, tolerance: float) -> Floats:
        """A coefficient near zero is measured against its standard error instead of itself."""
        largest = np.abs(theta * self.typical).max(axis=1, keepdims=True)
        stderr = noise * self.reach / math.sqrt(min(self.problem.rows.count, STDERR_ROWS))
        negligible = NEGLIGIBLE / tolerance * np.maximum(largest, noise) * self.per_effect
        return np.asarray(np.maximum(np.minimum(stderr, largest * self.per_effect), negligible))

    def relative(self, move: Floats, theta: Floats, noise: Floats, tolerance: float) -> float:
        """The most that this move changes any coefficient, over that coefficient's size."""
        size = np.maximum(self.values(theta), self.least_sizes(theta, noise, tolerance))
        return worst_share(np.abs(self.as_reported(move)), size)

    def effects(self, theta: Floats) -> Floats:
        """(k, 1): the length of each target's effects, which are coefficients times spreads."""
        return lengths(theta * self.spread)[:, None]

    def rounding(self, theta: Floats, terms: Floats, roundoff: float) -> Floats:
        """Rounding in the gradient can hold the steps at a wrong point, where they look finished.

        No credit is taken for averaging over rows, because rows that repeat round alike.
        """
        in_residuals = min(roundoff, EPSILON) * self.effects(theta) / len(self.spread) ** 0.5
        return np.asarray(roundoff * terms * self.sensitivity + in_residuals * self.reach)


def worst_share(errors: Floats, sizes: Floats) -> float:
    return float(np.where(errors == 0, 0.0, errors / sizes).max())


def lengths(rows: Floats) -> Floats:
    return np.asarray(np.sqrt((rows * rows).sum(axis=-1)))


@lru_cache(maxsize=4)
def _trials(size: int) -> Floats:
    return np.random.default_rng(0).standard_normal((16, size))
