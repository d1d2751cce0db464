"""The cost over all of a source's rows where a run ended, which takes one more reading."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from ..errors import InputError
from ..support.devices import autocasting, autograd_on, outside_autocast
from .modes import holding, tensors_of
from .randomness import seeded
from .scoring import Score
from .task import Task


def final_cost_of(task: Task) -> Callable[[], float]:
    """It waits to be asked for, except on several ranks, which cannot ask one by one."""
    if task.ranks.group is not None:
        return partial(float, task.score().cost)
    tensors = tensors_of(task.model)
    device = task.feed.device
    values = {name: (t.detach().to("cpu", copy=True), t.device) for name, t in tensors.items()}
    precisions = [(kind, torch.get_autocast_dtype(kind)) for kind in autocasting(device)]

    def cost(measure: Callable[[], Score]) -> float:
        with autograd_on(), outside_autocast(device)(), seeded(0, device), ExitStack() as stack:
            for kind, dtype in precisions:
                stack.enter_context(torch.autocast(kind, dtype))
            return measure().cost

    def later() -> float:
        with holding(task.model, {name: t.to(place) for name, (t, place) in values.items()}):
            if not np.isclose(cost(task.glance), first_batch, rtol=1e-4, atol=0, equal_nan=True):
                raise InputError(
                    "The model's layers or the cost function have changed since this run, so its "
                    "final_cost cannot be found now. Read it as soon as train returns."
                )
            return cost(task.score)

    first_batch = cost(task.glance)
    return later
