"""The cost of a batch, and of all the rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import InputError, LinregError, plain_memory_errors
from ..support.matching import row_by_row
from ..support.tensors import Batch
from .modes import evaluating, is_plain
from .task import Task

LESS_MEMORY = "a smaller batch_size or model"


def cost_of_batch(cost: Cost, predict: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    return cost(*row_by_row(predict(batch.X), batch.y))


def cost_of_all_rows(task: Task, constant: float | None = None) -> float:
    """In eval mode, of the model's predictions, or else of a `constant` in their place."""

    def predict(X: Tensor) -> Tensor:
        prediction: Tensor = task.model(X if plain else X.clone())
        return prediction if constant is None else torch.full_like(prediction, constant)

    plain, costs = is_plain(task.model), []
    size = max(task.batch_size, 2**16) if plain and task.cost is half_mse else task.batch_size
    with evaluating(task.model):
        for start in range(0, len(task.X), size):
            batch = Batch(task.X[start : start + size], task.y[start : start + size].clone())
            cost = cost_of_batch(task.cost, predict, batch)
            if not isinstance(cost, Tensor) or cost.numel() != 1:
                raise InputError(
                    "The cost function must return one number as a tensor. End it with .mean(), "
                    "and without .item()."
                )
            costs.append(cost * (len(batch.X) / task.rows))
    return task.ranks.merge(float(torch.stack(costs).sum()) if costs else 0.0)


def starting_cost(task: Task) -> float:
    """Proves, before the first step, that the model and the cost can take the data."""
    try:
        with plain_memory_errors(LESS_MEMORY):
            cost = cost_of_all_rows(task)
    except LinregError:
        raise
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model and the cost function cannot take X of shape {tuple(task.X.shape)} and y "
            f"of shape {tuple(task.y.shape)}: {error}. Check the model's sizes and the cost."
        ) from error
    if not math.isfinite(cost):
        raise InputError(
            f"The cost is {cost} before the first step. Check the model's starting values and the "
            "cost function, or scale the data down."
        )
    return cost
