"""The objective that `train` gives the loop: the cost of the model's prediction for a batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..loop import Objective
from ..support.devices import autocasting
from ..support.tensors import Batch
from .backward import Backward, with_gradients
from .lockstep import of_all_ranks
from .modes import is_plain
from .scoring import cost_of_batch
from .task import Task

huber: Callable[..., Tensor] = torch._C._nn.huber_loss  # nn.functional's, without its checks
MEAN = 1  # the number of that reduction


def objective_of(task: Task, backward: Backward) -> Objective[nn.Module, Any]:
    if task.ranks.group is not None:
        return of_all_ranks(task, backward)
    if backward.is_scaled:
        return partial(_with_scaled_backward, task.cost, backward)
    if _is_a_line_on_arrays(task):
        return _half_mean_square
    return partial(cost_of_batch, task.cost)


def _with_scaled_backward(cost: Cost, backward: Backward, model: nn.Module, batch: Batch) -> Tensor:
    loss = cost_of_batch(cost, model, batch)
    return with_gradients(loss, backward(loss, model))


def _is_a_line_on_arrays(task: Task) -> bool:
    if task.arrays is None or not is_plain(task.model) or task.cost is not half_mse:
        return False
    X, y = task.arrays.X, task.arrays.y
    return X.ndim == 2 and X.dtype == y.dtype and not autocasting(X.device)


def _half_mean_square(model: Any, batch: Batch) -> Tensor:
    """`cost(model(X), y)`. A line's step is so short that its time goes on checks and graph nodes.

    Huber's cost is r²/2 for residuals up to a limit, here infinite, and is one node and not four.
    """
    prediction = nn.functional.linear(batch.X, model.weight, model.bias)
    y = batch.y if batch.y.ndim == 2 else batch.y[:, None]
    return huber(prediction, y, MEAN, math.inf)
