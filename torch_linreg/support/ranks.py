"""The processes that share a fit. They exchange sums, never rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import DeviceError, InputError, LinregError

Value = TypeVar("Value")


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
            values = [
                DeviceError("Another rank has stopped or cannot be reached. Check it, and rerun.")
            ]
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

    def each(self, tensor: Tensor) -> list[Tensor]:
        if self.group is None:
            return [tensor]
        return [part.to(tensor.device) for part in self.gather(tensor.detach().cpu().clone())]

    def sum(self, tensor: Tensor) -> Tensor:
        """Added in rank order, so that all ranks get the same bits and take the same decisions."""
        return tensor if self.group is None else torch.stack(self.each(tensor)).sum(dim=0)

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
