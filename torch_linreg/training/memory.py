"""Find what a step remembers, however it was put together from rules, wrappers and functions."""

import copy
import gc
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..steps import Clipped, Rule, State, Step, rate_at
from .modes import tensors_of
from .task import Task

DEPTH = 8  # of references followed from the step


def rules_in(step: Step) -> list[Rule]:
    return [found for found in _held_by(step) if isinstance(found, Rule)]


def snapshot(task: Task) -> Callable[[], None]:
    """A function that rolls the model and the step back to what they are now."""
    values, rules = copy.deepcopy(task.model.state_dict()), rules_in(task.settings.step)
    kept = [_copied(rule.states) for rule in rules]

    def roll_back() -> None:
        task.model.load_state_dict(values)
        for rule, states in zip(rules, kept, strict=True):
            rule.states = _copied(states)

    return roll_back


def _copied(states: dict[Tensor, State]) -> dict[Tensor, State]:
    return defaultdict(dict, {key: copy.deepcopy(state) for key, state in states.items()})


def describe_step(task: Task) -> dict[str, str]:
    """What all ranks and any checkpoint must agree on. A schedule is known by a few rates."""
    step, steps = task.settings.step, int(task.settings.epochs) * (task.supply.steps or 1)
    found: dict[str, list[Any]] = defaultdict(list)
    if not isinstance(step, Rule | Clipped):
        found["step"].append(name_of(step))
    for part in _held_by(step):
        if isinstance(part, Clipped):
            found["max_norm"].append(float(part.max_norm))
        if isinstance(part, Rule):
            taken = sorted({0, steps // 8, steps // 2, max(steps - 1, 0)})
            rates = [rate_at(part.lr, t) for t in taken] if callable(part.lr) else part.lr
            for key, value in ({"step": name_of(part.update), "lr": rates} | part.settings).items():
                found[key].append(value)
    return {key: json.dumps(values, default=str) for key, values in found.items()}


def loose_tensors(step: Step, model: nn.Module) -> dict[Tensor, int]:
    """Those that it holds outside any rule's state, each with the count of its changes in place."""
    own = set(tensors_of(model).values())
    held = (found for found in _held_by(step) if isinstance(found, Tensor) and found not in own)
    return {tensor: tensor._version for tensor in held if not tensor.is_inference()}


def _held_by(step: Step) -> Iterator[object]:
    seen: set[int] = set()
    level: list[object] = [step]
    for _ in range(DEPTH):
        level = list({id(found): found for found in level if id(found) not in seen}.values())
        seen.update(map(id, level))
        yield from level
        level = [inner for found in level for inner in _inside(found)]


def _inside(value: object) -> list[object]:
    if isinstance(value, Rule):
        return [value.update]
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        return [*(value.__closure__ or ()), value.__defaults__, vars(value), *named]
    return [] if isinstance(value, Tensor | type | ModuleType) else gc.get_referents(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)
