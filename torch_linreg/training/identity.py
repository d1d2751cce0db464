"""What tells one run from another, for ranks to agree on and a checkpoint to be held to."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..steps import Clipped, Rule, Step, rate_at
from ..support.devices import autocasting
from ..support.files import checksum
from ..support.tensors import Batch
from .fixed_values import KINDS, digests_of, held_fixed, trainable_in
from .holdings import captured_by, held_by, name_of, rules_in
from .modes import holding
from .scoring import score
from .sources.contents import Contents, are_same_rows
from .sources.feeding import as_pair
from .sources.indexed import Indexed, InMemory
from .sources.inventory import Inventory
from .sources.protocol import Supply
from .task import Task

RATES = 256  # of a schedule, at evenly spaced steps


def describe_step(task: Task) -> dict[str, str]:
    """What all ranks and any checkpoint must agree on. A schedule is known by a few rates."""
    step = task.settings.step
    steps = _steps(task)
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


def identity_of(task: Task) -> dict[str, Any]:
    """As a checkpoint stores it. The keys are part of the format, and name a difference."""
    asked = task.settings
    model = task.model
    shapes = [(name, list(p.shape), str(p.dtype)) for name, p in model.named_parameters()]
    kinds = sorted(autocasting(task.feed.device))
    first = _first_batch(task)
    return describe_step(task) | {
        "schedule": _schedules(task),
        "numbers in the step": _numbers_in(asked.step),
        "epochs": int(asked.epochs),
        "batch size": task.supply.batch_size if isinstance(task.supply, Indexed) else None,
        "patience": asked.patience and int(asked.patience),
        "seed": asked.short_seed,
        "ranks": task.ranks.size,
        "data": task.ranks.gather(_digests(task.supply, task.contents)),
        "validation": task.held_out
        and task.ranks.gather(_digests(task.held_out, task.held_out_contents)),
        "model": portable(f"{model} {shapes}"),
        "layers in eval mode": [name for name, part in model.named_modules() if not part.training],
        "autocast": sorted({str(torch.get_autocast_dtype(kind)) for kind in kinds}),
        **held_fixed(task),
        "trainable parameters": digests_of(trainable_in(model)),
        "cost": str(cost_at_a_ramp(task, _at_fixed_values(model, task.cost), first)),
        "cost function": name_of(task.cost),
        "targets of that cost": task.ranks.gather(Inventory([b.y for b in first]).digests()),
    }


def portable(printed: str) -> str:
    """Drop from a printed model its addresses, and the `bias=` that only newer torch shows."""
    return re.sub(r" at 0x\w+|, bias=(True|False)", "", printed)


def frozen_in(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def differences(saved: dict[str, Any], asked: dict[str, Any], floats: torch.dtype) -> list[str]:
    """The keys in which two identities differ, but for those that fixed_values.py compares."""
    tests: dict[str, Callable[[Any, Any], bool]] = {
        "data": _on_each_rank,
        "validation": _on_each_rank,
        "cost": partial(_but_for_rounding, floats),
    }
    are_random = saved["targets of that cost"] != asked["targets of that cost"]
    excused = {*KINDS, "targets of that cost", "cost" if are_random else "cost function"}
    unequal = (key for key in asked | saved if saved.get(key) != asked.get(key))
    return [
        key
        for key in unequal
        if key not in excused and not (key in tests and tests[key](saved[key], asked[key]))
    ]


def _on_each_rank(saved: Any, asked: Any) -> bool:
    comparable = isinstance(saved, list) and isinstance(asked, list) and len(saved) == len(asked)
    return comparable and all(map(are_same_rows, saved, asked))


def _but_for_rounding(floats: torch.dtype, saved: str, asked: str) -> bool:
    """The same cost may come out a little differently on another device."""
    return math.isclose(float(saved), float(asked), rel_tol=max(1e-5, 2 * torch.finfo(floats).eps))


def _digests(supply: Supply, contents: Contents | None) -> dict[str, str]:
    if contents is not None:
        return contents.digests
    assert isinstance(supply, InMemory)
    return {"known by": "its arrays", "rows": checksum("", {"X": supply.X, "y": supply.y})}


def _steps(task: Task) -> int:
    return int(task.settings.epochs) * (task.supply.steps or 1)


def _schedules(task: Task) -> list[str]:
    """A digest of each schedule's rates, to six digits."""
    taken = range(0, _steps(task), max(_steps(task) // RATES, 1))
    schedules = [rule.lr for rule in rules_in(task.settings.step) if callable(rule.lr)]
    return [checksum(" ".join(f"{rate_at(lr, t):.6g}" for t in taken), {}) for lr in schedules]


def _numbers_in(step: Step) -> list[str]:
    """The floats that the user's own functions read, such as a rate in a closure."""
    found: list[Any] = []
    while isinstance(step, Clipped):
        step = step.step
    for function in step, *(rule.update for rule in rules_in(step)):
        if isinstance(function, partial):
            found += [*function.args, *function.keywords.values()]
        elif isinstance(function, FunctionType) and function.__module__ != Rule.__module__:
            found += captured_by(function).values()
    return sorted(str(value) for value in found if isinstance(value, float))


def _first_batch(task: Task) -> list[Batch]:
    """Of a shuffled source, the one that it gives under fixed seeds, whatever the model's start."""
    if task.contents is None or task.contents.first is None:
        return task.first_batch(task.supply)
    return [task.feed(*as_pair(task.contents.first), copy=True)]


def _at_fixed_values(model: nn.Module, cost: Cost) -> Cost:
    """A cost may read the model's parameters, as a penalty does, and those may start anywhere."""

    def fixed(prediction: Any, y: Any) -> Tensor:
        with holding(model, values):
            return cost(prediction, y)

    values = {
        name: _ramp(parameter)
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter)
    }
    return fixed


def cost_at_a_ramp(task: Task, cost: Cost, batches: list[Batch]) -> float:
    return score(task.model, cost, batches, task.ranks, instead=_ramp).cost


def _ramp(like: Tensor) -> Tensor:
    """Values that could be probabilities, and differ from class to class."""
    steps = torch.arange(like.numel(), device=like.device) % 7
    return (0.125 + steps / 8).to(like.dtype).view(like.shape)
