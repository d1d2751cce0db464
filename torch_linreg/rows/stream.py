"""Rows that arrive in batches, perhaps only once, and perhaps on several ranks."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..support.devices import CPU, Device, choose_device
from ..support.ranks import Add, Ranks, Value, added, merged, merged_in_pairs, moved
from ..support.tensors import Progress
from .arrays import Arrays
from .condensed import Condensed
from .fingerprint import Fingerprint
from .gathering import gathered, joined
from .scan import Scan, extended
from .schema import Extent, Schema
from .source import GPU_WORK, OfBatch, is_few
from .sums import Sums

GONE = (
    "This needs the rows again, but a generator is read only once and Condensed holds no rows. "
    "Fit arrays, or a source that can be read again, such as a list of batches or a DataLoader."
)


class Stream:
    """Condenses its source at once. Most fits never read it again."""

    watched = True

    def __init__(
        self, source: Any, ranks: Ranks, device: Device, progress: Progress | None
    ) -> None:
        self.source, self.ranks, self.progress, self.request = source, ranks, progress, device
        choose_device(device, CPU, worth_a_gpu=False)  # so that an absent one costs no rows
        self.once = any(ranks.gather(isinstance(source, Iterator | Condensed)))
        self.held: list[Arrays] | None = None  # a copy of this rank's rows, if they are few
        self.own = self._first_scan()
        self._take(self.own)
        if not self.once or all(ranks.gather(self.held is not None)):
            self.marks: NDArray[np.bool_] | None = None
        else:
            self.marks, self.held = self.scan.marks, None

    def _take(self, own: Scan | None) -> None:
        if not (
            scan := self.ranks.merge(
                own and own.to(CPU) if self.ranks.size > 1 else own, Scan.merge
            )
        ):
            raise InputError("The data is empty. Pass at least one row of positive weight.")
        self.schema = scan.schema._replace(home=own.schema.home if own else CPU)
        self.count, self.weight_unit = scan.rows, scan.weight_unit
        self.total_weight = scan.sums.extent.weight
        self.device = self._device((own or scan).device, scan.rows, scan.schema)
        self.scan = scan.to(self.device)

    def extent(self) -> Extent:
        return self.scan.sums.extent

    def sums(self, exact: bool = False) -> Sums:
        if exact and not self.scan.sums.exact:
            self._take(self._of_parts(partial(Scan.of, exact=True), Scan.merge, True))
        return self.scan.sums

    def total(
        self,
        of: OfBatch[Value],
        add: Add[Value] = added,
        start: Any = None,
        size: int = 0,
        threaded: bool = False,
    ) -> Value:
        if self.marks is not None:
            raise InputError(GONE)

        def of_part(part: Arrays) -> Value:
            return self._weighed(part).total(of, add, None, size, threaded)

        own = merged([start, self._of_parts(of_part, add, threaded)], add)
        return moved(self.ranks.merge(own, add), self.device)

    def kept(self) -> "Stream":
        """What was read once is let go, however few its rows."""
        kept = copy.copy(self)
        kept.progress = None
        if self.once:
            kept.source, kept.held, kept.marks = None, None, self.scan.marks
        return kept

    def _first_scan(self) -> Scan | None:
        if isinstance(self.source, Condensed):
            return self.source.scan
        self.held = []
        self._run: tuple[list[Arrays], int] = [], 0  # the batches in hand, and the rows before them
        try:
            if self.once:
                return reduce(extended, self._first_reading(), None)
            return merged_in_pairs(
                (Scan.of(part, exact=False) for part in self._first_reading()), Scan.merge
            )
        except InputError:
            self._locate(*self._run)
            raise
        finally:
            del self._run

    def _first_reading(self) -> Iterator[Arrays]:
        count = 0
        for run in gathered(self.source):
            self._run, part = (run, count), joined(run)
            count, device = (
                count + part.count,
                self._device(part.device, count + part.count, part.schema),
            )
            yield replace(part, device=device, among=count).uploaded()
            self._run = [], count
            if self.held is not None and is_few(count, part.schema):
                self.held.append(part.kept())
            else:
                self.held = None
            if self.progress:
                self.progress(count, count)

    def _locate(self, run: list[Arrays], before: int) -> None:
        """Raise the error of the first batch that has one, with its place."""
        for batch in run:
            try:
                batch.extent()
            except InputError as error:
                where = f"On rank {self.ranks.index}, in" if self.ranks.size > 1 else "In"
                raise InputError(f"{where} the batch after {before:,} rows: {error}") from None
            before += batch.count

    def _of_parts(self, of: Callable[[Arrays], Value], add: Add[Value], threaded: bool) -> Value:
        """Another pass over this rank's rows."""
        return (merged_in_pairs if threaded else merged)(map(of, self._again()), add)

    def _again(self) -> Iterator[Arrays]:
        if self.held is not None:
            yield from (replace(part, device=self.device) for part in self.held)
            return
        expected, count = self.own.rows if self.own else 0, 0
        fingerprint, found = self.own and Fingerprint(self.own), np.zeros(self.schema.outputs)
        for part in map(joined, gathered(self.source)):
            self.schema.merge(part.schema)
            part = replace(part, device=self.device).uploaded()
            found, count = (
                found + fingerprint.of(part) if fingerprint else found,
                count + part.count,
            )
            yield part
            if self.progress:
                self.progress(count, max(count, expected))
        if count != expected or (fingerprint and not fingerprint.matches(found)):
            raise InputError(
                f"The data changed between passes ({expected:,} rows, then {count:,}). Pass a "
                "source that gives the same rows each time, or iter(source) to read it only once."
            )

    def _weighed(self, part: Arrays) -> Arrays:
        """With its weights in the unit of all the rows."""
        if (ratio := part.weight_unit / self.weight_unit) == 1:
            return part
        ones = torch.ones(len(part.X), dtype=torch.float64, device=part.X.device)
        return replace(part, weights=(ones if part.weights is None else part.weights) * ratio)

    def _device(self, home: torch.device, rows: int, schema: Schema) -> torch.device:
        return choose_device(self.request, home, rows * schema.columns**2 > GPU_WORK)
