"""The one driver of `fit`, which runs the loop with an objective, a step and a stop.

    objective(model, rows)            gives an Evaluation, whose costs autograd differentiates
    step(θ, gradient, evaluation)     moves θ, and gives a record of the move
    stop(record)                      gives a Verdict

θ, its gradient and a step's own state are tensors on the rows' device. The record is on the host,
and an ordinary step waits for the device only to fetch it. There are more waits in a descent's
first step, under l1, for a Hessian that needs more damping, and in a test for separation.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..families import Family, Target
from ..history import History
from ..loop import descend
from ..model import LinearModel
from ..rows.operator import Block, Operator, sandwich_width
from ..rows.source import Rows
from ..support.parallel import added
from ..support.tensors import (
    Batch,
    Floats,
    Native,
    in_torch,
    in_type,
    library,
    native,
    to_device,
    to_numpy,
    with_gradient,
)
from .preconditioners import Preconditioner
from .problem import Penalty

Status: TypeAlias = Literal["converged", "stalled", "kinked", "out of steps"]
Form = TypeVar("Form")  # of the rows: in memory, behind an operator, or condensed
Record = TypeVar("Record")


class Evaluation(NamedTuple):
    """This is the objective at one θ. Newton's step needs more of it than the costs."""

    costs: Tensor  # (targets,), each a weighted mean over the rows plus the penalty
    squared_slope: Any = None  # the mean square of a row's slope by h
    curvatures: Any = None  # (2,), the mean of a row's curvature by h, and that of its size
    hessian: Any = None  # of the cost alone, whitened. It and `curvatures` come only on request.

    @property
    def slope(self) -> Tensor:
        return cast(Tensor, self.squared_slope.sqrt())


class SquaresRecord(NamedTuple):
    """This records one step of least squares, for all k targets."""

    theta: Floats  # (k, p), after the step
    move: Floats  # (k, p), the estimate of θ's error before it
    gradient: Floats  # (k,), its whitened length
    cost: Floats  # (k,), before the step
    violation: float = math.inf  # of l1's optimality conditions, over the target's spread

    @property
    def cost_after(self) -> Floats:
        """In whitened coordinates, a full step lowers the cost by half its squared length."""
        return np.maximum(self.cost - self.gradient**2 / 2, 0)


class Point(NamedTuple):
    """This is a point that Newton's method kept, with the full step from it."""

    theta: Floats  # (k, p)
    move: Floats  # (k, p), the full step
    lengths: tuple[float, ...]  # of the full steps from each point so far, in whitened units
    radius: float  # about the most that this step was allowed to change h
    cost: float  # with the penalty
    slope: float  # a row's, by h, as a root mean square
    curvature: float  # a row's, by h, as a mean
    gradient: float  # the whitened length of what breaks the optimality conditions
    fall: float  # how fast the cost drops as the step sets out, per full step
    curvature_along: float  # the step
    magnification: float  # how many times wild cells with curvature enlarge their rows' slopes

    @property
    def length(self) -> float:
        """Return about the root mean square of the step's change in h."""
        return self.lengths[-1]

    def shrinking(self, steps: int) -> float:
        """Return the largest ratio of a step to the one before, among the latest."""
        latest = self.lengths[-steps - 1 :]
        return float(np.divide(latest[1:], latest[:-1]).max(initial=0.0))


class NewtonRecord(NamedTuple):
    point: Point  # the latest that was kept
    is_kept: bool  # whether that is where the last step led. If not, that step was shortened.
    overflows: bool  # whether the cost there was not finite


class Verdict(NamedTuple):
    """A verdict is what a stop makes of a step.

    Its status is that of a run which ends here. So one that is not final says "out of steps".
    """

    is_final: bool
    status: Status = "out of steps"
    error: float = math.inf  # the estimated relative error of the worst coefficient
    gradient: float = math.nan  # the length of the whitened gradient


def after_one_step(record: object) -> Verdict:
    """Stop at once, with no test of convergence."""
    return Verdict(is_final=True)


class Run:
    """A run has a model in standard units, whose weight is θ, and the steps that it has taken."""

    keeps_path = True  # whether its history has θ at every step

    def __init__(self, outputs: int, size: int, device: torch.device, max_steps: int) -> None:
        self.model = LinearModel(size, outputs, bias=False)
        start = torch.zeros(outputs, size, dtype=torch.float64, device=device)
        self.model.weight = nn.Parameter(start)
        self.max_steps = max_steps
        self.forget_steps()

    def forget_steps(self) -> None:
        self.history = History({"theta": self.model.weight} if self.keeps_path else {}, whole=True)
        self.costs: list[Tensor] = []  # of each target, before each step

    def descend(
        self,
        objective: Callable[[LinearModel, Form], Evaluation],
        rows: Form,
        step: Callable[[Tensor, Tensor, Evaluation], Record],
        stop: Callable[[Record], Verdict],
    ) -> Verdict:
        """Give the loop all the rows as each batch, until a verdict is final or steps run out."""
        evaluation: Evaluation
        verdict = Verdict(is_final=False)
        records: list[Record] = []

        def loss(model: LinearModel, batch: Form) -> Tensor:
            nonlocal evaluation
            evaluation = objective(model, batch)
            self.costs.append(evaluation.costs.detach())
            return evaluation.costs.sum()  # each target has its own rows of θ

        def update(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
            records.append(step(parameters[0], gradients[0], evaluation))

        def batches() -> Iterator[Form]:
            nonlocal verdict
            while not verdict.is_final and self.has_steps_left:
                yield rows
                verdict = stop(records.pop())

        descend(self.model, loss, batches(), update, self.history)
        return verdict

    @property
    def has_steps_left(self) -> bool:
        return len(self.costs) < self.max_steps

    @property
    def theta(self) -> Floats:
        """Return a copy of θ on the host."""
        return to_numpy(self.model.weight).copy()

    def move_to(self, theta: Floats | Tensor) -> None:
        self.model.weight.detach().copy_(in_torch(theta))

    def path(self, final_costs: Floats, steps: int) -> tuple[Floats, Floats]:
        """Return θ and the costs before each of so many steps, and after the last.

        A run that has taken fewer stays where it ended. One that keeps no path has only its last θ.
        """
        self.history.mark()
        at = np.minimum(np.arange(steps + 1), len(self.costs))
        costs = np.vstack([to_numpy(torch.stack(self.costs)), final_costs])
        path = self.history.parameters["theta"][at] if self.keeps_path else self.theta[None]
        return path, costs[at]


@dataclass(frozen=True)
class Objective:
    """The objective is the weighted mean of one target's cost over the rows, plus the penalty."""

    operator: Operator
    target: Target
    penalty: Penalty
    preconditioner: Preconditioner
    dtype: torch.dtype = torch.float64  # of the products with Z, for `first_order`

    def __call__(self, model: LinearModel, rows: Block | Operator, curved: bool) -> Evaluation:
        """Evaluate it for the loop, and with its Hessian if `curved`."""
        if isinstance(rows, Block):
            # A small problem is as a learner writes it: the cost of the model's prediction.
            total, _, *sums = self._row_sums(rows, model(rows.Z), curved)
            found = self._means(total, *sums)
        else:
            # The graph of many rows would not fit in memory, so a pass adds up their gradient.
            found, gradient = self.at(model.weight.detach(), curved)
            costs = with_gradient(found.costs, gradient.flatten(), model.weight.flatten())
            found = found._replace(costs=costs)
        if self.penalty:
            return found._replace(costs=found.costs + self.penalty(model.weight).sum())
        return found

    def first_order(self, model: LinearModel, rows: Block | Operator) -> Evaluation:
        """Evaluate it for steps that need only its gradient, with the family's quickest slopes."""
        theta = model.weight.detach()

        def of(block: Block) -> tuple[Native, ...]:
            batch = block.batch
            h = block.matvec(theta)
            total, slope = self.target.family.slopes(h, self.target.y(batch), batch.weights)
            weighted = native(slope)
            if batch.weights is not None:
                weighted = weighted * in_type(native(batch.weights), slope.dtype)
            squares = library(weighted).einsum("ij,ij->", weighted, native(slope))
            return native(block.rmatvec(in_torch(weighted))), native(total)[None], squares[None]

        if isinstance(rows, Block):
            sums = of(rows)
            if progress := self.operator.rows.progress:  # which a pass would have told
                progress(len(rows.batch.X), len(rows.batch.X))
        else:
            sums = rows.plain_total(of, added, len(theta), self.dtype)
        gradient, cost, squares = (each / self.operator.rows.total_weight for each in sums)
        if self.penalty:
            l1, l2 = map(native, self.penalty.tensors)
            at = native(theta)
            gradient += l2 * at
            cost += (at * at).sum(0) @ l2 / 2 + (abs(at).sum(0) @ l1 if self.penalty.has_l1 else 0)
        costs = with_gradient(
            in_torch(cost), in_torch(gradient.reshape(-1)), model.weight.flatten()
        )
        return Evaluation(costs, in_torch(in_type(squares, torch.float64))[0])

    def at(self, theta: Tensor, curved: bool = False) -> tuple[Evaluation, Tensor]:
        """Evaluate the cost and its gradient in one pass, without the penalty.

        Autograd differentiates by each row's h, and the chain rule takes that on to θ.
        """

        def of(block: Block) -> tuple[Tensor, ...]:
            total, slope, *sums = self._row_sums(block, block.matvec(theta), curved)
            return block.rmatvec(slope), total.detach(), *sums

        k = len(theta)
        width = sandwich_width(k, self.preconditioner.size) if curved else 0
        gradient, *sums = self.operator.total(of, vectors=None if curved else k, width=width)
        return self._means(*sums), gradient / self.operator.rows.total_weight

    def cost(self, theta: Floats, penalised: bool = True) -> float:
        """Evaluate the cost alone, for θ on the host."""
        at = to_device(theta, self.operator.rows.device)

        def of(block: Block) -> Tensor:
            y = self.target.y(block.batch)
            return self.target.family.total(block.matvec(at), y, block.batch.weights)

        mean = self.operator.total(of, vectors=len(at)) / self.operator.rows.total_weight
        return float(mean + self.penalty(at).sum() if penalised else mean)

    def residuals(self, theta: Tensor, batch: Batch) -> Tensor:
        return self.target.y(batch) - Block(batch, self.operator.units).matvec(theta)

    def far(self, theta: Floats) -> float:
        """Return a change in h that is beyond any minimum."""
        return 1e8 * max(1.0, float(np.abs(theta).max()), self.target.spread)

    def on(self, rows: Rows) -> "Objective":
        """Return the objective for some of the same rows."""
        return replace(self, operator=self.operator._replace(rows=rows))

    def under(self, family: Family) -> "Objective":
        """Return the objective for another cost of the same target."""
        return replace(self, target=replace(self.target, family=family))

    def _row_sums(self, block: Block, h: Tensor, curved: bool) -> list[Tensor]:
        """Return the total cost, each row's weighted slope, and the sums behind an Evaluation."""
        batch = block.batch
        y = self.target.y(batch)
        total, slope, curvature = self.target.family.derivatives(h, y, batch.weights, curved)
        weighted = batch.weigh(slope)
        sums = [total, weighted, (weighted * slope).sum()]
        if curvature is not None:
            c = batch.weigh(curvature.flatten(1)).view_as(curvature)
            own = c.diagonal(0, 1, 2)
            sums.append(torch.stack([own.sum(), own.abs().sum()]))
            sums.append(block.rotated(self.preconditioner.row_basis).sandwich(c))
        return sums

    def _means(self, *sums: Tensor) -> Evaluation:
        cost, squared_slope, *second = (each / self.operator.rows.total_weight for each in sums)
        if not second:
            return Evaluation(cost[None], squared_slope)
        hessian = self.preconditioner.whiten_products(second[1])
        return Evaluation(cost[None], squared_slope, second[0], hessian)
