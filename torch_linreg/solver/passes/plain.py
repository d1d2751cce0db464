"""The pass for any rows: ordinary autograd in float64, on each batch."""

import torch
from torch import Tensor

from ...costs import half_square
from ...rows.sums import ROUGH
from ...support.double_double import widen
from ...support.tensors import Batch, in_blocks
from ..problem import Problem
from .one_pass import Pass, Share, add_shares, with_penalty


@torch.enable_grad()
def _read(problem: Problem, theta: Tensor) -> tuple[Tensor, Tensor]:
    rows, units, _ = problem
    theta.requires_grad_()

    def share(batch: Batch) -> Share:
        Z, t = units.split(units.rounded(batch))
        blocks = in_blocks(Z)
        h = torch.bmm(blocks, theta.T.expand(len(blocks), -1, -1)).flatten(0, 1)
        each = half_square(h[: len(batch.X)], t)
        costs = batch.weigh(each).sum(dim=0) / rows.total_weight
        return costs.detach(), widen(torch.autograd.grad(costs.sum(), theta)[0])

    costs, gradient = rows.total(share, add_shares)
    return costs, gradient.high


PLAIN = Pass(with_penalty(_read), ROUGH)
