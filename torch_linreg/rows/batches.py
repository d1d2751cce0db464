"""A user's source of batches: read once, kept if it is small, and watched if it is read again.

A source's batches, checked, and gathered into parts that are large enough to work on.

Whether a source gave the same rows again: in any order, and but for their last bits.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..support.devices import Device, Mode, in_its_own_mode
from ..support.parallel import Add, Value, merged, merged_in_pairs
from ..support.tensors import FLOAT32, Batch, Progress, on_host, to_numpy
from .arrays import Arrays, batch_to_arrays
from .folds import Folding, Folds
from .source import SMALL, batch_size, device_for
from .stream import Scan, extended
from .units import Scaling, Schema


class Batches:
    def __init__(
        self,
        source: Iterable[Any],
        rank: int | None,
        mode: Mode,
        check: Callable[[Schema], object],
        folding: Folding | None,
    ) -> None:
        """The source runs in `mode`. `check` may refuse its columns before more of it is used."""
        self.mode = mode
        self.check = check
        self.folding = folding
        self.source = source
        self.once = isinstance(source, Iterator)
        self.where = "In" if rank is None else f"On rank {rank}, in"
        self.held: list[Arrays] | None = []  # a copy of the rows, while they are few
        self.first: Scan | None = None

    @property
    def at_hand(self) -> bool:
        return not self.once or self.held is not None

    def scan(self, once: bool, device: Device, progress: Progress | None) -> Scan | None:
        def extend(part: Arrays) -> None:
            self.first = extended(self.first, part)

        if once:
            deque(self._first_reading(extend, device, progress), maxlen=0)
        else:
            scans = self._first_reading(partial(Scan.of, exact=False), device, progress)
            self.first = merged_in_pairs(scans, Scan.merge)
        return self.first

    def total(
        self,
        of: Callable[[Arrays], Value],
        add: Add[Value],
        threaded: bool,
        device: torch.device,
        progress: Progress | None,
    ) -> Value:
        parts = self._again(device, progress) if self.held is None else self.held
        found = (of(replace(part, device=device)) for part in parts)
        return (merged_in_pairs if threaded else merged)(found, add)

    def _first_reading(
        self, of: Callable[[Arrays], Value], request: Device, progress: Progress | None
    ) -> Iterator[Value]:
        count = 0
        for run in gathered(self.source, self.mode, self.folding):
            part = joined(run)
            before = count
            count += part.count
            if not before:
                self.check(part.schema)
            device = device_for(request, part.device, count, part.schema.columns)
            try:
                yield of(replace(part, device=device, among=count).uploaded())
            except InputError:
                self._locate(run, before)
                raise
            few = self.held is not None and count * (part.width - 1) <= SMALL
            self.held = [*(self.held or ()), part.kept()] if few else None
            if progress:
                progress(count, count)

    def _locate(self, run: list[Arrays], before: int) -> None:
        """Raise the error of the first batch that has one, with its place."""
        for batch in run:
            try:
                batch.extent()
            except InputError as error:
                raise InputError(f"{self.where} the batch after {before:,} rows: {error}") from None
            before += batch.count

    def _again(self, device: torch.device, progress: Progress | None) -> Iterator[Arrays]:
        first = cast(Scan, self.first)
        count = 0
        fingerprint = Fingerprint(first)
        for part in map(joined, gathered(self.source, self.mode, self.folding)):
            first.schema.merge(part.schema)  # or an error
            part, count = replace(part, device=device).uploaded(), count + part.count
            fingerprint.add(part)
            yield part
            if progress:
                progress(count, max(count, first.rows))
        if count != first.rows or not fingerprint.matches():
            raise InputError(
                f"The data changed between passes ({first.rows:,} rows, then {count:,}). Pass a "
                "source that gives the same rows each time, or iter(source) to read it only once."
            )


PART = 2**20  # numbers
MAX_ROWS = 8192


def gathered(source: Iterable[Any], mode: Mode, folding: Folding | None) -> Iterator[list[Arrays]]:
    """Runs of like batches. Those that wait are copied, since a source may reuse its arrays."""
    waiting: list[Arrays] = []
    rows = 0
    for batch in _batches(source, mode, folding):
        enough = enough_rows(batch)
        large = len(batch.X) >= enough
        if waiting and (large or _kind(batch) != _kind(waiting[0])):
            yield waiting
            waiting = []
            rows = 0
        waiting.append(batch if large else replace(batch, X=batch.X.clone(), y=batch.y.clone()))
        if (rows := rows + len(batch.X)) >= enough:
            yield waiting
            waiting = []
            rows = 0
    if waiting:
        yield waiting


def enough_rows(batch: Arrays) -> int:
    """Many more than the columns, since each part makes a matrix of those."""
    return max(PART // batch.width, min(8 * batch.width, MAX_ROWS), batch_size(batch))


def joined(run: list[Arrays]) -> Arrays:
    if len(run) == 1:
        return run[0]
    X = torch.cat([batch.X for batch in run])
    y = torch.cat([batch.y for batch in run])
    part = replace(run[0], X=X, y=y, schema=reduce(Schema.merge, (batch.schema for batch in run)))
    if part.folds is not None:
        part.folds = np.concatenate([cast(Folds, batch.folds) for batch in run])
    if part.weights is None:
        return part
    unit = max(batch.weight_unit for batch in run)
    weights = [cast(Tensor, batch.weighed_in(unit).weights) for batch in run]
    return replace(part, weights=torch.cat(weights), weight_unit=unit)


def _kind(batch: Arrays) -> list[Any]:
    tensors = batch.X, batch.y, batch.weights
    return [None if part is None else (part.shape[1:], part.dtype, part.device) for part in tensors]


def _batches(source: Iterable[Any], mode: Mode, folding: Folding | None) -> Iterator[Arrays]:
    read = 0
    for batch in in_its_own_mode(source if isinstance(source, Iterable) else [()], mode):
        shaped = isinstance(batch, tuple | list) and len(batch) in (2, 3)
        if not shaped or not hasattr(batch[0], "__len__"):
            raise InputError(
                "y is missing. Pass X and y, or a source of (X, y) batches such as a DataLoader."
            )
        if arrays := batch_to_arrays(*Batch(*batch)):
            rows = Batch(arrays.X, arrays.y, arrays.weights)
            yield replace(arrays, folds=folding.of(read, rows)) if folding else arrays
        read += len(batch[0])
    if folding:
        folding.require_rows(read)


JITTER = 1e-6  # of a column's spread: float64 values may have been computed in float32


class Fingerprint:
    """For each target, the root mean square of its sum with a random mix of the columns."""

    def __init__(self, scan: Scan) -> None:
        sums = scan.sums
        (d, k) = scan.schema[:2]
        self.unit = scan.weight_unit
        self.weight = sums.extent.weight
        self.total = np.zeros(k)
        self.scaling = Scaling.of(sums.shift, sums.scale, d)
        spread = sums.deviations / sums.scale
        draws = np.random.default_rng(0).standard_normal(d) / max(d, 1) ** 0.5
        per_spread = 1 / np.where(spread > 0, spread, 1.0)
        self.mix = np.append(0, draws * per_spread[:d])
        self.own = per_spread[d:]

        mixed = self.mix @ on_host(sums.products.high)
        targets = (2 * mixed[1 + d :] + sums.squares.high * self.own) * self.own
        self.expected = np.sqrt(np.maximum(mixed[: 1 + d] @ self.mix + targets, 0) / self.weight)

        # A target may come from the columns, and so share their jitter, but has its own last bit.
        sizes = per_spread * np.hypot(sums.shift / sums.scale, spread)
        precision = scan.schema.precision
        own = np.append(precision, np.full(k, scan.schema.y_precision)) * sizes
        own[d:] += precision.max(initial=0)
        # The last bits of a 16-bit type would hide real changes, but they average out.
        averaged = np.minimum(own, own**2 + 4 * own / scan.rows**0.5)
        jitter = JITTER + 2 * np.maximum(averaged, np.minimum(own, FLOAT32 * sizes))
        self.slack = np.linalg.norm(draws * jitter[:d]) + jitter[d:]

    def add(self, part: Arrays) -> None:
        mix, own = (torch.from_numpy(values).to(part.device) for values in (self.mix, self.own))

        def squares(batch: Batch) -> Tensor:
            Z, t = self.scaling.split(self.scaling.rounded(batch))
            return batch.weigh((Z @ mix[:, None] + t * own).square()).sum(dim=0)

        self.total += to_numpy(part.total(squares)) * (part.weight_unit / self.unit)

    def matches(self) -> bool:
        """Whether the rows that have been added are those of the scan."""
        return bool((np.abs(np.sqrt(self.total / self.weight) - self.expected) <= self.slack).all())
