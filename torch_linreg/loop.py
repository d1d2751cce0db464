"""Gradient descent. `train` and `fit` both run this loop, and nothing else moves a parameter."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from .history import History

Model = TypeVar("Model", bound=nn.Module)
Item = TypeVar("Item")  # a batch of rows, in whatever form the objective takes
Objective: TypeAlias = Callable[[Model, Item], Tensor]
Step: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


def descend(
    model: Model,
    objective: Objective[Model, Item],
    batches: Iterable[Item],
    step: Step,
    history: History,
) -> None:
    """Take one step downhill for each batch. Whatever yields the batches decides when to stop."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for batch in batches:
        loss = objective(model, batch)  # forward, then cost
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)  # backward
        history.record(loss)
        with torch.no_grad():
            step(parameters, gradients)  # update


def sgd(lr: float, momentum: float = 0.0, velocities: dict[Tensor, Tensor] | None = None) -> Step:
    """The step θ ← θ − α·gradient. With momentum β: v ← β·v + gradient, then θ ← θ − α·v.

    >>> theta = torch.tensor(0.5)
    >>> sgd(lr=0.1)([theta], [torch.tensor(-1.0)])
    >>> theta
    tensor(0.6000)
    """
    velocities = {} if velocities is None else velocities

    def step(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        for parameter, direction in zip(parameters, gradients, strict=True):
            if momentum:
                if parameter in velocities:
                    direction = momentum * velocities[parameter] + direction
                velocities[parameter] = direction
            parameter -= lr * direction

    return step
