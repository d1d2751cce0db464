"""What tells one run from another, for ranks to agree on and a checkpoint to be held to."""

import json
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..steps import Clipped, Rule, rate_at
from ..support.archives import checksum
from .holdings import held_by
from .scoring import score
from .sources.contents import contents_of
from .sources.indexed import Indexed
from .task import Task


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
    """The settings, the data, the model's shape, and the cost function by one of its values."""
    asked, ranks = task.settings, task.ranks
    shapes = [(name, list(p.shape)) for name, p in task.model.named_parameters()]

    def hashed(tensors: dict[str, Tensor]) -> str:
        return " ".join(ranks.gather(checksum("", tensors)))

    first = task.first_batch(task.supply)
    cost = score(task.model, task.cost, first, ranks, instead=_ramp).cost
    return describe_step(task) | {
        "epochs": int(asked.epochs),
        "batch size": task.supply.batch_size if isinstance(task.supply, Indexed) else None,
        "patience": asked.patience and int(asked.patience),
        "seed": asked.short_seed,
        "ranks": ranks.size,
        "data": hashed(task.supply.contents()),
        "validation": task.held_out and hashed(task.held_out.contents()),
        "model": f"{task.model} {shapes}",
        "frozen parameters": frozen_in(task.model),
        "cost": f"{cost:.4g}",
        "targets of that cost": hashed(contents_of([batch.y for batch in first])),
    }


def differences(saved: dict[str, Any], asked: dict[str, Any], on_epoch: bool) -> list[str]:
    """A rerun in the same process may draw another first batch, or find what `on_epoch` froze."""
    excused = {"targets of that cost"}
    if saved["targets of that cost"] != asked["targets of that cost"]:
        excused.add("cost")
    if on_epoch:
        excused.add("frozen parameters")
    return [key for key in asked | saved if saved.get(key) != asked.get(key) and key not in excused]


def frozen_in(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def _ramp(like: Tensor) -> Tensor:
    """Predictions that could be probabilities, and differ from class to class."""
    steps = torch.arange(like.numel(), device=like.device) % 7
    return (0.125 + steps / 8).to(like.dtype).view(like.shape)
