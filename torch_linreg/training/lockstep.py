"""Make the loop's objective and step those of all ranks together, from outside the loop."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ..loop import Step
from ..support.ranks import Ranks
from .batches import Pair

Objective: TypeAlias = Callable[[nn.Module, Pair], Tensor]


def start_alike(model: nn.Module, ranks: Ranks) -> None:
    state = {name: value.cpu() for name, value in model.state_dict().items()}
    model.load_state_dict(ranks.gather(state if ranks.index == 0 else {})[0])


def shared_objective(objective: Objective, ranks: Ranks) -> Objective:
    """Its value is the mean over all ranks' rows, and its gradient is this rank's share of that."""

    def mean(model: nn.Module, batch: Pair) -> Tensor:
        rows = len(batch[0])
        nothing = 0 * next(p for p in model.parameters() if p.requires_grad).sum()
        own = rows * objective(model, batch) if rows else nothing
        totals, counts = zip(*ranks.gather((own.item(), rows)), strict=True)
        return (own - own.detach() + sum(totals)) / max(sum(counts), 1)

    return mean


def shared_step(step: Step, ranks: Ranks) -> Step:
    def summed(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        total = ranks.sum(torch.cat([gradient.to_dense().flatten() for gradient in gradients]))
        pieces = zip(total.split([p.numel() for p in parameters]), parameters, strict=True)
        step(parameters, [piece.view_as(parameter) for piece, parameter in pieces])

    return summed
