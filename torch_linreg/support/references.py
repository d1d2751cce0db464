"""Find the objects that a user's function or object refers to.

`train` looks in this way for the rules inside a step, and the gradient checker for the modules
that a function uses.
"""

import dis
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any


def reachable(
    roots: Iterable[Any], referents: Callable[[Any], Iterable[Any]], levels: int
) -> Iterator[Any]:
    """Yield each object once, breadth first. The roots are the first of the `levels`.

    `referents` returns the objects that one object leads to, and so decides where the walk stops.
    """
    seen: dict[int, Any] = {}  # it keeps each object alive, so that no id is used again
    candidates = roots
    for _ in range(levels):
        level = {id(value): value for value in candidates if id(value) not in seen}
        seen |= level
        yield from level.values()
        candidates = (inner for value in level.values() for inner in referents(value))


def globals_named_by(function: FunctionType) -> list[Any]:
    """Return the global of each name in a function or those nested in it, or None if it has none.

    The names of attributes count too, so this may find more than the function uses.
    """
    return [function.__globals__.get(name) for name in _names(function.__code__)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def captured_by(function: FunctionType) -> dict[str, object]:
    """Return the defaults, globals and enclosing variables that it reads and does not assign."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount]
    defaults = function.__defaults__ or ()
    found = dict(zip(reversed(arguments), reversed(defaults), strict=False))
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    uses = [(use.opname, use.argval) for use in dis.get_instructions(code)]
    found |= {name: function.__globals__.get(name) for how, name in uses if how == "LOAD_GLOBAL"}
    assigned = {name for how, name in uses if how in ("STORE_GLOBAL", "STORE_DEREF")}
    return {name: value for name, value in found.items() if name not in assigned}
