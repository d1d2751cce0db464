"""The processes that share a fit, and their messages. They exchange sums, never rows.

A message is JSON and tensors. Unlike a pickle, reading it calls nothing that it names.
"""

import atexit
import json
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import DeviceError, InputError, LinregError, NoMinimumError
from .compat import tree_leaves
from .devices import CPU, Device
from .files import storable
from .parallel import Add, Value, added, merged, moved

FRAME = 256  # bytes that every rank sends at once: a message's length, and its start
KINDS: list[type[LinregError]] = [NoMinimumError, *LinregError.__subclasses__(), LinregError]
FAILURES = {kind.__name__: kind for kind in KINDS}


@dataclass(frozen=True)
class Ranks:
    """Every exchange starts with a `gather`, so a rank that fails can answer whichever is next."""

    group: Any = None  # a torch.distributed process group, or None for a process on its own
    gpu: torch.device | None = None  # this rank's, for a backend that carries nothing on a CPU

    @staticmethod
    def for_data(group: Any, device: Device | None, data: Any) -> "Ranks":
        """Return the ranks, with the GPU that was asked for by number, or else `data`'s first."""
        if group is None:
            return SINGLE_PROCESS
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
        """Return each rank's value, in rank order. If any sent an error, all raise it."""
        if self.group is None:
            return [value]
        own = _Failure.of(value) if isinstance(value, LinregError) else value
        values = [from_bytes(message) for message in self._exchange(to_bytes(own))]
        failures = [found for found in values if isinstance(found, _Failure)]
        if failures:
            # Only the rank that read a bad row can say where it is. The others send no words.
            first = next((failure for failure in failures if failure.message), failures[0])
            alike = isinstance(value, LinregError) and own == first
            error = cast(LinregError, value) if alike else FAILURES[first.kind](first.message)
            error.shared = True
            raise error
        return values

    def all_reduce(self, own: Tensor) -> None:
        """Sum over the ranks, in place and on the device. Call it right after a `gather`."""
        with _explaining_a_lost_rank(), self._on_backend_device(own) as sent:
            dist.all_reduce(sent, group=self.group)

    def broadcast(self, source: int, own: Tensor) -> None:
        """Overwrite a tensor with the source rank's, in place. Call it right after a `gather`."""
        with _explaining_a_lost_rank(), self._on_backend_device(own) as sent:
            dist.broadcast(sent, group=self.group, group_src=source)

    def require_same(self, **settings: Any) -> None:
        each = self.gather(settings)
        keys = dict.fromkeys(key for found in each for key in found)
        differing = [k for k in keys if any(found.get(k) != each[0].get(k) for found in each)]
        if differing:
            raise InputError(f"The ranks have different {', '.join(differing)}. Give all the same.")

    def merge(self, own: Value | None, add: Add[Value] = added) -> Value:
        """Add in rank order, so that all ranks get the same bits and take the same decisions.

        Tensors travel by the CPU, and end where this rank's were. None stands for no rows.
        """
        if self.group is None:
            return cast(Value, own)
        places = [leaf.device for leaf in tree_leaves(own) if isinstance(leaf, Tensor)]
        return moved(merged(self.gather(own), add), places[0] if places else "cpu")

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise one rank's error on all, which would otherwise wait for it for ever."""
        try:
            yield
        except Exception as error:
            if self.group is None or getattr(error, "shared", False):
                raise
            foreign = InputError(f"Rank {self.index} failed: {type(error).__name__}: {error}")
            self.gather(error if isinstance(error, LinregError) else foreign)
        self.gather(None)

    def _exchange(self, message: bytes) -> list[bytes]:
        """Return each rank's message. A short one takes one collective, and a long one another."""
        whole = np.frombuffer(bytearray(len(message).to_bytes(8) + message).ljust(FRAME), np.uint8)
        own = torch.from_numpy(whole[:FRAME]).to(self._backend_device(CPU))
        frames = own.new_empty(self.size, FRAME)
        messages = []
        with _explaining_a_lost_rank():
            dist.all_gather(tracked_aliases(*frames), tracked_aliases(own)[0], self.group)
        for rank, frame in enumerate(frames.cpu().numpy()):
            end = 8 + int.from_bytes(frame[:8].tobytes())
            rest = whole[:0]
            if end > FRAME:
                rest = whole[FRAME:] if rank == self.index else np.empty(end - FRAME, np.uint8)
                self.broadcast(rank, torch.from_numpy(rest))
            messages.append(frame[8:end].tobytes() + rest.tobytes())
        return messages

    @contextmanager
    def _on_backend_device(self, own: Tensor) -> Iterator[Tensor]:
        """Yield the tensor itself if the backend can take it, or else a copy that comes back."""
        sent = own.to(self._backend_device(own.device)).contiguous()
        yield tracked_aliases(sent)[0]
        if sent is not own:
            own.copy_(sent)

    def _backend_device(self, device: torch.device) -> torch.device:
        """Return this device if the backend can send from it, and otherwise one that it can."""
        pairs = dist.get_backend_config(self.group).split(",")  # such as cpu:gloo,cuda:nccl
        kinds = [pair.partition(":")[0] for pair in pairs]
        if device.type in kinds:
            return device
        return self.group.bound_device_id or self.gpu or torch.device(kinds[0])


SINGLE_PROCESS = Ranks()


class _Failure(NamedTuple):
    kind: str
    message: str

    @staticmethod
    def of(error: LinregError) -> "_Failure":
        kinds = (name for name, kind in FAILURES.items() if isinstance(error, kind))
        return _Failure(next(kinds), str(error))


@contextmanager
def _explaining_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as cause:
        error = DeviceError("Another rank has stopped or cannot be reached. Check it, and rerun.")
        error.shared = True
        raise error from cause


# Nested values as JSON and tensors, for messages and checkpoints


PACKAGE = __name__.partition(".")[0]
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
MAPPINGS = {kind.__name__: kind for kind in (dict, Counter)}
DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}


def to_bytes(value: Any) -> bytes:
    tensors: dict[str, Tensor] = {}
    text = json.dumps(packed(value, tensors)).encode()
    return text + b"\n" + (safetensors.torch.save(storable(tensors)) if tensors else b"")


def from_bytes(message: bytes) -> Any:
    try:
        text, _, rest = message.partition(b"\n")
        return unpacked(json.loads(text), safetensors.torch.load(rest) if rest else {})
    except (ValueError, TypeError, LookupError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Another rank sent a message that cannot be read ({error!r}). Run the same release "
            "of torch-linreg on all ranks."
        ) from None


def packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return a JSON scalar as it is, and all else as [kind, contents]. Arrays go in `tensors`."""
    kind = type(value)
    if kind is int and value.bit_length() > 64:  # Python refuses to read very long decimals
        return ["hex", hex(value)]
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in (float, torch.dtype, torch.device):
        return [kind.__name__, str(value)]
    if isinstance(value, np.ndarray | np.number | np.bool_):
        label = "array" if isinstance(value, np.ndarray) else "scalar"
        return [label, packed(torch.from_numpy(np.array(value)), tensors)]
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().to_dense()
        return ["tensor", name]
    if kind in SEQUENCES.values():
        return [kind.__name__, [packed(item, tensors) for item in value]]
    if kind in MAPPINGS.values():
        return [kind.__name__, packed(list(value.items()), tensors)]
    items = [getattr(value, name) for name in _fields(kind)]
    return [f"{kind.__module__}:{kind.__name__}", packed(items, tensors)]


def unpacked(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Reverse `packed`."""
    if not isinstance(tree, list):
        return tree
    label, contents = tree
    if label in SEQUENCES:
        return SEQUENCES[label](unpacked(item, tensors) for item in contents)
    inner = unpacked(contents, tensors)
    match label:
        case "hex":
            return int(inner, 16)
        case "float":
            return float(inner)
        case "dtype":
            return DTYPES[inner]
        case "device":
            return torch.device(inner)
        case "tensor":
            return tensors[inner]
        case "array":
            return Tensor.numpy(inner)
        case "scalar":
            return Tensor.numpy(inner)[()]
    return MAPPINGS[label](dict(inner)) if label in MAPPINGS else _record(label, inner)


def _record(label: str, items: list[Any]) -> Any:
    """Rebuild a record field by field, so that none of its class's code runs."""
    module, name = str(label).split(":")
    kind = vars(sys.modules[module])[name]
    named = dict(zip(_fields(kind), items, strict=True))
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    record = object.__new__(kind)
    vars(record).update(named)
    return record


def _fields(kind: Any) -> list[str]:
    """Return the fields of a named tuple or dataclass of this package, and refuse all else."""
    if isinstance(kind, type) and kind.__module__.startswith(f"{PACKAGE}."):
        if is_dataclass(kind):
            return [field.name for field in fields(kind)]
        if issubclass(kind, tuple):
            return list(vars(kind)["_fields"])
    raise TypeError(f"{kind} is not plain data")


# Tensors that a collective still holds


EXIT_TIMEOUT = 2.0  # seconds: a collective that failed may never let go
OWN_REFERENCES = 2  # references to an alias, from the list and from the call that counts them

_IN_FLIGHT: list[Tensor] = []


def tracked_aliases(*tensors: Tensor) -> list[Tensor]:
    """Return aliases of these tensors for a collective, which must release them before exit.

    Gloo's threads let go of a tensor a little after its collective has ended, and need the GIL to
    do so. If Python is exiting by then, the process aborts. Only the collective refers to an alias,
    so its count of references shows when that has happened.
    """
    _drop_released()
    aliases = [tensor.detach() for tensor in tensors]
    _IN_FLIGHT.extend(aliases)
    return aliases


def _drop_released() -> None:
    """Drop the aliases that torch has released. While it holds one, it holds one reference."""
    counts = list(map(sys.getrefcount, _IN_FLIGHT))
    pairs = zip(_IN_FLIGHT, counts, strict=False)
    _IN_FLIGHT[:] = [alias for alias, count in pairs if count > OWN_REFERENCES]


@atexit.register
def _wait_for_all() -> None:
    deadline = time.monotonic() + EXIT_TIMEOUT
    while _IN_FLIGHT and time.monotonic() < deadline:
        time.sleep(0.001)
        _drop_released()
