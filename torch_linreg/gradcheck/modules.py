"""Find the modules that a function uses, widen them for a check, and put them back."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from itertools import islice
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..support.compat import is_spectral_norm, tensor_tables
from .variables import wider

MAX_ITEMS = 1000  # of a container, that are looked into
MAX_NESTING = 4  # of a module's containers, that are put back


def held_by(value: Any, most: int | None = None) -> list[Any]:
    """What a function closes over, or an object contains."""
    if isinstance(value, Tensor | ModuleType | type | str):
        return []
    if isinstance(value, FunctionType):
        enclosed = gc.get_referents(*value.__closure__ or ())  # a cell may be empty
        named = map(value.__globals__.get, _names(value.__code__))
        return [*enclosed, *(value.__defaults__ or ()), *named]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    held = list(getattr(value, "__dict__", {}).values())
    held += [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    if isinstance(value, Mapping | list | tuple | set):
        held += islice(_contents(value), most)
    return held


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def modules_of(values: Iterable[Any], depth: int = 5) -> list[nn.Module]:
    """The outermost modules within a few references of these values."""
    found: list[nn.Module] = []
    seen: dict[int, Any] = {}
    for _ in range(depth):
        fresh = {id(value): value for value in values if id(value) not in seen}
        seen |= fresh
        found += [value for value in fresh.values() if isinstance(value, nn.Module)]
        holders = filter(_is_the_users, fresh.values())
        values = [x for holder in holders for x in held_by(holder, MAX_ITEMS)]
    for root in found:
        if any(map(nn.parameter.is_lazy, [*root.parameters(), *root.buffers()])):
            raise InputError(
                f"{type(root).__name__} has lazy parameters, which have no values yet. Call it "
                "once on a batch, then check it."
            )
    inner = {id(part) for root in found for part in root.modules() if part is not root}
    return [root for root in found if id(root) not in inner]


def _is_the_users(value: Any) -> bool:
    from_torch = isinstance(value, FunctionType) and str(value.__module__).startswith("torch.")
    return not from_torch and not isinstance(value, nn.Module)


def layers_of(roots: list[nn.Module]) -> list[nn.Module]:
    """Those whose attributes Python holds, as it does not a scripted module's."""
    layers = {id(layer): layer for root in roots for layer in root.modules()}
    return [layer for layer in layers.values() if not isinstance(layer, torch.jit.ScriptModule)]


class Attributes:
    """What some layers hold now: their attributes, and the contents of their dicts and lists."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.containers: list[tuple[Any, Any]] = []
        held: list[Any] = [vars(layer) for layer in layers]
        for _ in range(MAX_NESTING):
            found = [x for x in held if isinstance(x, dict | list | deque)]
            self.containers += [(x, copy(x)) for x in found]
            held = [x for container in found for x in islice(_contents(container), MAX_ITEMS)]

    def restore(self) -> None:
        for now, before in self.containers:
            if (now or before) and not _holds_the_same(now, before):
                now.clear()
                (now.update if isinstance(now, dict) else now.extend)(before)


def _contents(container: Iterable[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container


def _holds_the_same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(is_, _contents(one), _contents(other)))


def prepare(layers: list[nn.Module], width: int) -> None:
    """Give them wide copies of their tensors, and the mode in which they can be checked."""
    copies: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    for layer in layers:
        for table in tensor_tables(layer):
            for name, x in table.items():
                if x is not None and x not in copies:
                    copies[x] = x.to(wider(x.dtype, width), copy=True)
                table[name] = copies.get(x)
        if isinstance(layer, nn.RNNBase) and not layer.training:
            layer.training = True
            layer.dropout = 0.0  # the same, but cuDNN has a backward for it
        if is_spectral_norm(layer):
            layer.training = False  # spectral norm's gradient takes its iteration as finished
