"""Rows that arrive in batches, again for each pass, and perhaps on several ranks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..support.batches import Progress
from ..support.devices import Device, autograd_on, choose_device
from ..support.ranks import Ranks
from ..support.tensors import as_tensor
from .arrays import Chunk, Rows
from .checks import GPU_WORK, to_rows
from .extent import Extent

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Scan:
    """What a first pass found. `like` is a batch's rows, with only their shape and type left."""

    like: Rows
    extent: Extent  # in the user's weights
    count: int

    def merge(self, other: "Scan") -> "Scan":
        a, b = self.like, other.like
        if (a.X.shape[1], a.names, a.targets) != (b.X.shape[1], b.names, b.targets):
            raise InputError(
                f"The batches disagree on their columns: {a.names or a.X.shape[1]} with targets "
                f"{a.targets or 1}, then {b.names or b.X.shape[1]} with {b.targets or 1}. Give "
                "every batch and rank the same ones, in the same order."
            )
        like = replace(
            a,
            X=a.X if a.X.dtype == b.X.dtype else a.X.double(),
            precision=a.precision.maximum(b.precision),
            weight_unit=max(a.weight_unit, b.weight_unit),
        )
        return Scan(like, self.extent.merge(other.extent), self.count + other.count)


@dataclass(frozen=True)
class Stream(Rows):
    """X and Y are on the meta device: they have the shape of all ranks' rows, and no numbers."""

    in_memory: ClassVar[bool] = False
    batches: Iterable[Any] = field(kw_only=True)
    scan: Scan = field(kw_only=True)
    verify: bool = field(kw_only=True)  # false for a source that notices changes itself
    seen: tuple[int, int] = field(kw_only=True)  # this rank's rows, and a checksum of them

    @property
    def count(self) -> int:
        return self.scan.count

    @property
    def total_weight(self) -> float:
        return float(self.scan.extent.weight) / self.weight_unit

    def extent(self) -> Extent:
        return self.scan.extent.to(self.device)

    def chunks(self, size: int | None = None) -> Iterator[Chunk]:
        count = checksum = 0
        for part in _parts(self.batches):
            count, checksum = count + part.count, checksum + (self.verify and _checksum(part))
            if part.X.shape[1] != self.X.shape[1]:
                break
            weights = part.weights
            if weights is not None or self.weight_unit != 1:
                weights = (
                    torch.ones(len(part.X), dtype=torch.float64) if weights is None else weights
                )
                weights = weights * (part.weight_unit / self.weight_unit)
            yield from replace(part, weights=weights, device=self.device).chunks(size)
            if self.progress:
                self.progress(count, self.seen[0])
        if (count, checksum % 2**64) != self.seen:
            raise InputError(
                f"The data changed between passes ({self.seen[0]:,} rows, then {count:,}). Pass a "
                "source that gives the same rows each time it is iterated."
            )

    def uploaded(self) -> Self:
        return self

    def copy(self) -> Self:
        return self

    def require_finite(self) -> None:
        """The first pass has seen to that."""


@autograd_on()
def to_stream(
    batches: Iterable[Any],
    ranks: Ranks,
    device: Device,
    progress: Progress | None,
    verify: bool = True,
) -> Stream:
    if isinstance(batches, Iterator):
        raise InputError(
            "The batches are a one-shot iterator, but fit needs several passes. Pass a list, a "
            "DataLoader, or an object whose __iter__ starts afresh."
        )
    own, checksum, home = None, 0, torch.device("cpu")
    for part in _parts(batches):
        extent, home = part.extent().to("cpu"), part.device
        if not (extent.least.isfinite() & extent.most.isfinite()).all():
            try:
                part.require_finite()
            except InputError as error:
                where = f"On rank {ranks.index}, in" if ranks.size > 1 else "In"
                raise InputError(
                    f"{where} the batch after {own.count if own else 0:,} rows: {error}"
                ) from None
        like = replace(part, X=part.X[:0].to("meta"), Y=part.Y[:0].to("meta"), weights=None)
        found = Scan(like, extent._replace(weight=extent.weight * part.weight_unit), part.count)
        own, checksum = own.merge(found) if own else found, checksum + (verify and _checksum(part))
    scans = [scan for scan in ranks.gather(own) if scan]
    if not scans:
        raise InputError("The data is empty. Pass at least one row of positive weight.")
    scan = reduce(Scan.merge, scans)
    like, (m, d) = scan.like, (scan.count, scan.like.X.shape[1])
    return Stream(
        X=like.X.new_empty(m, d),
        Y=like.Y.new_empty(m, like.Y.shape[1]),
        weights=None,
        weight_unit=like.weight_unit,
        precision=like.precision,
        device=choose_device(device, home, m * d * d > GPU_WORK),
        names=like.names,
        targets=like.targets,
        progress=progress,
        ranks=ranks,
        batches=batches,
        scan=scan,
        verify=verify,
        seen=(own.count if own else 0, checksum % 2**64),
    )


def _parts(batches: Iterable[Any]) -> Iterator[Rows]:
    """Each batch that has rows, left on the device where it is."""
    for batch in batches if isinstance(batches, Iterable) else [None]:
        if (
            not isinstance(batch, tuple | list)
            or len(batch) not in (2, 3)
            or not hasattr(batch[0], "__len__")
        ):
            raise InputError(
                "y is missing. Pass X and y, or a source of (X, y) batches such as a DataLoader."
            )
        X, y, weights = batch[0], batch[1], batch[2] if len(batch) == 3 else None
        if (len(X) or len(y)) and (weights is None or as_tensor(weights, "weights").any()):
            # A generator that yields inside no_grad or inference_mode leaves that mode on for us.
            with autograd_on():
                home = X.device if getattr(X, "is_cuda", False) else "cpu"
                yield to_rows(X, y, weights, home, None)


def _checksum(part: Rows) -> int:
    """The sum of a hash of each row. It does not depend on their order, so a source may shuffle."""

    def mixed(bits: Tensor) -> Tensor:
        return (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D  # an odd number; overflow wraps

    total = 0
    for X, Y, weights in part.chunks():
        weighted = [] if weights is None else [weights * part.weight_unit]
        bits = torch.cat([t.view(BITS[t.itemsize]).long() for t in (X, Y, *weighted)], dim=1)
        places = torch.arange(1, 2 * bits.shape[1], 2, device=bits.device)
        total += int(mixed(mixed((mixed(bits) * places).sum(dim=1))).sum())
    return total
