"""One target's run of the loop."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
from torch import Tensor

from ...costs import Likelihood
from ...history import History
from ...loop import descend
from ...model import LinearModel
from ...rows.source import Rows
from ...support.tensors import Floats, beside, to_numpy
from ..derivatives import Totals
from ..gauge import Gauge
from ..passes.one_pass import one_pass
from ..problem import Penalty
from ..quadratic import unthreaded
from ..solution import model_at_zero
from .reading import Reader
from .step import Newton


class TargetRun:
    """A model in standard units, and what each of its descents leaves for the next."""

    def __init__(self, reader: Reader, penalty: Penalty, gauge: Gauge, max_steps: int) -> None:
        self.newton = Newton(reader, penalty)
        self.gauge = gauge
        self.max_steps = max_steps
        self.target = reader.target
        self.model, self.history = model_at_zero(self.target.outputs, reader.coordinates)
        self.cost = self.target.cost  # which for Huber's comes to have a δ
        self.width = 0.0  # over which the cost was last rounded off, if it had to be
        self.may_round = self.target.outputs == 1 and not isinstance(self.cost, Likelihood)
        self.error = math.inf  # of the worst coefficient, as last estimated
        self.gradient_limit = math.inf  # a descent stalls where the whitened gradient is longer

    @property
    def reader(self) -> Reader:
        return self.newton.reader

    @property
    def theta(self) -> Floats:
        return to_numpy(self.model.weight).copy()

    @property
    def size(self) -> float:
        """The largest term of h, as a root mean square. It sets the rounding of the residuals."""
        return float(np.abs(self.theta * self.gauge.typical).max())

    def move_to(self, theta: Floats) -> None:
        self.model.weight.detach().copy_(beside(theta, self.model.weight))

    def turn_to(self, rows: Rows) -> None:
        self.newton.reader = self.reader.on(rows)

    def go_on_with(self, penalty: Penalty) -> None:
        """With its steps counted afresh, and no path kept."""
        self.newton.penalty = penalty
        self.history = History({})

    def go(self, totals: Totals, batches: Iterable[bool]) -> None:
        """Each batch is all the rows, and says whether to find their Hessian too."""
        self.newton.restart()
        with unthreaded(self.model.weight.numel()):
            descend(
                self.model, partial(self._objective, totals), batches, self.newton, self.history
            )

    def _objective(self, totals: Totals, model: LinearModel, curved: bool) -> Tensor:
        def read(theta: Tensor) -> tuple[Tensor, Tensor]:
            found = self.newton.reading = self.reader.read(totals, to_numpy(theta), curved)
            return beside(np.array([found.cost]), theta), beside(found.gradient, theta)

        return one_pass(model.weight, read).sum() + self.newton.penalty(model.weight).sum()
