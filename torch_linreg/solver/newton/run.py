"""One target's run of the loop, and when it stops."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ...costs import squares
from ...errors import InputError
from ...history import History
from ...loop import descend
from ...model import LinearModel
from ...support.native import beside
from ...support.tensors import Batch, Floats, to_numpy
from ..gauge import Gauge
from ..passes.one_pass import one_pass
from ..problem import Penalty
from ..quadratic import unthreaded
from .derivatives import Totals, totals_of
from .reading import Reader
from .runaway import Runaway
from .step import Newton

Outcome: TypeAlias = Literal["converged", "stalled", "out of steps", "kinked"]

AIM = 1e-10  # the relative error to stop at
TOLERANCE = 1e-8  # and the most that passes, if rounding stops the run sooner
CHEAP = 2e7  # rows × coefficients²: up to here every step has a Hessian of its own
MAX_SETBACKS = 25  # beyond which a cost is too sharp for its curvature to guide the steps
OPTIMAL = 1e-14  # of a row's slope: a gradient this small is rounding


class TargetRun:
    """A model in standard units. Its reader and its penalty may be changed between descents."""

    def __init__(self, reader: Reader, penalty: Penalty, gauge: Gauge, max_steps: int) -> None:
        self.newton, self.gauge, self.max_steps = Newton(reader, penalty), gauge, max_steps
        self.target, size = reader.target, reader.units.size
        self.model = LinearModel(size, self.target.outputs, bias=False)
        self.model.weight = nn.Parameter(reader.coordinates.P.new_zeros(self.target.outputs, size))
        self.history = History({"theta": self.model.weight}, whole=True)
        self.cost = self.target.cost  # which for Huber's comes to have a δ
        self.width = 0.0  # over which the cost was last rounded off, if it had to be
        self.error, self.steepest = math.inf, 0.0
        self.primed = False  # whether the Hessian of the last descent will do to start the next

    @property
    def reader(self) -> Reader:
        return self.newton.reader

    @property
    def theta(self) -> Floats:
        return to_numpy(self.model.weight).copy()

    def move_to(self, theta: Floats) -> None:
        self.model.weight.detach().copy_(beside(theta, self.model.weight))

    def start(self) -> None:
        """At the best of a few constant predictions, so that nothing overflows on the way there."""
        target, theta = self.target, np.zeros_like(self.theta)
        mean, totals, overflows = target.mean, totals_of(target.cost), False
        if self.reader.units.intercept and not target.of_residuals:
            levels = np.array([0 * mean, mean, np.log(mean), np.log(mean / (1 - mean))])
            levels = levels[np.isfinite(levels).all(axis=1)]
            levels -= levels @ target.flat @ target.flat.T

            def costs(batch: Batch) -> Tensor:
                y, constants = target.of(batch), beside(levels, batch.y)
                each = (totals(h.expand(len(y), -1), y, batch.weights)[0] for h in constants)
                return torch.stack(list(each))

            found = to_numpy(self.reader.rows.total(costs))
            theta[:, 0] = levels[np.where(np.isfinite(found), found, np.inf).argmin()]
            overflows = not np.isfinite(found).any()
        self.move_to(theta)
        if (
            overflows and target.classes is None
        ):  # as a cost of the residuals may, while they are large
            self.go(totals_of(squares), TOLERANCE)

    def go(self, totals: Totals, aim: float, enough: Callable[[], bool] | None = None) -> Outcome:
        """Until the error is within `aim`, or the step just taken was `enough`."""
        self.newton.restart()
        self.outcome: Outcome = "out of steps"
        batches = self._batches(aim, enough)
        with unthreaded(self.model.weight.numel()):
            descend(
                self.model, partial(self._objective, totals), batches, self.newton, self.history
            )
        return self.outcome

    def relative(self, move: Floats, noise: float) -> float:
        return self.gauge.relative(move, self.theta, np.array([[noise]]), AIM)

    def _objective(self, totals: Totals, model: LinearModel, curved: bool) -> Tensor:
        def read(theta: Tensor) -> tuple[Tensor, Tensor]:
            found = self.newton.reading = self.reader.read(totals, to_numpy(theta), curved)
            return beside(np.array([found.cost]), theta), beside(found.gradient, theta)

        return one_pass(model.weight, read).sum() + self.newton.penalty(model.weight).sum()

    def _batches(self, aim: float, enough: Callable[[], bool] | None) -> Iterator[bool]:
        """Each is all the rows, and says whether to find their Hessian too."""
        newton, runaway = self.newton, Runaway(self.newton)
        cheap = enough or self.reader.rows.count * self.model.weight.numel() ** 2 <= CHEAP
        curved, self.primed = bool(cheap or not self.primed), False
        lengths, setbacks, idle, least = list[float](), 0, 0, math.inf
        while len(self.history) < self.max_steps:
            yield curved
            if newton.setbacks:
                runaway.note_a_setback()
                curved, setbacks, idle = True, setbacks + 1, idle + 1
            else:
                self._require_finite()
                runaway.check()
                lengths.append(newton.aim.length)
                shrinking = np.divide(lengths[1:], lengths[:-1])[-2:].max(initial=0.0)
                curved = bool(cheap or (lengths[1:] and lengths[-1] > lengths[-2] / 4))
                self.error = self._error(aim, 4 * shrinking if len(lengths) > 2 else 1.0, runaway)
                progress = newton.aim.fall > 1e-13 * abs(newton.base.cost) or self.error < least / 2
                idle, least = 0 if progress else idle + 1, min(least, self.error)
                if enough() if enough else self.error <= aim:
                    self.outcome = "converged"
                    return
            passable = self.error <= max(aim, TOLERANCE) and not enough
            sharp = setbacks > MAX_SETBACKS or not newton.curvature > 0
            stuck = idle >= (2 if passable else 25) or newton.setbacks > 12
            if stuck or (sharp and not enough and self.target.outputs == 1):
                runaway.conclude()
                self.move_to(newton.base.theta)
                self.outcome = "converged" if passable else "kinked" if sharp else "stalled"
                return
        runaway.conclude()

    def _error(self, aim: float, share_left: float, runaway: Runaway) -> float:
        """A short step is evidence only beside a small gradient: a sharp bend also makes one."""
        newton = self.newton
        noise = newton.noise if newton.curvature > 0 else 0.0
        self.steepest = max(self.steepest, newton.slope)
        rounding = OPTIMAL * newton.curvature * float(np.abs(newton.base.theta).max())
        if newton.aim.gradient > 1e4 * aim * self.steepest + rounding:
            return max(newton.aim.gradient / self.steepest, 2 * TOLERANCE)
        error = self.relative(newton.aim.move, noise) * min(share_left, 1.0)
        if error > aim and newton.aim.gradient <= OPTIMAL * newton.slope:
            runaway.conclude()
            if self.reader.coordinates.condition * OPTIMAL <= TOLERANCE:
                self.move_to(newton.base.theta)  # the minimum is flat, and this is on it
                return 0.0
        return error

    def _require_finite(self) -> None:
        if not math.isfinite(self.newton.base.cost + self.newton.aim.gradient):
            self.reader.rows.extent()  # which locates a number that is not finite
            raise InputError(
                "The cost or its gradient is not finite where the fit starts. Check that y is "
                "within its domain, and write it so that it cannot overflow: log(1 + eˣ) as "
                "softplus."
            )
