"""The pass for any cost and any rows: ordinary autograd in float64, on each batch."""

import torch
from torch import Tensor

from ...support.double_double import EPSILON, widen
from ...support.tensors import Batch
from ..problem import Problem
from .one_pass import Pass, Share, add_shares, with_penalty


@torch.enable_grad()
def _read(problem: Problem, theta: Tensor) -> tuple[Tensor, Tensor]:
    rows, units, cost, _ = problem
    theta.requires_grad_()

    def share(batch: Batch) -> Share:
        each = cost.of_rows(units.features(batch.X) @ theta.T, units.targets(batch.y))
        costs = batch.weigh(each).sum(dim=0) / rows.total_weight
        return costs.detach(), widen(torch.autograd.grad(costs.sum(), theta)[0])

    costs, gradient = rows.total(share, add_shares)
    return costs, gradient.high


PLAIN = Pass(with_penalty(_read), 32 * EPSILON)  # a batch's rows may be added one after another
