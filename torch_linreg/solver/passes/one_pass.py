"""The cost over all rows as one node of the graph, so that memory does not grow with the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...support.double_double import Wide
from ..problem import Problem

Costs: TypeAlias = Callable[[Tensor, Problem], Tensor]
Share: TypeAlias = tuple[Tensor, Wide]  # some rows' part of each target's cost, and of its gradient


class Pass(NamedTuple):
    """From θ (k, p) to each target's cost and penalty (k,), in a form that autograd can follow."""

    costs: Costs
    roundoff: float  # the relative error that it can leave in the gradient's sum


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
    return lambda theta, problem: one_pass(theta, partial(read, problem)) + problem.penalty(theta)


def add_shares(a: Share, b: Share) -> Share:
    """The gradients cancel at the minimum, so they are added before they are rounded."""
    return a[0] + b[0], a[1].plus(b[1])
