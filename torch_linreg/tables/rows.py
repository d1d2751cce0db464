"""Present a design's training rows to the solver, and afterwards to the statistics.

Where the text columns have many levels, the rows are summed without writing out the indicator
columns. A level's sums are those of the other terms over its rows, and its product with another
level is a count.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ..fitting.result import Fit
from ..rows.arrays import MAX_THREADED, Arrays, device_for, to_arrays
from ..rows.folds import Folds, require_few
from ..rows.source import Rows
from ..rows.stream import Scan, Stream
from ..rows.sums import EXACT, Sums
from ..rows.units import Extent, Scaling
from ..support.devices import CPU, Device
from ..support.double_double import Wide, added_up, cut
from ..support.limits import LIMITS
from ..support.parallel import Add, Value, merged, merged_in_pairs
from ..support.ranks import Ranks
from ..support.tensors import Batch, Floats, NamedColumns, Native, Progress, native
from .encode.design import Design, TermBatch, encoded_chunks, encoded_whole
from .encode.features import Categorical, encode
from .encode.splits import ValueBatch
from .table import FILE_ROWS


def _sums_by_level(design: Design) -> bool:
    """Return whether summing by level is quicker than writing out the indicator columns."""
    numbers = sum(f.width for f in design.features if not isinstance(f, Categorical))
    # Exact sums of the numeric columns cost about the square of this gain times more.
    return len(design.terms) > LIMITS.level_gain * (numbers + 2)


@dataclass(frozen=True)
class DesignSource:
    """This source gives `fit` some of a design's terms. The table notices if a file changes."""

    design: Design
    at: slice
    precision: Floats  # of all the terms
    once = False
    at_hand = True

    def rows(self, device: Device, progress: Progress | None) -> Rows:
        design = self.design
        if design.group is not None or design.streamed or _sums_by_level(design):
            return Stream(self, Ranks(design.group), device, progress)
        folds = None
        if design.recipe.cross_validates:
            folds = np.concatenate([cast(Folds, split.training.folds) for split in design.splits])
        return self._arrays(encoded_whole(design), folds, device, progress)

    def scan(self, once: bool, device: Device, progress: Progress | None) -> Scan | None:
        if self.at == slice(None) and _sums_by_level(self.design):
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
        return merged_in_pairs(found, add) if threaded else merged(found, add)

    def _by_level(self, batch: ValueBatch) -> Scan:
        if batch.folds is None:
            return _scan_by_level(self.design, batch, self.precision)
        present = np.unique(batch.folds).tolist()
        require_few(len(present))
        folds = {
            at: _scan_by_level(self.design, batch.where(batch.folds == at), self.precision)
            for at in present
        }
        return merged(folds.values(), Scan.merge)._replace(folds=folds)

    def _parts(self, batch: ValueBatch, device: torch.device) -> Iterator[Arrays]:
        for X, part in encoded_chunks(self.design, batch):
            yield self._arrays((X, part.y, part.weights), part.folds, device, None)

    @property
    def _expected(self) -> int:
        """Return about how many rows this rank has."""
        return self.design.splits.file_rows.total() // Ranks(self.design.group).size

    def _each(
        self, of: Callable[[ValueBatch], Value], threads: bool, progress: Progress | None
    ) -> Iterator[Value]:
        """Yield `of` each training batch that has rows, and report the progress."""

        def counted(batch: ValueBatch) -> tuple[int, list[Value]]:
            return len(batch.y), [of(batch)] if len(batch.y) else []

        done = 0
        for rows, found in self.design.lazy_tally.each(counted, threads):
            yield from found
            if progress:
                done += rows
                progress(done, max(done, self._expected))

    def _arrays(
        self, batch: TermBatch, folds: Folds | None, device: Device, progress: Progress | None
    ) -> Arrays:
        X, y, weights = batch
        columns = NamedColumns(X[:, self.at], self.design.terms[self.at], self.precision[self.at])
        found = to_arrays(columns, y, weights if self.design.weights else None, device, progress)
        return replace(found, among=self._expected, folds=folds)


def _scan_by_level(design: Design, batch: ValueBatch, precision: Floats) -> Scan:
    """Return the sums of a batch, with those of the indicator columns taken by level."""
    numeric = [f for f in design.features if not isinstance(f, Categorical)]
    is_number = np.array([not isinstance(f, Categorical) for f in design.features for _ in f.terms])
    X = np.zeros((len(batch.y), is_number.sum()), order="F")
    encode(numeric, batch.numbers, batch.labels, X)
    part = to_arrays(X, batch.y, batch.weights if design.weights else None, "cpu", None)
    dense = part.sums(exact=True)
    rows = part.at(slice(None))
    levels = _indicators(design, batch)

    values = Scaling(True, dense.shift, dense.scale).unrounded(rows.X, rows.y)
    values = values if rows.weights is None else values.times(native(rows.weights))
    slices = cut(values, 0)  # each of which adds up without rounding
    totals = added_up([levels @ piece for piece in slices])
    together = added_up([(levels.multiply(piece[:, 0]) @ levels.T).toarray() for piece in slices])

    # The columns are now 1, the numbers, the target and the levels. Put them as the terms are.
    p = 1 + X.shape[1]
    d = len(is_number)
    order = np.r_[0, np.where(is_number, is_number.cumsum(), p + (~is_number).cumsum()), p]

    def arranged(own: Floats, totals: Floats, together: Floats) -> Native:
        whole = np.block([[np.pad(own, ((0, 1), (0, 0))), totals.T], [totals, together]])
        return whole.take(order[:-1], axis=0).take(order, axis=1)

    def with_levels(own: NDArray[Any], of_levels: Any) -> Native:
        return np.append(own, np.broadcast_to(of_levels, len(totals.high))).take(order[1:] - 1)

    sizes = levels.sum(axis=1)
    weight = dense.extent.weight
    found = sizes == len(X), sizes > 0, totals.high[:, 0] / weight, True
    extent = Extent._make([*map(with_levels, dense.extent[:4], found), weight])
    products = Wide(*map(arranged, dense.products, totals, together))
    units = with_levels(dense.shift, 0.0), with_levels(dense.scale, 1.0)
    sums = Sums.fresh(extent, Scaling(True, *units), products, dense.squares, EXACT)
    schema = part.schema._replace(columns=d, precision=precision, names=design.terms)
    return Scan(schema, part.count, part.weight_unit, sums, None)


def _indicators(design: Design, batch: ValueBatch) -> Any:
    """Return the sparse indicators, with a row for each level's term and a column for each row."""
    from scipy import sparse

    blocks = []
    for feature in design.features:
        if isinstance(feature, Categorical):
            positions = feature.positions(batch.labels[feature.name])
            entries = np.ones(len(positions)), positions, np.arange(len(positions) + 1)
            block = sparse.csc_array(entries, shape=(len(feature.levels), len(positions)))
            blocks.append(block.tocsr()[feature.first_term :])
    return sparse.vstack(blocks, format="csr")


def training_batches(
    design: Design, fit: Fit, rows: int | None = None
) -> Iterator[tuple[Batch, ValueBatch]]:
    """Yield this rank's training batches in order, each with the values that it came from.

    With `rows`, only those among the table's first so many are given.
    """
    splits = design.splits
    batches = (split.training for split in splits) if rows is None else splits.leading(rows)
    for values in batches:
        for X, part in encoded_chunks(design, values):
            yield as_batch(fit, X, part), part


def as_batch(fit: Fit, X: Floats, values: ValueBatch) -> Batch:
    unit = fit.statistics.rows.weight_unit
    y, weights = (torch.tensor(v[:, None]) for v in (values.y, values.weights / unit))
    return Batch(torch.from_numpy(X), y, weights)


def reduce_training(
    design: Design,
    fit: Fit,
    of: Callable[[Batch, ValueBatch], Value],
    add: Add[Value],
    rows: int | None = None,
) -> Value:
    """Apply `of` to each training batch, and add up the results over all ranks."""
    own = merged_in_pairs((of(*each) for each in training_batches(design, fit, rows)), add)
    return design.splits.total([own], add)


def file_of(values: ValueBatch) -> int:
    """Return the number of the file that a batch came from."""
    return int(values.places[0] // FILE_ROWS)
