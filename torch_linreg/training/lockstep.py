"""Make the loop's objective and step those of all ranks together, from outside the loop."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..support.ranks import Ranks
from ..support.tensors import Batch
from .task import Parts


def in_lockstep(parts: Parts, ranks: Ranks) -> Parts:
    """All ranks start from the first one's parameters, and step along their summed gradients."""
    if ranks.group is None:
        return parts
    state = {name: value.cpu() for name, value in parts.model.state_dict().items()}
    parts.model.load_state_dict(ranks.gather(state if ranks.index == 0 else {})[0])

    def objective(model: nn.Module, batch: Batch) -> Tensor:
        """Its value is the mean over all ranks' rows, and its gradient this rank's share."""
        rows = len(batch.X)
        nothing = 0 * next(p for p in model.parameters() if p.requires_grad).sum()
        own = rows * parts.objective(model, batch) if rows else nothing
        total, count = ranks.merge((own.item(), rows))
        return (own - own.detach() + total) / max(count, 1)

    def step(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        total = ranks.merge(torch.cat([gradient.to_dense().flatten() for gradient in gradients]))
        pieces = zip(total.split([p.numel() for p in parameters]), parameters, strict=True)
        parts.step(parameters, [piece.view_as(parameter) for piece, parameter in pieces])

    return parts._replace(objective=objective, step=step)
