"""The cost over all rows as one node of the graph, so that memory does not grow with the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...model import LinearModel
from ...support.double_double import EPSILON, Wide
from ...support.tensors import Native
from ..problem import Problem

Costs: TypeAlias = Callable[[LinearModel, Problem], Tensor]
Share: TypeAlias = tuple[Native, Wide]  # some rows' part of each target's cost, and of its gradient


class Pass(NamedTuple):
    """From a model with weights θ (k, p) to each target's cost and penalty (k,), for autograd."""

    costs: Costs
    roundoff: float  # the relative error that it can leave in the gradient's sum
    condensed: bool = False  # if so, that is relative to the targets, and not to their residuals

    @property
    def compensated(self) -> bool:
        return self.roundoff < EPSILON


class OnePass(torch.autograd.Function):
    """Backward would have to read the rows again, so forward keeps the gradient that it finds."""

    @staticmethod
    def forward(ctx: Any, theta: Tensor, read: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        costs, gradient = read(theta.detach())
        ctx.save_for_backward(gradient)
        return costs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return upstream[:, None] * gradient, None


one_pass: Callable[..., Tensor] = OnePass.apply


def with_penalty(read: Callable[[Problem, Tensor], tuple[Tensor, Tensor]]) -> Costs:
    """The costs that a pass reads, plus the penalty as an ordinary part of the graph."""

    def costs(model: LinearModel, problem: Problem) -> Tensor:
        found = one_pass(model.weight, partial(read, problem))
        return found + problem.penalty(model.weight) if problem.penalty else found

    return costs


def add_shares(a: Share, b: Share) -> Share:
    """The gradients cancel at the minimum, so they are added before they are rounded."""
    return a[0] + b[0], a[1].plus(b[1])
