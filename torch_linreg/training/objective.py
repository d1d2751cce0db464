"""The objective that `train` gives the loop: the cost of the model's prediction for a batch."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..costs import Cost
from ..loop import Objective
from ..support.compat import MEAN, huber_loss
from ..support.devices import autocasting
from ..support.tensors import Batch
from .backward import Backward, with_gradients
from .lockstep import of_all_ranks
from .modes import is_least_squares
from .refusals import refusing_hidden_layers
from .scoring import cost_of_batch
from .task import Task

MANY_STEPS = 100  # in an epoch


def objective_of(task: Task, backward: Backward) -> Objective[nn.Module, Any]:
    cost = refusing_hidden_layers(task.cost if task.arrays else task.checked_cost)
    if task.ranks.group is not None:
        return of_all_ranks(task, cost, backward)
    if backward.is_scaled:
        return partial(_with_scaled_backward, cost, backward)
    if _is_a_long_run_of_a_line(task):
        return _half_mean_square(task.model)
    return partial(cost_of_batch, cost)


def _with_scaled_backward(cost: Cost, backward: Backward, model: nn.Module, batch: Batch) -> Tensor:
    loss = cost_of_batch(cost, model, batch)
    return with_gradients(loss, backward(loss, model))


def _is_a_long_run_of_a_line(task: Task) -> bool:
    if task.arrays is None or not is_least_squares(task.model, task.cost):
        return False
    X = task.arrays.X
    y = task.arrays.y
    matched = y.ndim <= X.ndim == 2 and X.dtype == y.dtype and not autocasting(X.device)
    return matched and (task.arrays.steps or 0) >= MANY_STEPS


def _half_mean_square(line: Any) -> Objective[nn.Module, Batch]:
    """`cost(line(X), y)`. A line's step is so short that its time goes on checks and graph nodes.

    Huber's cost is r²/2 for residuals up to a limit, here infinite, and is one node and not four.
    """
    weight = line.weight
    bias = line.bias

    def objective(_: nn.Module, batch: Batch) -> Tensor:
        y = batch.y if batch.y.ndim == 2 else batch.y[:, None]
        return huber_loss(nn.functional.linear(batch.X, weight, bias), y, MEAN, math.inf)

    return objective
