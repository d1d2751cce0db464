"""The processes that share a fit. They exchange sums, never rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import DeviceError, InputError, LinregError

Value = TypeVar("Value")
Add: TypeAlias = Callable[[Value, Value], Value]

LOST = "Another rank has stopped or cannot be reached. Check it, and rerun."


def added(a: Any, b: Any) -> Any:
    """a += b, or that for each of their items if they are tuples."""
    if isinstance(a, tuple):
        return tuple(map(added, a, b))
    a += b
    return a


def merged(parts: Iterable[Value | None], add: Add[Value] = added) -> Value:
    """The sum of the parts that are not None; None if all are."""
    present = (part for part in parts if part is not None)
    return reduce(add, present, cast(Value, next(present, None)))


def merged_in_pairs(parts: Iterable[Value], add: Add[Value] = added) -> Value:
    """The same by halves, so that rounding grows only with the logarithm of their number."""
    pending: list[Value] = []
    for count, part in enumerate(parts, 1):
        while count % 2 == 0:
            part, count = add(pending.pop(), part), count // 2
        pending.append(part)
    return merged(pending, add)


def moved(value: Value, device: torch.device | str, copy: bool = False) -> Value:
    """With every tensor in it on the device."""
    return cast(Value, tree_map_only(Tensor, lambda t: t.detach().to(device, copy=copy), value))


@dataclass(frozen=True)
class Ranks:
    """Every exchange is one `gather`, so a rank that fails can answer whichever comes next."""

    group: Any = None  # a torch.distributed process group, or None for a process on its own

    @property
    def index(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, in rank order. If any sent an error, all raise it."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, self.group)
        except RuntimeError:
            values = [DeviceError(LOST)]
        if errors := [value for value in values if isinstance(value, LinregError)]:
            # Only the rank that read a bad row can say where it is. The others send no words.
            failure = next((error for error in errors if str(error)), errors[0])
            failure.shared = True
            raise failure
        return values

    def require_same(self, **settings: Any) -> None:
        first, *others = self.gather(settings)
        if differing := [k for k in first if any(other.get(k) != first[k] for other in others)]:
            raise InputError(f"The ranks have different {', '.join(differing)}. Give all the same.")

    def merge(self, own: Value | None, add: Add[Value] = added) -> Value:
        """Added in rank order, so that all ranks get the same bits and take the same decisions.

        Tensors travel by the CPU, and end where this rank's were. None stands for no rows.
        """
        if self.group is None:
            return cast(Value, own)
        places = [leaf.device for leaf in tree_leaves(own) if isinstance(leaf, Tensor)]
        parts = self.gather(moved(own, "cpu", copy=True))
        return moved(merged(parts, add), places[0] if places else "cpu")

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank is raised on all, which would otherwise wait for it for ever."""
        try:
            yield
        except Exception as error:
            if self.group is None or getattr(error, "shared", False):
                raise
            foreign = InputError(f"Rank {self.index} failed: {type(error).__name__}: {error}")
            self.gather(error if isinstance(error, LinregError) else foreign)
        self.gather(None)


ALONE = Ranks()
