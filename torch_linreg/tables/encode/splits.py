"""Which rows of a table go into the fit, and which are held out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...costs import Likelihood
from ...rows.folds import Folds, dealt, numbered
from ...solver.targets import outside_domain
from ...support.merging import Add, Value, added, merged
from ...support.tensors import Floats
from ...support.threads import in_parallel
from ..cells.columns import Columns
from ..cells.values import Labels, read_labels, read_values
from ..options import Recipe
from ..read.table import FILE_ROWS, CellBatch, Table
from .outcome import class_numbers
from .selection import Selection
from .spellings import level_key

HOLDOUT_ROWS = 2**16  # shuffled together, so that the split does not depend on the batches


class ValueBatch(NamedTuple):
    numbers: dict[str, Floats]
    labels: dict[str, Labels]
    y: Floats
    weights: Floats
    folds: Folds | None  # for cross-validation

    def where(self, kept: NDArray[np.bool_]) -> "ValueBatch":
        return self if kept.all() else self.at(np.flatnonzero(kept))

    def at(self, rows: slice | NDArray[np.intp]) -> "ValueBatch":
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        labels = {name: Labels(text, at[rows]) for name, (text, at) in self.labels.items()}
        folds = None if self.folds is None else self.folds[rows]
        return ValueBatch(numbers, labels, self.y[rows], self.weights[rows], folds)


class Split(NamedTuple):
    training: ValueBatch
    held_out: ValueBatch
    dropped: int
    missing: Counter[str]  # of the dropped rows, how many lack each column
    weightless: int
    labels: dict[str, Labels]  # of every row that has weight, used or not


class Splits:
    """Yields a Split for each of this rank's batches. They are made once if the cells are held."""

    def __init__(
        self, table: Table, columns: Columns, selection: Selection, recipe: Recipe
    ) -> None:
        self.table, self.selection, self.recipe = table, selection, recipe
        self.cells, self.file_rows = columns.batches, columns.file_rows
        self.held = None if self.cells.overflowed else list(in_parallel(self._split, self.cells))

    def __iter__(self) -> Iterator[Split]:
        return in_parallel(self._split, self.cells) if self.held is None else iter(self.held)

    def each(self, work: Callable[[Split], Value]) -> Iterator[Value]:
        """In threads, of which each takes a batch all the way from its cells."""
        if self.held is not None:
            return in_parallel(work, self.held)
        return in_parallel(lambda batch: work(self._split(batch)), self.cells)

    def total(self, own: Iterable[Value], add: Add[Value] = added) -> Value:
        """The sum of what each rank has found in its splits."""
        return self.table.ranks.merge(merged(own, add), add)

    def _split(self, batch: CellBatch) -> Split:
        _, target, weight_column, candidates, styles, _, classes, cost, _ = self.selection
        numbers, size = read_values(batch.cells, styles), len(batch.cells)
        if classes:
            numbers[target] = class_numbers(classes, read_labels(batch.cells[target]))
        weights = numbers[weight_column] if weight_column else np.ones(size)
        for row in np.flatnonzero(weights < 0)[:1]:
            message = f"the weight {weights[row]:g} is negative. Use zero or more."
            raise self.table.error(batch.start + int(row), weight_column or "", message)

        if isinstance(cost, Likelihood):
            y, (low, high) = numbers[target], cost.domain
            for row in np.flatnonzero(((y < low) | (y > high)) & (weights != 0))[:1]:
                raise self.table.error(batch.start + int(row), target, outside_domain(cost, y[row]))

        needed = (target, weight_column) if self.recipe.missing == "fill" else numbers
        usable, missing = weights != 0, Counter[str]()
        for name in filter(None, needed):
            if np.isnan(numbers[name].min()):
                gaps = np.isnan(numbers[name])
                usable &= ~gaps
                missing[name] = int((gaps & (weights != 0)).sum())
        labels = {c.name: read_labels(batch.cells[c.name]) for c in candidates if not c.style}
        values = ValueBatch(numbers, labels, numbers[target], weights, self._folds(batch))
        held = self._held_out(batch.start, size)
        weighted = {name: Labels(text, at[weights != 0]) for name, (text, at) in labels.items()}
        training, held_out = values.where(usable & ~held), values.where(usable & held)
        dropped, weightless = int((~usable).sum()), int((weights == 0).sum())
        return Split(training, held_out, dropped, +missing, weightless, weighted)

    def _in_the_table(self, start: int) -> int:
        """A batch's first row, counted through all the files."""
        earlier = sum(n for file, n in self.file_rows.items() if file < start // FILE_ROWS)
        return earlier + start % FILE_ROWS

    def _folds(self, batch: CellBatch) -> Folds | None:
        if not self.recipe.cross_validates:
            return None
        if name := self.selection.folds:
            spellings, indices = read_labels(batch.cells[name])
            return numbered(map(level_key, spellings))[indices]
        start = self._in_the_table(batch.start)
        return dealt(start, len(batch.cells), self.recipe.folds, self.recipe.seed)

    def _held_out(self, start: int, size: int) -> NDArray[np.bool_]:
        if not self.recipe.holdout:
            return np.zeros(size, dtype=bool)
        runs, start = [], self._in_the_table(start)
        for first in range(start - start % HOLDOUT_ROWS, start + size, HOLDOUT_ROWS):
            rows = min(HOLDOUT_ROWS, self.file_rows.total() - first)
            order = np.random.default_rng([self.recipe.seed, first]).permutation(rows)
            runs.append(order < round(self.recipe.holdout * rows))
        return np.concatenate(runs)[start % HOLDOUT_ROWS :][:size]
