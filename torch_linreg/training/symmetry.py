"""Refuse a network that gradient descent cannot move from its start of zeros."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import REFUSALS, InputError
from ..model import LinearModel
from ..support.compat import tree_leaves
from ..support.text import listed
from .modes import holding, is_plain, modes_restored
from .randomness import draws_undone
from .task import Task

NUDGE = 0.1  # the most that a trial step moves a number


def require_a_start_that_can_move(task: Task) -> None:
    """A layer of zeros passes no gradient back, and its units may all get the same one for ever.

    Whether they do depends on the layers round it, so a few steps are tried on the first batch.
    A layer that would be no better from a random start is only idle in that batch.
    """
    model = task.model
    if is_plain(model) or task.supply.first is None:
        return
    weights = {
        name: parameter
        for name, layer in model.named_modules()
        for role, parameter in layer.named_parameters(recurse=False)
        if isinstance(layer, LinearModel) and role == "weight" and _starts_from_zeros(parameter)
    }
    if not weights:
        return
    zeros = {name: p for name, p in model.named_parameters() if _starts_from_zeros(p)}
    try:
        stuck = _stuck(task, weights, zeros, spread=0)
        idle = _stuck(task, weights, zeros, spread=NUDGE) if stuck else []
    except REFUSALS:  # the first real step meets the same fault, and explains it
        return
    if names := [repr(name or "model") for name in stuck if name not in idle]:
        raise InputError(
            "A LinearModel starts from zeros, and in this network that leaves the units of layer "
            f"{listed(names)} still or all alike. Build the layers with nn.Linear, or with "
            "LinearModel(..., random=True)."
        )


def _starts_from_zeros(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or parameter.is_sparse:
        return False
    return parameter.requires_grad and not parameter.any()


def _stuck(
    task: Task, weights: Mapping[str, Tensor], zeros: Mapping[str, Tensor], spread: float
) -> list[str]:
    """The layers whose units do not part in a few steps, from noise of this spread.

    Each step can open the way back to one more layer. The model is left as it was.
    """
    model = task.model
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)

    values = {name: spread * noise(parameter) for name, parameter in zeros.items()}
    values |= {name: buffer.clone() for name, buffer in model.named_buffers()}
    stuck = list(weights)
    with holding(model, values), draws_undone(task.feed.device):
        for _ in range(len(weights) + 2):
            with modes_restored(model):
                outputs = _differentiable(model(task.first_batch(task.supply)[0].X))
                pulls = [noise(output) for output in outputs]
                found = torch.autograd.grad(
                    outputs, list(zeros.values()), pulls, materialize_grads=True
                )
            gradients = dict(zip(zeros.values(), map(Tensor.to_dense, found), strict=True))
            stuck = [name for name in stuck if _moves_as_one(gradients[weights[name]])]
            if not stuck:
                break
            for name, parameter in zeros.items():
                if (gradient := gradients[parameter]).any():
                    values[name] -= NUDGE * gradient / gradient.abs().max()
    return stuck


def _differentiable(prediction: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(prediction) if getattr(leaf, "requires_grad", False)]


def _moves_as_one(gradient: Tensor) -> bool:
    """Whether a weight's gradient is zero, or the same for each of several units."""
    if not gradient.any():
        return True
    apart = (gradient - gradient[0]).abs().max()
    return len(gradient) > 1 and bool(apart <= 1e-4 * gradient.abs().max())
