"""The objective that `train` gives the loop: the cost of the model's prediction for a batch.

Under float16 autocast, and on several ranks, the gradients need work before the step. There the
objective takes the backward pass itself and hands the loop the result, so that neither the loop nor
the step need know of loss scaling or of ranks.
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
from .scoring import (
    Score,
    cost_of_batch,
    counting,
    mean_of,
    refusing_reentrant_checkpoints,
    score_of,
)
from .state import is_lazy, is_least_squares, persistent_buffers
from .task import Task

MANY_STEPS = 100  # in an epoch


def objective_of(task: Task, backward: "Backward") -> Objective[nn.Module, Any]:
    """Return the simplest objective that serves this task."""
    cost = refusing_reentrant_checkpoints(task.cost if task.arrays else task.checked_cost)
    if task.ranks.group is not None:
        return _mean_over_ranks(task, cost, backward)
    if backward.is_scaled:
        return partial(_with_scaled_backward, cost, backward)
    if _is_long_least_squares_run(task):
        return _half_mean_square(task.model)
    return partial(cost_of_batch, cost)


def _with_scaled_backward(
    cost: Cost, backward: "Backward", model: nn.Module, batch: Batch
) -> Tensor:
    loss = cost_of_batch(cost, model, batch)
    return _with_gradients(loss, backward(loss, model))


def _is_long_least_squares_run(task: Task) -> bool:
    if task.arrays is None or not is_least_squares(task.model, task.cost):
        return False
    X = task.arrays.X
    y = task.arrays.y
    matched = y.ndim <= X.ndim == 2 and X.dtype == y.dtype and not autocasting(X.device)
    return matched and (task.arrays.steps or 0) >= MANY_STEPS


def _half_mean_square(model: Any) -> Objective[nn.Module, Batch]:
    """Return `cost(model(X), y)` for a linear model, with the least overhead.

    Its step is so short that its time goes on checks and graph nodes. Huber's cost is r²/2 for
    residuals up to a limit, here infinite, and is one node and not four.
    """
    weight = model.weight
    bias = model.bias

    def objective(_: nn.Module, batch: Batch) -> Tensor:
        y = batch.y if batch.y.ndim == 2 else batch.y[:, None]
        return huber_loss(nn.functional.linear(batch.X, weight, bias), y, MEAN, math.inf)

    return objective


# Mixed precision


INITIAL_SCALE = 2.0**16
MAX_SCALE = 2.0**24
MIN_SCALE = 2.0**-24
GROWTH_INTERVAL = 200  # without an overflow, after which the scale is doubled


class Backward:
    """This is the backward pass, with dynamic loss scaling under float16 autocast.

    Small gradients round to zero in float16, so the pass runs on a multiple of the loss. No step is
    skipped: a pass that overflows is taken again at a smaller scale.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_scaled = torch.float16 in map(torch.get_autocast_dtype, autocasting(device))
        self.full_precision = outside_autocast(device)
        self.scale = INITIAL_SCALE
        self.finite_steps = 0

    def __call__(self, loss: Tensor, model: nn.Module) -> dict[Tensor, Tensor]:
        """Return the gradient of each parameter that has one."""
        if not self.is_scaled:
            return self._gradients(loss, model)
        if self.finite_steps == GROWTH_INTERVAL:
            self.scale = min(2 * self.scale, MAX_SCALE)
            self.finite_steps = 0
        while True:
            found = self._gradients(loss * self.scale, model)
            finite = [real_numbers(gradient).isfinite().all() for gradient in found.values()]
            if torch.stack(finite).all() or self.scale <= MIN_SCALE:
                self.finite_steps += 1
                return {parameter: gradient / self.scale for parameter, gradient in found.items()}
            self.scale /= 4
            self.finite_steps = 0

    def _gradients(self, loss: Tensor, model: nn.Module) -> dict[Tensor, Tensor]:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with self.full_precision():
            found = torch.autograd.grad(
                loss, parameters, retain_graph=self.is_scaled, allow_unused=True
            )
        return dict(zip(*in_use(parameters, found), strict=True))


def _with_gradients(value: Tensor, gradients: Mapping[Tensor, Tensor]) -> Tensor:
    """Return `value` as a loss whose backward pass gives these gradients. Add nothing to it."""
    apply: Callable[..., Tensor] = _PrecomputedGradients.apply
    return apply(value.detach().reshape(()), list(gradients.values()), *gradients)


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients unscaled: nothing follows this node, so it is given 1."""
        return None, None, *vars(ctx).pop("gradients")


# Several ranks


DRIFT = 1e-4  # in a parameter's norm: more than ranks with other numbers of threads round by


def _mean_over_ranks(
    task: Task, cost: Cost, backward: Backward
) -> Objective[nn.Module, Batch | None]:
    """Return the mean cost over all ranks' batches. All start from rank 0's values.

    A step takes one short message, in which a rank can also report a fault, and one all_reduce.
    """
    _synchronise_start(task)
    ranks = task.ranks
    device = task.feed.device
    # A rank reports which parameters it has a gradient for as the bits of one number.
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
        total = _all_reduce_gradients(gradients, used, own.targets / (mean.targets or 1), ranks)
        value = torch.full((), mean.cost, dtype=widest_float(device), device=device)
        return _with_gradients(value, total)

    return objective


@torch.no_grad()
def _all_reduce_gradients(
    own: dict[Tensor, Tensor], parameters: list[Tensor], share: float, ranks: Ranks
) -> dict[Tensor, Tensor]:
    """Return Σ share·gradient over the ranks, sent as one tensor. A missing one counts as zero."""
    sizes = [parameter.numel() for parameter in parameters]
    dtype = reduce(torch.promote_types, (parameter.dtype for parameter in parameters))
    flat = parameters[0].new_empty(sum(sizes), dtype=dtype)
    total = {p: piece.view(p.shape) for p, piece in zip(parameters, flat.split(sizes), strict=True)}
    for parameter, piece in total.items():
        if parameter in own:
            torch.mul(own[parameter].to_dense(), share, out=piece)
        else:
            piece.zero_()
    ranks.all_reduce(flat)
    return total


def _synchronise_start(task: Task) -> None:
    if is_lazy(task.model):
        raise InputError("A lazy layer has met no rows on some rank. Run the model once first.")
    task.ranks.require_same(**describe_step(task))
    _copy_from(0, dict(task.model.named_parameters()) | persistent_buffers(task.model), task.ranks)


def share_buffers(task: Task) -> None:
    """Give all ranks the running statistics of the first with rows, so that their models agree."""
    if task.ranks.group is None:
        return
    buffers = persistent_buffers(task.model)
    if buffers:
        leader = task.ranks.gather(task.data.first is not None).index(True)
        _copy_from(leader, buffers, task.ranks)


def _copy_from(source: int, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    ranks.require_same(models=[(name, list(t.shape), t.dtype) for name, t in tensors.items()])
    for tensor in tensors.values():
        ranks.broadcast(source, tensor.detach())


@torch.no_grad()
def any_rank_stops(task: Task, stop: bool) -> bool:
    """Tell whether any rank wants to stop. It is an error if their parameters have diverged."""
    if task.ranks.group is None:
        return stop
    sizes = torch.stack([real_numbers(p).float().norm() for p in task.model.parameters()])
    reports = task.ranks.gather((stop, to_floats(sizes)))
    first, *others = [norms for _, norms in reports]
    if not all(np.allclose(first, other, rtol=DRIFT, equal_nan=True) for other in others):
        raise InputError(
            "The ranks' parameters have come to differ. Give all a step in the same state, which "
            "draws no random numbers, and an on_epoch that makes the same changes."
        )
    return any(stops for stops, _ in reports)
