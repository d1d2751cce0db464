"""What tells one run from another, for ranks to agree on and a checkpoint to be held to."""

import json
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..steps import Clipped, Rule, rate_at
from ..support.archives import checksum
from ..support.tensors import Batch
from .holdings import held_by
from .scoring import score
from .sources.indexed import Indexed
from .sources.protocol import Supply
from .task import Task

CONSTANTS = (0.25, 0.75)  # predictions, by whose costs one cost function is told from another


def describe_step(task: Task) -> dict[str, str]:
    """What all ranks and any checkpoint must agree on. A schedule is known by a few rates."""
    step, steps = task.settings.step, int(task.settings.epochs) * (task.supply.steps or 1)
    found: dict[str, list[Any]] = defaultdict(list)
    if not isinstance(step, Rule | Clipped):
        found["step"].append(name_of(step))
    for part in held_by(step):
        if isinstance(part, Clipped):
            found["max_norm"].append(float(part.max_norm))
        if isinstance(part, Rule):
            taken = sorted({0, steps // 8, steps // 2, max(steps - 1, 0)})
            rates = [rate_at(part.lr, t) for t in taken] if callable(part.lr) else part.lr
            for key, value in ({"step": name_of(part.update), "lr": rates} | part.settings).items():
                found[key].append(value)
    return {key: json.dumps(values, default=str) for key, values in found.items()}


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def identity_of(task: Task) -> dict[str, Any]:
    """The settings, the data, the model's shape, and the cost function by two of its values."""
    asked, ranks = task.settings, task.ranks
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in task.model.named_parameters()]

    def hashed(supply: Supply) -> str:
        return " ".join(ranks.gather(checksum("", supply.contents())))

    return describe_step(task) | {
        "epochs": int(asked.epochs),
        "batch size": task.supply.batch_size if isinstance(task.supply, Indexed) else None,
        "patience": asked.patience and int(asked.patience),
        "seed": int(asked.seed) % 2**62,
        "ranks": ranks.size,
        "data": hashed(task.supply),
        "validation": task.held_out and hashed(task.held_out),
        "model": f"{task.model} {shapes}",
        "cost": [f"{_cost_of(constant, task):.5g}" for constant in CONSTANTS],
    }


def _cost_of(constant: float, task: Task) -> float:
    """A source's first batch may differ from call to call, so its targets are set to zero."""
    if task.arrays:
        return task.score(constant=constant).cost
    first = [task.feed(*task.supply.first, copy=True)] if task.supply.first else []
    blank = [Batch(X, tree_map_only(Tensor, torch.zeros_like, y)) for X, y, _ in first]
    return score(task.model, task.cost, blank, task.ranks, constant).cost
