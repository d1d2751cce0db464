"""A design's terms as the rows that `fit` reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ..rows.arrays import MAX_THREADED, Arrays
from ..rows.given import to_arrays
from ..rows.scan import Scan
from ..rows.source import GPU_WORK, Rows
from ..rows.stream import Stream
from ..support.dataframes import NamedColumns
from ..support.devices import CPU, Device, choose_device
from ..support.ranks import Add, Ranks, Value, merged, merged_in_pairs
from ..support.tensors import Floats, Progress
from .encode.design import Design
from .encode.features import Numeric
from .encode.matrix import encoded, encoded_whole
from .encode.splits import ValueBatch

MIN_GAIN = 5  # terms for each number: exact sums of the numbers cost about its square times more


def pays_by_level(design: Design) -> bool:
    numbers = sum(len(f.terms) for f in design.features if isinstance(f, Numeric))
    return len(design.terms) > MIN_GAIN * (numbers + 2)


class TableStream(Stream):
    """A table that is encoded a batch at a time, or summed by level. It sees if a file changes."""

    def __init__(self, terms: "Terms", device: Device, progress: Progress | None) -> None:
        self.design, self.terms, ranks = terms.design, terms, Ranks(terms.design.group)
        rows = self.design.splits.file_rows.total()
        self.device = choose_device(device, CPU, rows * len(self.design.terms) ** 2 > GPU_WORK)
        self.expected = rows // ranks.size  # about so many are this rank's
        super().__init__(terms, ranks, self.device, progress)

    def _first_scan(self) -> Scan | None:
        if self.terms.at == slice(None) and pays_by_level(self.design):
            scan = self._of_batches(self._by_level, Scan.merge, threaded=False)
        else:
            scan = self._of_parts(partial(Scan.of, exact=False), Scan.merge, True)
        _ = self.design.tally  # which says why there are no rows, if there are none
        return scan

    def _by_level(self, batch: ValueBatch) -> Scan:
        from .encode.by_level import scan_by_level

        return scan_by_level(self.design, batch, self.terms.precision)

    def _of_parts(self, of: Callable[[Arrays], Value], add: Add[Value], threaded: bool) -> Value:
        def of_batch(batch: ValueBatch) -> Value:
            parts = (self.terms.arrays(*part, self.device) for part in encoded(self.design, batch))
            return merged(
                (of(replace(part, among=self.expected).uploaded()) for part in parts), add
            )

        narrow = len(self.design.terms) <= MAX_THREADED
        return self._of_batches(of_batch, add, threaded and narrow and self.device.type == "cpu")

    def _of_batches(
        self, of: Callable[[ValueBatch], Value], add: Add[Value], threaded: bool
    ) -> Value:
        def counted(batch: ValueBatch) -> tuple[int, list[Value]]:
            return len(batch.y), [of(batch)] if len(batch.y) else []

        def values() -> Iterator[Value]:
            done = 0
            for rows, found in self.design.counting.each(counted, threaded):
                yield from found
                if self.progress:
                    self.progress(done := done + rows, max(done, self.expected))

        return (merged_in_pairs if threaded else merged)(values(), add)


@dataclass(frozen=True)
class Terms:
    """Some of a design's terms."""

    design: Design
    at: slice
    precision: Floats  # of all the terms

    def arrays(
        self,
        X: Floats,
        y: Floats,
        weights: Floats,
        device: Device,
        progress: Progress | None = None,
    ) -> Arrays:
        columns = NamedColumns(X[:, self.at], self.design.terms[self.at], self.precision[self.at])
        return to_arrays(columns, y, weights if self.design.weights else None, device, progress)

    def rows(self, device: Device, progress: Progress | None) -> Rows:
        design = self.design
        if design.group is not None or design.streamed or pays_by_level(design):
            return TableStream(self, device, progress)
        return self.arrays(*encoded_whole(design), device, progress)
