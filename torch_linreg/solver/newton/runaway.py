"""Notice that a cost has no minimum, as when the classes are separated."""

import math

import numpy as np

from ...costs import Cost, Likelihood, Poisson
from ...errors import NoMinimumError, option
from ...support.tensors import Floats
from ...support.text import quoted
from ..derivatives import totals_of
from .step import Newton

COLLAPSED = 1e-4  # of the first curvature
FADED = 1e-10
MAX_OVERFLOWS = 20
MARCH = 10  # steps in a row, each as long as the last and of less use


class Runaway:
    """The steps then keep their length, while the curvature along them fades."""

    def __init__(self, newton: Newton) -> None:
        self.newton = newton
        self.first_curvature = math.nan
        self.fall = math.inf
        self.streak = 0
        self.overflows = 0
        self.march: Floats | None = None  # its direction

    def check(self) -> None:
        """After each step."""
        newton = self.newton
        aim = self.newton.aim
        if math.isnan(self.first_curvature):
            self.first_curvature = newton.curvature
        fading = 0.05 * self.fall < aim.fall < 0.9 * self.fall
        self.fall = aim.fall
        collapsed = aim.curvature <= COLLAPSED * self.first_curvature and aim.fall > 0
        self.streak = self.streak + 1 if fading and collapsed else 0
        if self.streak >= MARCH and not self._is_held(aim.move):
            self.march = aim.move
        if collapsed:
            self._look_along(aim.move, aim.length)

    def conclude(self, at_a_point: bool) -> None:
        """A step may have leapt to where nothing is left to see of the cost, not even its slope.

        And a cost that overflows far away shows only its march.
        """
        newton = self.newton
        if newton.reader.target.of_residuals or math.isnan(self.first_curvature):
            return
        faded = newton.collapsed(FADED * self.first_curvature)
        gone = faded @ (faded.T @ np.broadcast_to(newton.travelled, len(faded)))
        if gone.any():
            move = newton.reader.unwhiten(gone.reshape(len(newton.base.theta), -1))
            self._look_along(move, float(np.linalg.norm(gone)))
        if self.march is not None and not at_a_point:
            raise self._error(self.march)
        if self.overflows > MAX_OVERFLOWS and not at_a_point:
            raise NoMinimumError(
                "The cost has no minimum where it is finite: it falls until it becomes infinite or "
                "NaN. Write it so that it cannot overflow: log(1 + eˣ) as softplus. If classes are "
                f"separated, give {option('l2')} a small penalty too."
            )

    def _is_held(self, move: Floats) -> bool:
        """Whether a penalty will stop it in the end."""
        penalty = self.newton.penalty
        effects = np.abs(move * self.newton.reader.coordinates.spread)
        return bool((effects * (penalty.l1 + penalty.l2 > 0)).max() > 1e-3 * effects.max())

    def _look_along(self, move: Floats, length: float) -> None:
        """Raise if the cost has not risen even a long way off."""
        newton = self.newton
        base = self.newton.base
        target = self.newton.reader.target
        if target.of_residuals or (isinstance(target.cost, Likelihood) and self._is_held(move)):
            return
        far = base.theta + move * (newton.far(base.theta) / length)
        here, there = (
            newton.reader.read(totals_of(target.cost), at, False).cost + newton.penalty(at).sum()
            for at in (base.theta, far)
        )
        if there <= here + 1e-3 * newton.slope:
            raise self._error(move)

    def _error(self, move: Floats) -> NoMinimumError:
        reader = self.newton.reader
        first = int(reader.units.intercept)
        names = reader.rows.schema.names
        effects = np.abs(move * reader.coordinates.spread).max(axis=0)
        order = [j for j in np.argsort(-effects[first:]) if effects[first + j] > effects.max() / 50]
        if not order:
            return NoMinimumError(
                "The cost has no minimum: it falls for ever as the intercept moves. Check that the "
                "target is within its domain and has more than one outcome."
            )
        columns = [names[j] if names else f"x{j}" for j in order]
        error = separated_by(columns, reader.target.cost)
        if first and np.abs(move @ reader.units.origin).max() > effects.max() / 50:
            error.against_zero = columns
        return error


def separated_by(columns: list[str], cost: Cost) -> NoMinimumError:
    remedy = f"Give {option('l2')} a small penalty, such as 0.001, or leave out such a column."
    if isinstance(cost, Likelihood):
        what = "rows that count zero" if isinstance(cost, Poisson) else "classes"
        return NoMinimumError(
            f"The {what} are separated by {quoted(columns)}: some rows can be predicted perfectly, "
            f"so the coefficients grow for ever and the cost has no minimum. {remedy}"
        )
    return NoMinimumError(
        "The cost has no minimum, or no single one: it never rises as the coefficients of "
        f"{quoted(columns)} grow, as when classes are separated. Check the cost and y. {remedy}"
    )
