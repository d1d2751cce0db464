"""A cost as the solver needs it: summed over weighted rows, and differentiated by each h."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from ..costs import Cost, RowCost

# From h (n, k), y and any weights (n, 1): the weighted total, and the plain one for autograd.
Totals: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]

STRAIGHT = 700.0  # about the largest h at which eʰ is finite


def totals_of(cost: Cost) -> Totals:
    return (
        partial(of_each_row, cost.of_rows)
        if isinstance(cost, RowCost)
        else partial(_of_a_mean, cost)
    )


def of_each_row(
    of_rows: Cost, h: Tensor, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    each = of_rows(h, y)
    total = each.sum()
    return (total if weights is None else (each * weights).sum()).detach(), total


def _of_a_mean(cost: Cost, h: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    total = cost(h, y) * len(h)
    return total.detach() if weights is None else _by_binary_digits(cost, h, y, weights), total


@torch.no_grad()
def _by_binary_digits(cost: Cost, h: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """A function that gives only a mean is asked for the rows whose weight has each digit."""
    total = h.new_zeros(())
    largest = weights.max()
    left = weights[:, 0] / largest
    for place in range(53):
        rows = (left >= 2.0**-place).nonzero()[:, 0]
        if len(rows):
            total += cost(h[rows], y[rows]) * (len(rows) * 2.0**-place)
            left[rows] -= 2.0**-place
    return total * largest


def derivatives(
    totals: Totals, h: Tensor, y: Tensor, weights: Tensor | None = None, second: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The weighted total; and of each row alone its slope (n, k) and its curvature (n, k, k).

    A row's cost depends on its own h only, so the gradient of the sum holds every row's slope, and
    the gradient of the slopes' sum every row's curvature.
    """
    value, slope, curvature = _by_autograd(totals, h, y, weights, second)
    if (slope.isnan() & (h.abs() > STRAIGHT)).any():
        # Where eʰ overflows, autograd gives 0 × ∞ even for a cost that is finite, as y / eʰ + h is.
        # One that has become a straight line before then has the same slope beyond.
        edge, inside = (
            _by_autograd(totals, h.clamp(-limit, limit), y, None, False)[1]
            for limit in (STRAIGHT, STRAIGHT / 2)
        )
        straight = torch.isclose(edge, inside, rtol=1e-15, atol=1e-100)
        slope = torch.where(slope.isnan() & straight, edge, slope)
    return value, slope, curvature


@torch.enable_grad()
def _by_autograd(
    totals: Totals, h: Tensor, y: Tensor, weights: Tensor | None, second: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    h = h.detach().requires_grad_()
    value, total = totals(h, y, weights)
    (slope,) = torch.autograd.grad(total, h, create_graph=second)
    if not second:
        return value, slope, None
    if not slope.requires_grad:
        return value, slope, h.new_zeros(*h.shape, h.shape[1])
    by_output = [
        torch.autograd.grad(column.sum(), h, retain_graph=True, materialize_grads=True)[0]
        for column in slope.T
    ]
    return value, slope.detach(), torch.stack(by_output, dim=1).nan_to_num(0.0, 0.0, 0.0)
