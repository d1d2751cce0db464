"""The objective of all ranks together, so that the loop and the step need know of none."""

import operator
from collections.abc import Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from ..costs import Cost
from ..errors import InputError
from ..loop import Objective
from ..support.devices import widest_float
from ..support.ranks import Ranks
from ..support.tensors import Batch, real_numbers, to_floats
from .backward import Backward, with_gradients
from .identity import describe_step
from .modes import is_lazy, kept_buffers
from .scoring import Score, cost_of_batch, mean_of, score_of
from .task import Task
from .weighing import counting

DRIFT = 1e-4  # in a parameter's norm: more than ranks with other numbers of threads round by


def of_all_ranks(task: Task, cost: Cost, backward: Backward) -> Objective[nn.Module, Batch | None]:
    """The mean cost over all ranks' batches, and its gradients. All start from rank 0's values.

    A step takes one short message, in which a rank can also report a fault, and one all_reduce.
    """
    _start_alike(task)
    ranks = task.ranks
    device = task.feed.device
    bits: dict[Tensor, int] = {p: 1 << number for number, p in enumerate(task.model.parameters())}

    def objective(model: nn.Module, batch: Batch | None) -> Tensor:
        counts: list[Tensor] = []
        own = Score(0.0, 0)
        gradients = {}
        if batch is not None:
            loss = cost_of_batch(counting(cost, counts), model, batch)
            gradients = backward(loss, model)
            own = score_of(loss.item(), counts[0].item())
        reports = ranks.gather((*own, sum(bits[parameter] for parameter in gradients)))
        mean = mean_of(Score(*report[:2]) for report in reports)
        anywhere = reduce(operator.or_, (used for *_, used in reports))
        used = [parameter for parameter, bit in bits.items() if bit & anywhere]
        total = _added_up(gradients, used, own.targets / (mean.targets or 1), ranks)
        value = torch.full((), mean.cost, dtype=widest_float(device), device=device)
        return with_gradients(value, total)

    return objective


@torch.no_grad()
def _added_up(
    own: dict[Tensor, Tensor], parameters: list[Tensor], share: float, ranks: Ranks
) -> dict[Tensor, Tensor]:
    """Σ share·gradient over the ranks, sent as one tensor. One that a rank lacks counts as zero."""
    sizes = [parameter.numel() for parameter in parameters]
    dtype = reduce(torch.promote_types, (parameter.dtype for parameter in parameters))
    flat = parameters[0].new_empty(sum(sizes), dtype=dtype)
    total = {p: piece.view(p.shape) for p, piece in zip(parameters, flat.split(sizes), strict=True)}
    for parameter, piece in total.items():
        if parameter in own:
            torch.mul(own[parameter].to_dense(), share, out=piece)
        else:
            piece.zero_()
    ranks.add_up(flat)
    return total


def _start_alike(task: Task) -> None:
    if is_lazy(task.model):
        raise InputError("A lazy layer has met no rows on some rank. Run the model once first.")
    task.ranks.require_same(**describe_step(task))
    _copy_from(0, dict(task.model.named_parameters()) | kept_buffers(task.model), task.ranks)


def share_buffers(task: Task) -> None:
    """All ranks take the running statistics of the first that has rows, so their models agree."""
    if task.ranks.group is not None and (buffers := kept_buffers(task.model)):
        leader = task.ranks.gather(task.supply.first is not None).index(True)
        _copy_from(leader, buffers, task.ranks)


def _copy_from(source: int, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    ranks.require_same(models=[(name, list(t.shape), t.dtype) for name, t in tensors.items()])
    for tensor in tensors.values():
        ranks.copy_from(source, tensor.detach())


@torch.no_grad()
def agreed(task: Task, stop: bool) -> bool:
    """Whether any rank wants to stop. It is an error if their parameters have parted."""
    if task.ranks.group is None:
        return stop
    sizes = torch.stack([real_numbers(p).float().norm() for p in task.model.parameters()])
    stops, (first, *others) = zip(*task.ranks.gather((stop, to_floats(sizes))), strict=True)
    if not all(np.allclose(first, other, rtol=DRIFT, equal_nan=True) for other in others):
        raise InputError(
            "The ranks' parameters have come to differ. Give all a step in the same state, which "
            "draws no random numbers, and an on_epoch that makes the same changes."
        )
    return any(stops)
