"""Find what a step or a cost holds, however it was made of rules, wrappers and functions."""

import dis
import gc
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

from torch import Tensor, nn

from ..steps import Rule, Step
from ..support.compat import version_of
from .modes import tensors_of

DEPTH = 8  # of references followed from the step


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def rules_in(step: Step) -> list[Rule]:
    return [found for found in held_by(step) if isinstance(found, Rule)]


def stores_in(step: Step, model: nn.Module) -> dict[object, int]:
    """Its rules, and the tensors outside them, each with a count of its changes in place."""
    own = set(tensors_of(model).values())
    found = dict[object, int]()
    for held in held_by(step):
        if isinstance(held, Rule):
            found[held] = 0
        elif isinstance(held, Tensor) and held not in own and not held.is_inference():
            found[held] = version_of(held)
    return found


def held_by(function: object) -> Iterator[object]:
    seen: set[int] = set()
    level: list[object] = [function]
    for _ in range(DEPTH):
        level = list({id(found): found for found in level if id(found) not in seen}.values())
        seen.update(map(id, level))
        yield from level
        level = [inner for found in level for inner in _inside(found)]


def captured_by(function: FunctionType) -> dict[str, object]:
    """The defaults, globals and enclosing variables that it reads and does not assign."""
    code = function.__code__
    defaults = zip(
        code.co_varnames[: code.co_argcount][::-1],
        (function.__defaults__ or ())[::-1],
        strict=False,
    )
    found = dict(defaults) | (function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    uses = [(use.opname, use.argval) for use in dis.get_instructions(code)]
    found |= {name: function.__globals__.get(name) for how, name in uses if how == "LOAD_GLOBAL"}
    assigned = {name for how, name in uses if how in ("STORE_GLOBAL", "STORE_DEREF")}
    return {name: value for name, value in found.items() if name not in assigned}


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
