"""The cost over all rows as one node of the graph, so that memory does not grow with the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...costs import cost
from ...model import LinearModel
from ...rows.arrays import Rows
from ..double_double import MAX_TERMS, Wide, cut, product, widen
from ..units import Units


class Pass(NamedTuple):
    """One pass over the rows at θ (k, p), for each target's cost (k,) and its gradient (k, p)."""

    run: Callable[[Tensor, Rows, Units], tuple[Tensor, Tensor]]
    roundoff: float  # the relative error that it can leave in the gradient's sum


class OnePass(torch.autograd.Function):
    """Backward would have to read the rows again, so forward keeps what it will need."""

    @staticmethod
    def forward(ctx: Any, theta: Tensor, evaluate: Pass, rows: Rows, units: Units) -> Tensor:
        costs, gradient = evaluate.run(theta.detach(), rows, units)
        ctx.save_for_backward(gradient)
        return costs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return upstream[:, None] * gradient, None, None, None


@dataclass
class Objective:
    """Σ v r² / (2 Σ v) + (l2 / 2) ‖w‖², summed over targets. `costs` gains each target's."""

    evaluate: Pass
    units: Units
    costs: list[Tensor]

    def __call__(self, model: LinearModel, rows: Rows) -> Tensor:
        costs: Tensor = OnePass.apply(model.weight, self.evaluate, rows, self.units)  # type: ignore[no-untyped-call]
        self.costs.append(costs.detach())
        return costs.sum()


@torch.enable_grad()
def plain_pass(theta: Tensor, rows: Rows, units: Units) -> tuple[Tensor, Tensor]:
    """Ordinary autograd in float64, on each chunk. Adding up the chunks loses no more digits."""
    theta = theta.detach().requires_grad_()
    penalties = (_own_penalty(rows, units) * theta.square()).sum(dim=1) / 2
    costs, gradient = penalties.detach(), widen(torch.autograd.grad(penalties.sum(), theta)[0])
    for chunk in rows.chunks():
        prediction = chunk.weigh(units.features(chunk.X) @ theta.T, power=0.5)
        target = chunk.weigh(units.targets(chunk.Y), power=0.5)
        each = torch.stack(list(map(cost, prediction.T, target.T)))
        shares = each * (len(target) / rows.total_weight)
        costs = costs + shares.detach()
        gradient = gradient.plus(widen(torch.autograd.grad(shares.sum(), theta)[0]))
    return rows.ranks.sum(costs), _over_ranks(gradient, rows)


def compensated_pass(
    theta: Tensor, rows: Rows, units: Units, *, low: Tensor
) -> tuple[Tensor, Tensor]:
    """The same at θ + low, in double-double arithmetic from the unrounded rows.

    At the minimum the gradient's terms cancel, and what float64 leaves of them is multiplied by the
    square of the condition number. Here the sum is rounded once, after the cancellation.
    """
    parameters = Wide(theta, low).T  # (p, k)
    penalty = _own_penalty(rows, units)[:, None] * rows.total_weight
    gradient = parameters.times(penalty)
    squares = (penalty * parameters.high.square()).sum(dim=0)
    parameter_slices = cut(parameters, 0)
    for chunk in rows.chunks(min(rows.chunk_size, MAX_TERMS)):
        Z, target = units.unrounded(chunk)
        slices = cut(Z, (0, 1))  # one grid serves both Z and its transpose
        residual = product(slices, parameter_slices).plus(-target)
        weighted = residual if chunk.weights is None else residual.times(chunk.weights)
        gradient = gradient.plus(product([part.T for part in slices], cut(weighted, 0)))
        squares = squares + (weighted.high * residual.high).sum(dim=0)
    costs = rows.ranks.sum(squares) / (2 * rows.total_weight)
    return costs, _over_ranks(gradient, rows).T / rows.total_weight


def _own_penalty(rows: Rows, units: Units) -> Tensor:
    """Only the first rank counts the penalty, so that the sum over ranks has it once."""
    return units.penalty * (rows.ranks.index == 0)


def _over_ranks(gradient: Wide, rows: Rows) -> Tensor:
    """The ranks' gradients cancel at the minimum, so they are added before they are rounded."""
    return reduce(Wide.plus, (Wide(*part) for part in rows.ranks.each(torch.stack(gradient)))).high
