"""Find what a step holds, however it was put together from rules, wrappers and functions."""

import gc
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from torch import Tensor, nn

from ..steps import Rule, Step
from .modes import tensors_of

DEPTH = 8  # of references followed from the step


def rules_in(step: Step) -> list[Rule]:
    return [found for found in held_by(step) if isinstance(found, Rule)]


def loose_tensors(step: Step, model: nn.Module) -> dict[Tensor, int]:
    """Those that it holds outside any rule's state, each with the count of its changes in place."""
    own = set(tensors_of(model).values())
    held = (found for found in held_by(step) if isinstance(found, Tensor) and found not in own)
    return {tensor: tensor._version for tensor in held if not tensor.is_inference()}


def held_by(step: Step) -> Iterator[object]:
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
