"""A design's terms as the rows that `fit` reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch

from ..rows.arrays import MAX_THREADED, Arrays
from ..rows.folds import Folds, require_few
from ..rows.given import to_arrays
from ..rows.scan import Scan
from ..rows.source import Rows, device_for
from ..rows.stream import Stream
from ..support.devices import CPU, Device
from ..support.parallel import Add, Value, merged, merged_in_pairs
from ..support.ranks import Ranks
from ..support.tensors import Floats, NamedColumns, Progress
from .encode.design import Design
from .encode.features import Categorical
from .encode.matrix import TermBatch, encoded, encoded_whole
from .encode.splits import ValueBatch

MIN_GAIN = 5  # terms for each number: exact sums of the numbers cost about its square times more


def pays_by_level(design: Design) -> bool:
    numbers = sum(f.width for f in design.features if not isinstance(f, Categorical))
    return len(design.terms) > MIN_GAIN * (numbers + 2)


@dataclass(frozen=True)
class Terms:
    """Some of a design's terms, as a source. The table sees for itself if a file changes."""

    design: Design
    at: slice
    precision: Floats  # of all the terms
    once = False
    at_hand = True

    def rows(self, device: Device, progress: Progress | None) -> Rows:
        design = self.design
        if design.group is not None or design.streamed or pays_by_level(design):
            return Stream(self, Ranks(design.group), device, progress)
        folds = None
        if design.recipe.cross_validates:
            folds = np.concatenate([cast(Folds, split.training.folds) for split in design.splits])
        return self._arrays(encoded_whole(design), folds, device, progress)

    def scan(self, once: bool, device: Device, progress: Progress | None) -> Scan | None:
        if self.at == slice(None) and pays_by_level(self.design):
            found = merged(self._each(self._by_level, False, progress), Scan.merge)
        else:
            chosen = device_for(device, CPU, self._expected, len(self.design.terms))
            found = self.total(partial(Scan.of, exact=once), Scan.merge, True, chosen, progress)
        _ = self.design.tally  # which says why there are no rows, if there are none
        return found

    def total(
        self,
        of: Callable[[Arrays], Value],
        add: Add[Value],
        threaded: bool,
        device: torch.device,
        progress: Progress | None,
    ) -> Value:
        def of_batch(batch: ValueBatch) -> Value:
            return merged((of(part.uploaded()) for part in self._parts(batch, device)), add)

        threads = threaded and device == CPU and len(self.design.terms) <= MAX_THREADED
        found = self._each(of_batch, threads, progress)
        return (merged_in_pairs if threaded else merged)(found, add)

    def _by_level(self, batch: ValueBatch) -> Scan:
        from .encode.by_level import scan_by_level

        if batch.folds is None:
            return scan_by_level(self.design, batch, self.precision)
        present = np.unique(batch.folds).tolist()
        require_few(len(present))
        folds = {
            at: scan_by_level(self.design, batch.where(batch.folds == at), self.precision)
            for at in present
        }
        return merged(folds.values(), Scan.merge)._replace(folds=folds)

    def _parts(self, batch: ValueBatch, device: torch.device) -> Iterator[Arrays]:
        for X, part in encoded(self.design, batch):
            yield self._arrays((X, part.y, part.weights), part.folds, device, None)

    @property
    def _expected(self) -> int:
        """About how many rows this rank has."""
        return self.design.splits.file_rows.total() // Ranks(self.design.group).size

    def _each(
        self, of: Callable[[ValueBatch], Value], threads: bool, progress: Progress | None
    ) -> Iterator[Value]:
        def counted(batch: ValueBatch) -> tuple[int, list[Value]]:
            return len(batch.y), [of(batch)] if len(batch.y) else []

        done = 0
        for rows, found in self.design.counting.each(counted, threads):
            yield from found
            if progress:
                progress(done := done + rows, max(done, self._expected))

    def _arrays(
        self, batch: TermBatch, folds: Folds | None, device: Device, progress: Progress | None
    ) -> Arrays:
        X, y, weights = batch
        columns = NamedColumns(X[:, self.at], self.design.terms[self.at], self.precision[self.at])
        found = to_arrays(columns, y, weights if self.design.weights else None, device, progress)
        return replace(found, among=self._expected, folds=folds)
