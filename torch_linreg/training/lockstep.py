"""Make the loop's objective and step those of all ranks together, from outside the loop."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..support.devices import widest_float
from ..support.gradients import with_gradients
from ..support.tensors import Batch
from .memory import describe_step
from .modes import is_lazy, tensors_of
from .scoring import Score, cost_of_batch, counting, mean_of, score_of
from .task import Parts, Task


def in_lockstep(parts: Parts, task: Task) -> Parts:
    """All ranks start from the first one's parameters, and step along their summed gradients."""
    if (ranks := task.ranks).group is None:
        return parts
    _start_alike(task)
    everything: list[Tensor] = list(task.model.parameters())
    bits = {parameter: 1 << number for number, parameter in enumerate(everything)}

    def objective(model: nn.Module, batch: Batch | None) -> Tensor:
        """Its value is the mean over all ranks' rows, and its gradient this rank's share."""
        counts: list[Tensor] = []
        if batch is None:
            loss, own = everything[0].new_zeros(()), Score(0.0, 0)
        else:
            loss = cost_of_batch(counting(task.cost, counts), model, batch)
            own = score_of(loss.item(), int(counts[0]))
        mean = mean_of([own], ranks)
        share = torch.full_like(loss, own.targets / (mean.targets or 1))
        value = torch.full_like(loss, mean.cost, dtype=widest_float(loss.device))
        return with_gradients(value, [loss], [share])

    def step(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """A parameter moves if any rank has a gradient for it."""
        own = dict(zip(parameters, gradients, strict=True))
        anywhere = ranks.merge(sum(bits[parameter] for parameter in own), operator.or_)
        used = [parameter for parameter in everything if bits[parameter] & anywhere]
        shares = [own[p].to_dense() if p in own else torch.zeros_like(p) for p in used]
        total = torch.cat([share.flatten() for share in shares])
        ranks.add_up(total)
        pieces = zip(total.split([p.numel() for p in used]), used, strict=True)
        parts.step(used, [piece.view_as(p).to(p.dtype) for piece, p in pieces])

    return parts._replace(objective=objective, step=step)


def _start_alike(task: Task) -> None:
    if is_lazy(task.model):
        raise InputError("A lazy layer has met no rows on some rank. Run the model once first.")
    tensors = tensors_of(task.model)
    forms = [(name, list(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
    task.ranks.require_same(models=forms, **describe_step(task))
    for tensor in tensors.values():
        task.ranks.copy_from(0, tensor.detach())


def share_buffers(task: Task) -> None:
    """All ranks take the running statistics of the first that has rows, so their models agree."""
    if task.ranks.group is not None and (buffers := list(task.model.buffers())):
        leader = task.ranks.gather(task.supply.first is not None).index(True)
        for buffer in buffers:
            task.ranks.copy_from(leader, buffer)
