"""Notice that a cost has no minimum, as when the classes are separated."""

import math

import numpy as np

from ...costs import Logistic, Poisson, Softmax
from ...errors import NoMinimumError
from ...support.options import option
from ...support.tensors import Floats
from ...support.text import quoted
from .derivatives import totals_of
from .step import Newton

COLLAPSED = 1e-4  # of the first curvature
FAR = 1e8  # times the size of h
MAX_OVERFLOWS = 20
MARCH = 10  # steps in a row, each as long as the last and of less use


class Runaway:
    """The steps then keep their length, while the curvature along them fades."""

    def __init__(self, newton: Newton) -> None:
        self.newton, self.first, self.first_curvature = newton, math.nan, math.nan
        self.fall, self.streak, self.overflows = math.inf, 0, 0
        self.march: Floats | None = None  # its direction

    def check(self) -> None:
        """Looks far along a step that has little curvature, to see if the cost ever rises."""
        newton, aim, base = self.newton, self.newton.aim, self.newton.base
        if math.isnan(self.first):
            self.first, self.first_curvature = base.cost, newton.curvature
        fading, self.fall = 0.05 * self.fall < aim.fall < 0.9 * self.fall, aim.fall
        collapsed = aim.curvature <= COLLAPSED * self.first_curvature and aim.fall > 0
        if not collapsed or newton.reader.target.of_residuals:
            self.streak = 0
            return
        self.streak = self.streak + 1 if fading else 0
        self.march = aim.move if self.streak >= MARCH else self.march
        far = base.theta + aim.move * (FAR * max(1.0, np.abs(base.theta).max()) / aim.length)
        reading = newton.reader.read(totals_of(newton.reader.target.cost), far, curved=False)
        if reading.cost + newton.penalty(far).sum() <= base.cost + 1e-3 * (self.first - base.cost):
            raise self._error(aim.move)

    def note_a_setback(self) -> None:
        self.overflows += not math.isfinite(self.newton.reading.cost)
        if self.overflows > MAX_OVERFLOWS:
            raise NoMinimumError(
                "The cost has no minimum where it is finite: it falls until it becomes infinite or "
                "NaN. Write it so that it cannot overflow: log(1 + eˣ) as softplus. If classes are "
                f"separated, give {option('l2')} a small penalty too."
            )

    def conclude(self) -> None:
        """For a run that can go no further. A cost that overflows far away shows only its march."""
        if self.march is not None:
            raise self._error(self.march)

    def _error(self, move: Floats) -> NoMinimumError:
        reader = self.newton.reader
        first, names, cost = (
            int(reader.units.intercept),
            reader.rows.schema.names,
            reader.target.cost,
        )
        effects = np.abs(move * reader.coordinates.spread).max(axis=0)
        order = [j for j in np.argsort(-effects[first:]) if effects[first + j] > effects.max() / 50]
        if not order:
            return NoMinimumError(
                "The cost has no minimum: it falls for ever as the intercept moves. Check that the "
                "target is within its domain and has more than one outcome."
            )
        columns = quoted(names[j] if names else f"x{j}" for j in order)
        remedy = f"Give {option('l2')} a small penalty, such as 0.001, or leave out such a column."
        if isinstance(cost, Logistic | Softmax | Poisson):
            what = "rows that count zero" if isinstance(cost, Poisson) else "classes"
            return NoMinimumError(
                f"The {what} are separated by {columns}: some rows can be predicted perfectly, so "
                f"the coefficients grow for ever and the cost has no minimum. {remedy}"
            )
        return NoMinimumError(
            "The cost has no minimum, or no single one: it never rises as the coefficients of "
            f"{columns} grow, as when classes are separated. Check the cost and y. {remedy}"
        )
