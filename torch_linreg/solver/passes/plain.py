"""The pass for any cost and any rows: ordinary autograd in float64, on each batch."""

from functools import partial

import torch
from torch import Tensor

from ...support.batches import Batch
from ..double_double import EPSILON, widen
from ..problem import Problem
from .objective import Pass, Share, add_shares, one_pass


def plain_pass() -> Pass:
    def costs(theta: Tensor, problem: Problem) -> Tensor:
        return one_pass(theta, partial(_read, problem)) + problem.penalty(theta)

    return Pass(costs, 32 * EPSILON)  # a batch's rows may be added one after another


@torch.enable_grad()
def _read(problem: Problem, theta: Tensor) -> tuple[Tensor, Tensor]:
    (rows, units, cost, _), theta = problem, theta.requires_grad_()

    def share(batch: Batch[Tensor]) -> Share:
        each = cost.of_rows(units.features(batch.X) @ theta.T, units.targets(batch.y))
        costs = batch.weigh(each).sum(dim=0) / rows.total_weight
        return costs.detach(), widen(torch.autograd.grad(costs.sum(), theta)[0])

    costs, gradient = rows.total(share, add_shares)
    return costs, gradient.high
