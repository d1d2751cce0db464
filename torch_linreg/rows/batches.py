"""A user's source of batches: read once, kept if it is small, and checked if it is read again."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..support.devices import Device, Mode, in_its_own_mode
from ..support.limits import LIMITS
from ..support.parallel import Add, Value, merged, merged_in_pairs
from ..support.ranks import Ranks
from ..support.tensors import (
    FLOAT32,
    Batch,
    Detaching,
    Progress,
    in_torch,
    on_host,
    to_device,
    to_numpy,
)
from .arrays import Arrays, device_for
from .folds import Folding, Folds
from .store import Store
from .stream import Scan, batch_to_arrays, extended
from .units import Scaling, Schema

PART = 2**20  # numbers that small batches are gathered into
JITTER = 1e-6  # of a column's spread: float64 values may have been computed in float32


@dataclass
class Batches:
    """This is the `Source` for any iterable of (X, y) or (X, y, weights)."""

    source: Iterable[Any]
    ranks: Ranks
    mode: Mode  # of autograd, in which the source runs
    check: Callable[[Schema], object]  # may refuse its columns before more of it is used
    folding: Folding | None
    detaching: Detaching
    held: list[Arrays] | None = field(default_factory=list)  # a copy of the rows, if they are few
    first: Scan | None = None
    _begun: Iterator[tuple[int, Arrays]] | None = None  # a reading whose first batch was looked at

    @property
    def once(self) -> bool:
        return isinstance(self.source, Iterator)

    @property
    def at_hand(self) -> bool:
        return not self.once or self.held is not None

    def columns(self) -> int:
        """Look at the first batch, and leave it for the first reading."""
        reading = self._read()
        first = list(islice(reading, 1))
        self._begun = chain(first, reading)
        return first[0][1].schema.columns if first else 0

    def whole(self, device: Device, progress: Progress | None) -> Arrays | None:
        """Read the source once, and return a copy of all its rows."""
        store = Store()
        labels = self.folding.labelled if self.folding else None
        kept = []  # the labels of those rows, since a batch with no weight is passed over
        for start, batch in self._begun or self._read():
            if labels is not None:
                kept.append(labels[start : start + len(batch.X)])
            if not store.count:
                self.check(batch.schema)
            store.add(batch)
            if progress:
                progress(store.count, store.count)
        if self.folding and kept:
            self.folding.labelled = np.concatenate(kept)
        return store.arrays(device, progress)

    def scan(self, once: bool, device: Device, progress: Progress | None) -> Scan | None:
        def extend(part: Arrays) -> None:
            self.first = extended(self.first, part)

        if once:
            deque(self._first_reading(extend, device, progress), maxlen=0)
        else:
            self.first = merged_in_pairs(self._first_reading(Scan.of, device, progress), Scan.merge)
        return self.first

    def total(
        self,
        of: Callable[[Arrays], Value],
        add: Add[Value],
        threaded: bool,
        device: torch.device,
        progress: Progress | None,
    ) -> Value:
        parts = self._read_again(device, progress) if self.held is None else self.held
        found = (of(replace(part, device=device)) for part in parts)
        return merged_in_pairs(found, add) if threaded else merged(found, add)

    def _first_reading(
        self, of: Callable[[Arrays], Value], request: Device, progress: Progress | None
    ) -> Iterator[Value]:
        count = 0
        for run in self._runs():
            part = _joined(run)
            if not count:
                self.check(part.schema)
            device = device_for(request, part.device, count + part.count, part.schema.columns)
            try:
                yield of(replace(part, device=device, among=count + part.count).uploaded())
            except InputError:
                self._locate(run, count)
                raise
            count += part.count
            if self.held is not None and count * (part.width - 1) <= LIMITS.copied_numbers:
                self.held.append(part.kept())
            else:
                self.held = None
            if progress:
                progress(count, count)

    def _locate(self, run: list[Arrays], before: int) -> None:
        """Raise the error of the first batch that has one, with its place."""
        where = f"On rank {self.ranks.index}, in" if self.ranks.size > 1 else "In"
        for batch in run:
            try:
                batch.extent()
            except InputError as error:
                raise InputError(f"{where} the batch after {before:,} rows: {error}") from None
            before += batch.count

    def _read_again(self, device: torch.device, progress: Progress | None) -> Iterator[Arrays]:
        first = cast(Scan, self.first)
        fingerprint = Fingerprint(first)
        count = 0
        for part in map(_joined, self._runs()):
            first.schema.merge(part.schema)  # which raises if they disagree
            count += part.count
            part = replace(part, device=device).uploaded()
            fingerprint.add(part)
            yield part
            if progress:
                progress(count, max(count, first.rows))
        if count != first.rows or not fingerprint.matches():
            raise InputError(
                f"The data changed between passes ({first.rows:,} rows, then {count:,}). Pass a "
                "source that gives the same rows each time, or iter(source) to read it only once."
            )

    def _runs(self) -> Iterator[list[Arrays]]:
        """Gather like batches into runs that are large enough to work on.

        Those that wait are copied, since a source may reuse its arrays.
        """
        waiting: list[Arrays] = []
        rows = 0
        for batch in self._checked():
            # There should be many more rows than columns, since each run makes a matrix of those.
            enough = max(PART // batch.width, min(8 * batch.width, 8192), batch.batch_size)
            enough = min(enough, LIMITS.gathered_rows)
            is_large = len(batch.X) >= enough
            if waiting and (is_large or _kind(batch) != _kind(waiting[0])):
                yield waiting
                waiting = []
                rows = 0
            waiting.append(
                batch if is_large else replace(batch, X=batch.X.clone(), y=batch.y.clone())
            )
            rows += len(batch.X)
            if rows >= enough:
                yield waiting
                waiting = []
                rows = 0
        if waiting:
            yield waiting

    def _checked(self) -> Iterator[Arrays]:
        reading = self._begun or self._read()
        self._begun = None
        for start, arrays in reading:
            if self.folding:
                arrays.folds = self.folding.of(start, Batch(arrays.X, arrays.y, arrays.weights))
            yield arrays

    def _read(self) -> Iterator[tuple[int, Arrays]]:
        """Yield each batch that has any weight, after the place of its first row."""
        source = self.source if isinstance(self.source, Iterable) else [()]
        read = 0
        for batch in in_its_own_mode(source, self.mode):
            is_shaped = isinstance(batch, tuple | list) and len(batch) in (2, 3)
            if not is_shaped or not hasattr(batch[0], "__len__"):
                raise InputError(
                    "y is missing. Pass X and y, or a source of (X, y) batches such as a "
                    "DataLoader."
                )
            self.detaching(*batch)
            arrays = batch_to_arrays(*batch)
            if arrays:
                yield read, arrays
            read += len(batch[0])
        if self.folding:
            self.folding.require_rows(read)


def _kind(batch: Arrays) -> list[Any]:
    tensors = batch.X, batch.y, batch.weights
    return [None if part is None else (part.shape[1:], part.dtype, part.device) for part in tensors]


def _joined(run: list[Arrays]) -> Arrays:
    if len(run) == 1:
        return run[0]
    part = replace(
        run[0],
        X=torch.cat([batch.X for batch in run]),
        y=torch.cat([batch.y for batch in run]),
        schema=reduce(Schema.merge, (batch.schema for batch in run)),
    )
    if part.folds is not None:
        part.folds = np.concatenate([cast(Folds, batch.folds) for batch in run])
    if part.weights is not None:
        unit = part.weight_unit = max(batch.weight_unit for batch in run)
        part.weights = torch.cat([cast(Tensor, batch.weighed_in(unit).weights) for batch in run])
    return part


class Fingerprint:
    """This tells whether a source gave the same rows again, in any order, to their last few bits.

    For each target, it is the root mean square of its sum with a random mix of the columns.
    """

    def __init__(self, scan: Scan) -> None:
        sums = scan.sums
        d, k = scan.schema[:2]
        self.scan = scan
        self.total = np.zeros(k)
        self.scaling = Scaling(True, sums.shift, sums.scale)
        spread = sums.deviations / sums.scale
        per_spread = 1 / np.where(spread > 0, spread, 1.0)
        draws = np.random.default_rng(0).standard_normal(d) / max(d, 1) ** 0.5
        self.mix = np.append(0, draws * per_spread[:d])
        self.own = per_spread[d:]

        mixed = self.mix @ on_host(sums.products.high)
        targets = (2 * mixed[1 + d :] + sums.squares.high * self.own) * self.own
        self.expected = np.maximum(mixed[: 1 + d] @ self.mix + targets, 0)

        # A target may come from the columns, and so share their jitter, but has its own last bit.
        sizes = per_spread * np.hypot(sums.shift / sums.scale, spread)
        precision = scan.schema.precision
        last_bits = np.append(precision, np.full(k, scan.schema.y_precision)) * sizes
        last_bits[d:] += precision.max(initial=0)
        # The last bits of a 16-bit type would hide real changes, but they average out.
        averaged = np.minimum(last_bits, last_bits**2 + 4 * last_bits / scan.rows**0.5)
        jitter = JITTER + 2 * np.maximum(averaged, np.minimum(last_bits, FLOAT32 * sizes))
        self.slack = np.linalg.norm(draws * jitter[:d]) + jitter[d:]

    def add(self, part: Arrays) -> None:
        mix = to_device(self.mix[:, None], part.device)
        own = to_device(self.own, part.device)

        def squares(batch: Batch) -> Tensor:
            values = in_torch(self.scaling.rounded(batch.X, batch.y))
            Z, t = values.split([len(mix), len(own)], dim=1)
            return batch.weigh((Z @ mix + t * own).square()).sum(dim=0)

        self.total += to_numpy(part.total(squares)) * (part.weight_unit / self.scan.weight_unit)

    def matches(self) -> bool:
        """Tell whether the rows that have been added are those of the scan."""
        gap = (np.sqrt(self.total) - np.sqrt(self.expected)) / self.scan.sums.extent.weight**0.5
        return bool((np.abs(gap) <= self.slack).all())
