"""Gradient descent. `train`, `fit` and `solve` all run this loop.

In `fit`, three things move coefficients outside it. A run may be placed at a start of its own. The
last digits of a cost with a kink are extrapolated from the loop's last two descents. And the paths
of cross-validation for squares are solved directly, to choose the penalty that the loop then fits.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from .history import History
from .steps import Step
from .support.devices import outside_autocast

Model = TypeVar("Model", bound=nn.Module)
Item = TypeVar("Item")  # a batch of rows, in whatever form the objective takes
Objective: TypeAlias = Callable[[Model, Item], Tensor]


def descend(
    model: Model,
    objective: Objective[Model, Item],
    batches: Iterable[Item],
    step: Step,
    history: History | None = None,
) -> History:
    """Take one step downhill for each batch. Whatever yields the batches decides when to stop.

    >>> from torch_linreg import LinearModel, cost, sgd
    >>> descend(LinearModel(1), lambda line, y: cost(line([0]), [y]), [4, 4, 4], sgd(0.5)).cost
    array([8. , 2. , 0.5])
    """
    history = History(dict(model.named_parameters())) if history is None else history
    everything = list(model.parameters())
    full_precision = outside_autocast(everything[0].device)
    for batch in batches:
        parameters = [parameter for parameter in everything if parameter.requires_grad]
        loss = objective(model, batch)  # forward, then cost
        history.record(loss)
        with torch.no_grad(), full_precision():
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)  # backward
            step(*in_use(parameters, gradients))  # update
    history.mark()
    return history


def in_use(
    parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """A parameter that played no part in the loss has no gradient, and stays where it is."""
    used = [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]
    return used, [gradient for gradient in gradients if gradient is not None]
