"""A design's terms as the rows that `fit` reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

from ..rows.arrays import to_arrays
from ..rows.condensed import Scan
from ..rows.source import Rows
from ..rows.stream import Stream
from ..support.dataframes import NamedColumns
from ..support.devices import Device
from ..support.ranks import Ranks, merged_in_pairs
from ..support.tensors import Floats, Progress
from .encode.design import Design
from .encode.features import Numeric
from .encode.matrix import encoded_batches, encoded_whole

MIN_GAIN = 5  # terms for each number: exact sums of the numbers cost about its square times more


def pays_by_level(design: Design) -> bool:
    numbers = sum(len(f.terms) for f in design.features if isinstance(f, Numeric))
    return len(design.terms) > MIN_GAIN * (numbers + 2)


class TableStream(Stream):
    """A table that is encoded a batch at a time, or summed by level."""

    def __init__(
        self, design: Design, terms: "Terms", device: Device, progress: Progress | None
    ) -> None:
        self.design, self.terms, ranks = design, terms, Ranks(design.group)

        def report(done: int, total: int) -> None:
            if progress:  # a first pass does not know how many rows are to come
                progress(done, max(total, design.tally.used // ranks.size))

        super().__init__(terms, ranks, device, report)
        self.progress = progress

    def _first_scan(self) -> Scan | None:
        if not (self.terms.at == slice(None) and pays_by_level(self.design)):
            return super()._first_scan()
        from .encode.by_level import scan_by_level

        batches = (split.training for split in self.design.splits if len(split.training.y))
        scan = merged_in_pairs((scan_by_level(self.design, batch) for batch in batches), Scan.merge)
        return scan and scan._replace(schema=scan.schema._replace(precision=self.terms.precision))

    def _fingerprint(self) -> None:
        """The table notices for itself if a file changes."""


@dataclass(frozen=True)
class Terms:
    """Some of a design's terms, as a source of batches."""

    design: Design
    at: slice
    precision: Floats  # of all the terms

    def __iter__(self) -> Iterator[tuple[NamedColumns, Floats, Floats | None]]:
        return starmap(self.named, encoded_batches(self.design))

    def named(
        self, X: Floats, y: Floats, weights: Floats
    ) -> tuple[NamedColumns, Floats, Floats | None]:
        columns = NamedColumns(X[:, self.at], self.design.terms[self.at], self.precision[self.at])
        return columns, y, weights if self.design.weights else None

    def rows(self, device: Device, progress: Progress | None) -> Rows:
        design = self.design
        if design.streamed or design.group is not None or pays_by_level(design):
            return TableStream(design, self, device, progress)
        return to_arrays(*self.named(*encoded_whole(design)), device, progress)
