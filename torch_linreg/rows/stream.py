"""Rows that arrive in batches, again for each pass, and perhaps on several ranks."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..support.devices import Device, autograd_on, choose_device
from ..support.ranks import Add, Ranks, Value, added, merged, moved
from ..support.tensors import Batch, Progress, as_tensor
from .arrays import Arrays, to_arrays
from .source import GPU_WORK, Extent, OfBatch, Schema

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Trusted:
    """Batches from a source that notices changes itself, so that a pass needs no checksum."""

    read: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.read()


class Scan(NamedTuple):
    """What the first pass found."""

    schema: Schema
    extent: Extent  # in the user's weights
    rows: int
    weight_unit: float

    def merge(self, other: "Scan") -> "Scan":
        a, b = self.schema, other.schema
        if (a.columns, a.names, a.targets) != (b.columns, b.names, b.targets):
            raise InputError(
                f"The batches disagree on their columns: {a.names or a.columns} with targets "
                f"{a.targets or 1}, then {b.names or b.columns} with {b.targets or 1}. Give "
                "every batch and rank the same ones, in the same order."
            )
        dtype = a.dtype if a.dtype == b.dtype else torch.float64
        schema = a._replace(dtype=dtype, precision=a.precision.maximum(b.precision))
        unit = max(self.weight_unit, other.weight_unit)
        return Scan(schema, self.extent.merge(other.extent), self.rows + other.rows, unit)


class Stream:
    """Makes a first pass at once, to learn what it must know beforehand."""

    def __init__(
        self, batches: Iterable[Any], ranks: Ranks, device: Device, progress: Progress | None
    ) -> None:
        if isinstance(batches, Iterator):
            raise InputError(
                "The batches are a one-shot iterator, but fit needs several passes. Pass a list, "
                "a DataLoader, or an object whose __iter__ starts afresh."
            )
        self.source, self.ranks, self.progress = batches, ranks, progress
        own, count, checksum, home = None, 0, 0, torch.device("cpu")
        for part in _parts(batches):
            try:
                extent, home = moved(part.extent(), "cpu"), part.device
            except InputError as error:
                where = f"On rank {ranks.index}, in" if ranks.size > 1 else "In"
                raise InputError(f"{where} the batch after {count:,} rows: {error}") from None
            extent = extent._replace(weight=extent.weight * part.weight_unit)
            own = merged([own, Scan(part.schema, extent, part.count, part.weight_unit)], Scan.merge)
            count, checksum = count + part.count, checksum + self._checksum(part)
        self.seen = count, checksum % 2**64  # of this rank's rows
        if not (scan := ranks.merge(own, Scan.merge)):
            raise InputError("The data is empty. Pass at least one row of positive weight.")
        self.schema, self._extent, self.count, self.weight_unit = scan
        self.total_weight = float(scan.extent.weight) / self.weight_unit
        self.device = choose_device(device, home, self.count * self.schema.columns**2 > GPU_WORK)

    def extent(self) -> Extent:
        return moved(self._extent, self.device)

    def total(
        self, of: OfBatch[Value], add: Add[Value] = added, start: Any = None, size: int = 0
    ) -> Value:
        own = merged(chain([start], map(of, self._batches(size))), add)
        return moved(self.ranks.merge(own, add), self.device)

    def kept(self) -> "Stream":
        quiet = copy.copy(self)
        quiet.progress = None
        return quiet

    def _batches(self, size: int) -> Iterator[Batch]:
        count = checksum = 0
        for part in _parts(self.source):
            count, checksum = count + part.count, checksum + self._checksum(part)
            if part.schema.columns != self.schema.columns:
                break
            weights, ratio = part.weights, part.weight_unit / self.weight_unit
            if weights is None and ratio != 1:
                weights = torch.ones(len(part.X), dtype=torch.float64)
            weights = None if weights is None else weights * ratio
            yield from replace(part, weights=weights, device=self.device).batches(size)
            if self.progress:
                self.progress(count, self.seen[0])
        if (count, checksum % 2**64) != self.seen:
            raise InputError(
                f"The data changed between passes ({self.seen[0]:,} rows, then {count:,}). Pass a "
                "source that gives the same rows each time it is iterated."
            )

    def _checksum(self, part: Arrays) -> int:
        """The sum of a hash of each row, which does not depend on their order."""

        def mixed(bits: Tensor) -> Tensor:
            return (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D  # an odd number; overflow wraps

        def hashed(batch: Batch) -> int:
            weights = [] if batch.weights is None else [batch.weights * part.weight_unit]
            bits = torch.cat([t.view(BITS[t.itemsize]).long() for t in (*batch[:2], *weights)], 1)
            places = torch.arange(1, 2 * bits.shape[1], 2, device=bits.device)
            return int(mixed(mixed((mixed(bits) * places).sum(dim=1))).sum())

        return 0 if isinstance(self.source, Trusted) else part.total(hashed)


def _parts(batches: Iterable[Any]) -> Iterator[Arrays]:
    """Each batch that has rows, left on the device where it is."""
    for batch in batches if isinstance(batches, Iterable) else [()]:
        shaped = isinstance(batch, tuple | list) and len(batch) in (2, 3)
        if not shaped or not hasattr(batch[0], "__len__"):
            raise InputError(
                "y is missing. Pass X and y, or a source of (X, y) batches such as a DataLoader."
            )
        X, y, weights = Batch(*batch)
        if (len(X) or len(y)) and (weights is None or as_tensor(weights, "weights").any()):
            # A generator that yields inside no_grad or inference_mode leaves that mode on for us.
            with autograd_on():
                home = X.device if getattr(X, "is_cuda", False) else "cpu"
                yield to_arrays(X, y, weights, home, None)
