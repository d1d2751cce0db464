"""The backward pass, for an objective that must see the gradients before the loop does.

The objective that `train` gives the loop: the cost of the model's prediction for a batch.

The objective of all ranks together, so that the loop and the step need know of none.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..costs import Cost
from ..errors import InputError
from ..loop import Objective, in_use
from ..support.compat import MEAN, huber_loss
from ..support.devices import autocasting, outside_autocast, widest_float
from ..support.ranks import Ranks
from ..support.tensors import Batch, real_numbers, to_floats
from .identity import describe_step
from .scoring import Score, cost_of_batch, counting, mean_of, refusing_hidden_layers, score_of
from .state import is_lazy, is_least_squares, kept_buffers
from .task import Task

MANY_STEPS = 100  # in an epoch


def objective_of(task: Task, backward: "Backward") -> Objective[nn.Module, Any]:
    cost = refusing_hidden_layers(task.cost if task.arrays else task.checked_cost)
    if task.ranks.group is not None:
        return of_all_ranks(task, cost, backward)
    if backward.is_scaled:
        return partial(_with_scaled_backward, cost, backward)
    if _is_a_long_run_of_a_line(task):
        return _half_mean_square(task.model)
    return partial(cost_of_batch, cost)


def _with_scaled_backward(
    cost: Cost, backward: "Backward", model: nn.Module, batch: Batch
) -> Tensor:
    loss = cost_of_batch(cost, model, batch)
    return with_gradients(loss, backward(loss, model))


def _is_a_long_run_of_a_line(task: Task) -> bool:
    if task.arrays is None or not is_least_squares(task.model, task.cost):
        return False
    X = task.arrays.X
    y = task.arrays.y
    matched = y.ndim <= X.ndim == 2 and X.dtype == y.dtype and not autocasting(X.device)
    return matched and (task.arrays.steps or 0) >= MANY_STEPS


def _half_mean_square(line: Any) -> Objective[nn.Module, Batch]:
    """`cost(line(X), y)`. A line's step is so short that its time goes on checks and graph nodes.

    Huber's cost is r²/2 for residuals up to a limit, here infinite, and is one node and not four.
    """
    weight = line.weight
    bias = line.bias

    def objective(_: nn.Module, batch: Batch) -> Tensor:
        y = batch.y if batch.y.ndim == 2 else batch.y[:, None]
        return huber_loss(nn.functional.linear(batch.X, weight, bias), y, MEAN, math.inf)

    return objective


# Mixed precision


FIRST_SCALE = 2.0**16
LARGEST = 2.0**24
SMALLEST = 2.0**-24
CALM_STEPS = 200  # without an overflow, after which the scale is doubled


class Backward:
    """Under float16 autocast small gradients round to zero, so it runs on a multiple of the loss.

    No step is skipped: a pass that overflows is taken again at a smaller scale.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_scaled = torch.float16 in map(torch.get_autocast_dtype, autocasting(device))
        self.full_precision = outside_autocast(device)
        self.scale = FIRST_SCALE
        self.calm = 0

    def __call__(self, loss: Tensor, model: nn.Module) -> dict[Tensor, Tensor]:
        """The gradient of each parameter that has one."""
        if not self.is_scaled:
            return self._gradients(loss, model)
        if self.calm == CALM_STEPS:
            self.scale = min(2 * self.scale, LARGEST)
            self.calm = 0
        while True:
            found = self._gradients(loss * self.scale, model)
            finite = [real_numbers(gradient).isfinite().all() for gradient in found.values()]
            if torch.stack(finite).all() or self.scale <= SMALLEST:
                self.calm += 1
                return {parameter: gradient / self.scale for parameter, gradient in found.items()}
            self.scale = self.scale / 4
            self.calm = 0

    def _gradients(self, loss: Tensor, model: nn.Module) -> dict[Tensor, Tensor]:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with self.full_precision():
            found = torch.autograd.grad(
                loss, parameters, retain_graph=self.is_scaled, allow_unused=True
            )
        return dict(zip(*in_use(parameters, found), strict=True))


def with_gradients(value: Tensor, gradients: Mapping[Tensor, Tensor]) -> Tensor:
    """`value` as the whole of a loss, so that the loop's backward pass hands on these gradients."""
    apply: Callable[..., Tensor] = _Known.apply
    return apply(value.detach().reshape(()), list(gradients.values()), *gradients)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        """Nothing follows this node, so what comes back to it is 1."""
        return None, None, *vars(ctx).pop("gradients")


# Several ranks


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
