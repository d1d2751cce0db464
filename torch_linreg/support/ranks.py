"""The processes that share a fit. They exchange sums, never rows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import DeviceError, InputError, LinregError, NoMinimumError
from .compat import tree_leaves
from .devices import CPU, Device
from .lending import lent
from .merging import Add, Value, added, merged, moved
from .messages import from_bytes, to_bytes

FRAME = 256  # bytes that every rank sends at once: a message's length, and its start
KINDS: list[type[LinregError]] = [NoMinimumError, *LinregError.__subclasses__(), LinregError]
FAILURES = {kind.__name__: kind for kind in KINDS}


class Failure(NamedTuple):
    kind: str
    message: str

    @staticmethod
    def of(error: LinregError) -> "Failure":
        kinds = (name for name, kind in FAILURES.items() if isinstance(error, kind))
        return Failure(next(kinds), str(error))


@dataclass(frozen=True)
class Ranks:
    """Every exchange starts with a `gather`, so a rank that fails can answer whichever is next."""

    group: Any = None  # a torch.distributed process group, or None for a process on its own
    gpu: torch.device | None = None  # this rank's, for a backend that carries nothing on a CPU

    @staticmethod
    def beside(group: Any, device: Device | None, data: Any) -> "Ranks":
        """With the GPU that was asked for by its number, or else the first that `data` is on."""
        if group is None:
            return ALONE
        if re.fullmatch(r"cuda:\d+", str(device)):
            return Ranks(group, torch.device(str(device)))
        places = (getattr(leaf, "device", None) for leaf in tree_leaves(data))
        gpus = (at for at in places if isinstance(at, torch.device) and at.type == "cuda")
        return Ranks(group, next(gpus, None))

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
        own = Failure.of(value) if isinstance(value, LinregError) else value
        values = [from_bytes(message) for message in self._exchange(to_bytes(own))]
        if failures := [found for found in values if isinstance(found, Failure)]:
            # Only the rank that read a bad row can say where it is. The others send no words.
            first = next((failure for failure in failures if failure.message), failures[0])
            alike = isinstance(value, LinregError) and own == first
            error = cast(LinregError, value) if alike else FAILURES[first.kind](first.message)
            error.shared = True
            raise error
        return values

    def add_up(self, own: Tensor) -> None:
        """In place, and on its device. Call it straight after a `gather`."""
        with _reaching_the_others(), self._within_reach(own) as sent:
            dist.all_reduce(sent, group=self.group)

    def copy_from(self, source: int, own: Tensor) -> None:
        """Likewise."""
        with _reaching_the_others(), self._within_reach(own) as sent:
            dist.broadcast(sent, group=self.group, group_src=source)

    def require_same(self, **settings: Any) -> None:
        each = self.gather(settings)
        keys = dict.fromkeys(key for found in each for key in found)
        if differing := [k for k in keys if any(found.get(k) != each[0].get(k) for found in each)]:
            raise InputError(f"The ranks have different {', '.join(differing)}. Give all the same.")

    def merge(self, own: Value | None, add: Add[Value] = added) -> Value:
        """Added in rank order, so that all ranks get the same bits and take the same decisions.

        Tensors travel by the CPU, and end where this rank's were. None stands for no rows.
        """
        if self.group is None:
            return cast(Value, own)
        places = [leaf.device for leaf in tree_leaves(own) if isinstance(leaf, Tensor)]
        return moved(merged(self.gather(own), add), places[0] if places else "cpu")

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

    def _exchange(self, message: bytes) -> list[bytes]:
        """A short message takes one collective. The rest of a long one is sent by itself."""
        whole = np.frombuffer(bytearray(len(message).to_bytes(8) + message).ljust(FRAME), np.uint8)
        own = torch.from_numpy(whole[:FRAME]).to(self._carrier(CPU))
        frames, messages = own.new_empty(self.size, FRAME), []
        with _reaching_the_others():
            dist.all_gather(lent(*frames), lent(own)[0], self.group)
        for rank, frame in enumerate(frames.cpu().numpy()):
            end, rest = 8 + int.from_bytes(frame[:8].tobytes()), whole[:0]
            if end > FRAME:
                rest = whole[FRAME:] if rank == self.index else np.empty(end - FRAME, np.uint8)
                self.copy_from(rank, torch.from_numpy(rest))
            messages.append(frame[8:end].tobytes() + rest.tobytes())
        return messages

    @contextmanager
    def _within_reach(self, own: Tensor) -> Iterator[Tensor]:
        """The tensor itself if the backend can take it, and otherwise a copy that comes back."""
        sent = own.to(self._carrier(own.device)).contiguous()
        yield lent(sent)[0]
        if sent is not own:
            own.copy_(sent)

    def _carrier(self, device: torch.device) -> torch.device:
        pairs = dist.get_backend_config(self.group).split(",")  # such as cpu:gloo,cuda:nccl
        kinds = [pair.partition(":")[0] for pair in pairs]
        if device.type in kinds:
            return device
        return self.group.bound_device_id or self.gpu or torch.device(kinds[0])


@contextmanager
def _reaching_the_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as cause:
        error = DeviceError("Another rank has stopped or cannot be reached. Check it, and rerun.")
        error.shared = True
        raise error from cause


ALONE = Ranks()
