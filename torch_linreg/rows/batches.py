"""A user's source of batches: read once, kept if it is small, and watched if it is read again."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from ..errors import InputError
from ..support.devices import Device, Mode
from ..support.parallel import Add, Value, merged, merged_in_pairs
from ..support.tensors import Progress
from .arrays import Arrays
from .fingerprint import Fingerprint
from .folds import Folding
from .gathering import gathered, joined
from .scan import Scan, extended
from .schema import Schema
from .source import SMALL, device_for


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
