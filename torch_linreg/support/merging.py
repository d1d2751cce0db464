"""Add up values that come in parts, and move them between devices."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from .compat import tree_map_only

Value = TypeVar("Value")
Add: TypeAlias = Callable[[Value, Value], Value]


def added(a: Any, b: Any) -> Any:
    """a += b, or that for each of their items if they are tuples."""
    if isinstance(a, tuple):
        return tuple(map(added, a, b))
    a += b
    return a


def added_by_key(a: dict[Any, Any], b: dict[Any, Any]) -> dict[Any, Any]:
    return {key: a.get(key, 0) + b.get(key, 0) for key in a | b}


def merged(parts: Iterable[Value | None], add: Add[Value] = added) -> Value:
    """The sum of the parts that are not None; None if all are."""
    present = (part for part in parts if part is not None)
    return reduce(add, present, cast(Value, next(present, None)))


def merged_in_pairs(parts: Iterable[Value], add: Add[Value] = added) -> Value:
    """The same by halves, so that rounding grows only with the logarithm of their number."""
    pending: list[Value] = []
    for count, part in enumerate((part for part in parts if part is not None), 1):
        while count % 2 == 0:
            part, count = add(pending.pop(), part), count // 2
        pending.append(part)
    return merged(pending, add)


def moved(value: Value, device: torch.device | str) -> Value:
    """With every tensor in it on the device."""
    return cast(Value, tree_map_only(Tensor, lambda t: t.detach().to(device), value))
