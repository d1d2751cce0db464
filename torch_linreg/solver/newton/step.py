"""Newton's step, which backs off when the cost does not fall as the curvature promised."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...support.tensors import Floats, beside, to_numpy
from ..problem import Penalty
from ..quadratic import Quadratic, violation
from .reading import Reader, Reading

COST_ROUNDING = 1e-13  # a change this small is judged by the slope instead
SUFFICIENT = 0.1  # of the promised fall: a step that only hops across the minimum gains less
FAR = 1e8  # times the size of h


class Point(NamedTuple):
    theta: Floats  # (k, p)
    cost: float  # with the penalty
    gradient: Floats  # of all but the l1 penalty


class Aim(NamedTuple):
    """The full step from a point."""

    move: Floats  # (k, p)
    length: float  # about the root mean square of its change in h
    fall: float  # how fast the cost drops as it sets out, per full step
    curvature: float  # along it
    gradient: float  # the length of what broke the optimality conditions, whitened


class Newton:
    """Every call judges the point that the last one led to. `base` is the latest that was kept."""

    reading: Reading  # of the point to be judged. The objective leaves it here.
    hessian: Floats  # of the cost alone, in whitened coordinates
    base: Point
    aim: Aim

    def __init__(self, reader: Reader, penalty: Penalty) -> None:
        self.reader = reader
        self.penalty = penalty
        self.forget()

    def forget(self) -> None:
        """For a fresh start."""
        self.curvature = self.slope = 0.0  # of a typical row
        self.travelled: Floats | float = 0.0  # the sum of the steps, in whitened coordinates
        self.restart()

    def restart(self) -> None:
        """For another cost or other rows, whose values cannot be compared with the last."""
        self.share = math.nan
        self.setbacks = 0
        self.radius = math.nan

    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        theta = to_numpy(parameters[0]).copy()
        cost = self.reading.cost + float(self.penalty(theta).sum())
        here = Point(theta, cost, to_numpy(gradients[0]))
        if math.isnan(self.share) or self._is_better(here):
            self._set_out_from(here)
        else:
            self.setbacks += 1
            self.share *= self._shortening(here)
        parameters[0].copy_(beside(self.base.theta + self.share * self.aim.move, parameters[0]))

    @property
    def noise(self) -> float:
        """How far a typical row's h is from where that row would have it."""
        return self.slope / self.curvature if self.curvature > 0 else math.inf

    @property
    def magnification(self) -> Floats:
        """For each axis, how many times a wild cell with curvature enlarges its row's slope."""
        whitened = self.curvature * self.reader.rows.count  # no whitened axis can have more
        return np.sqrt(np.fmax(self.hessian.diagonal() / whitened, 1.0))

    def far(self, theta: Floats) -> float:
        """A change in h that is beyond any minimum."""
        return FAR * max(1.0, float(np.abs(theta).max()), self.reader.target.spread)

    @property
    def has_a_sound_hessian(self) -> bool:
        """From the last descent. A sample's has no curvature for a level that it lacks."""
        return self.curvature > 0 and not self.collapsed(1e-3 * self.curvature).size

    def collapsed(self, least: float) -> Floats:
        """Columns that span the whitened directions with less curvature than this."""
        hessian = self._with_penalty()
        with suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(hessian - least * np.eye(len(hessian)))
            return hessian[:, :0]
        sizes, directions = np.linalg.eigh(hessian)
        return np.asarray(directions[:, sizes < least])

    def _is_better(self, here: Point) -> bool:
        expected = self.share * self.aim.fall
        slope = self._slope_at(here)
        if not math.isfinite(here.cost + slope):
            return False
        if expected > COST_ROUNDING * abs(self.base.cost):
            return slope <= 0 or here.cost <= self.base.cost - SUFFICIENT * expected
        return slope <= 0.8 * abs(self.aim.fall)

    def _slope_at(self, here: Point) -> float:
        move = self.aim.move
        signs = np.where(here.theta == 0, -np.sign(move), np.sign(here.theta))
        return float(((here.gradient + self.penalty.l1 * signs) * move).sum())

    def _shortening(self, here: Point) -> float:
        """To where the slope would cross zero, and by more with each setback in a row."""
        crossing = self.aim.fall / (self.aim.fall + self._slope_at(here))
        return min(crossing if crossing > 0.1 else 0.1, 0.5) / math.pow(2, self.setbacks - 1)

    def _set_out_from(self, here: Point) -> None:
        reading = self.reading
        first = math.isnan(self.share)
        self.slope = reading.slope
        if not first:
            self.travelled += self.share * self._whitened_move
        if reading.hessian is not None:
            self.hessian = reading.hessian
            self.curvature = reading.curvature
        elif not first:
            self._correct(here)
        if first:
            self.radius = min(10 * self.noise or math.inf, self.far(here.theta))
        else:
            self.radius = 2 * self.share * self.aim.length if self.setbacks else 4 * self.radius
        self.base = here
        self.share = 1.0
        self.setbacks = 0
        self.aim = self._aim()

    def _correct(self, here: Point) -> None:
        """BFGS: make the Hessian agree with how the gradient changed over the last step."""
        moved = here.theta - self.base.theta
        step = self.share * self._whitened_move
        found = self.reader.whiten(here.gradient - self.base.gradient - self.penalty.l2 * moved)
        found = found.ravel()
        expected = self.hessian @ step
        if found @ step > 0 and expected @ step > 0:
            gained = np.outer(found, found / (found @ step))
            self.hessian = self.hessian + gained - np.outer(expected, expected / (expected @ step))

    def _aim(self) -> Aim:
        (theta, _, gradient) = self.base
        reader = self.reader
        l1 = self.penalty.l1
        broken = reader.whiten(violation(theta, gradient, l1)).ravel()
        left = float(np.linalg.norm(broken / self.magnification))
        hessian = self._with_penalty()
        slope = reader.whiten(gradient).ravel()
        # As in Levenberg's method, a step where there is little curvature stays within the radius.
        damped = hessian + np.diag(np.full(len(slope), left / self.radius if left else 0.0))
        if l1.any():
            scale = np.tile(reader.P.diagonal(), len(theta))
            start = theta.ravel() / scale
            kinks = np.tile(l1, len(theta)) * scale
        else:
            start = kinks = np.zeros(len(slope))
        step = self._whitened_move = Quadratic(damped).step(start, slope, kinks)[0]
        move = reader.unwhiten(step.reshape(len(theta), -1))
        if l1.any():
            move = np.where((start + step == 0).reshape(move.shape), -theta, move)

        crosses = np.sign(theta) != np.sign(theta + move)
        growth = np.where(crosses, abs(theta + move) - abs(theta), np.sign(theta) * move)
        fall = -float(slope @ step + (l1 * growth).sum())
        length = float(np.linalg.norm(step))
        return Aim(move, length, fall, float(step @ hessian @ step) / (length**2 or 1.0), left)

    def _with_penalty(self) -> Floats:
        """And with a curvature along what the cost ignores, so that nothing drifts there."""
        reader = self.reader
        flat = self.reader.target.flat
        k = len(self.base.theta)
        hessian = self.hessian
        if self.penalty.l2.any():
            ridge = reader.whiten(reader.whiten(np.diag(self.penalty.l2)).T)
            hessian = hessian + np.kron(np.eye(k), ridge)
        if flat.size:
            typical = hessian.diagonal().reshape(k, -1).mean(axis=0)
            held = typical * (self.penalty.l1 == 0) if self.penalty.l1.any() else typical
            hessian = hessian + np.kron(flat @ flat.T, np.diag(held))
        return hessian
