"""Which rows of a table go into the fit, and which are held out."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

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
from ..formula.expressions import evaluate
from ..options import Recipe
from ..read.table import FILE_ROWS, CellBatch, Table
from .groups import NO_GROUP, group_keys
from .held_out_rows import at_random, first_held_out
from .ordering import Ordered
from .outcome import class_numbers
from .selection import Selection
from .spellings import level_key


class ValueBatch(NamedTuple):
    numbers: dict[str, Floats]  # of each variable
    labels: dict[str, Labels]
    y: Floats
    weights: Floats
    places: NDArray[np.int64]  # each row's index, as the table numbers them
    folds: Folds | None  # for cross-validation
    clusters: NDArray[np.int64] | None  # (n, 1 or 2)
    order: Floats | None  # by which the last rows are held out

    def where(self, kept: NDArray[np.bool_]) -> "ValueBatch":
        return self if kept.all() else self.at(np.flatnonzero(kept))

    def at(self, rows: slice | NDArray[np.intp]) -> "ValueBatch":
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        labels = {name: Labels(text, at[rows]) for name, (text, at) in self.labels.items()}
        rest = (None if values is None else values[rows] for values in self[2:])
        return ValueBatch._make([numbers, labels, *rest])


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
        self.columns, self.first_held_out = columns, math.inf
        self.held: list[Split] | None = None
        if selection.roles.holdout_by:  # until its place is known, every row is for training
            order = self.ordered(lambda batch: cast(Floats, batch.order))
            self.first_held_out = first_held_out(order, recipe.holdout)
        if not self.cells.overflowed:
            self.held = list(self)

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

    @property
    def is_read_again(self) -> bool:
        """Whether each pass reads the files themselves."""
        return self.cells.overflowed and self.cells.again is not None

    def leading(self, rows: int) -> Iterator[ValueBatch]:
        """This rank's training rows among the table's first so many."""
        for start, cells in self.cells:
            if (left := rows - self.in_the_table(start)) > 0:
                yield self._split(CellBatch(start, cells.slice(0, left))).training
            if left <= len(cells):
                return

    def ordered(self, of: Callable[[ValueBatch], Floats]) -> Ordered:
        """A value of each training row."""
        return Ordered(lambda: (of(split.training) for split in self), self.table.ranks)

    def in_the_table(self, start: int) -> int:
        """A row's index, counted through all the files."""
        earlier = sum(n for file, n in self.file_rows.items() if file < start // FILE_ROWS)
        return earlier + start % FILE_ROWS

    def row_numbers(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of some rows of one file, counting the table's from 1."""
        first = int(places[0])
        return places - first + self.in_the_table(first) + 1

    def _split(self, batch: CellBatch) -> Split:
        selection, size = self.selection, len(batch.cells)
        formula, roles = selection.formula, selection.roles
        target, fault = formula.target, self.table.errors_from(batch.start)
        columns = read_values(batch.cells, selection.styles)
        if selection.classes:
            columns[target.name] = class_numbers(
                selection.classes, read_labels(batch.cells[target.name])
            )
        weights = columns[roles.weights] if roles.weights else np.ones(size)
        for row in np.flatnonzero(weights < 0)[:1]:
            message = f"the weight {weights[row]:g} is negative. Use zero or more."
            raise fault(int(row), roles.weights or "", message)

        keys, weighted = self._keys(batch), weights != 0
        usable, missing = weighted.copy(), Counter[str]()
        labels = {own.name: read_labels(batch.cells[own.name]) for own in selection.levels}
        for name, gaps in self._gaps(columns, labels, keys).items():
            usable &= ~gaps
            missing[name] = int((gaps & weighted).sum())
        y = evaluate(target.name, target.expression, columns, usable, fault)
        if isinstance(cost := selection.cost, Likelihood):
            low, high = cost.domain
            for row in np.flatnonzero(((y < low) | (y > high)) & weighted)[:1]:
                raise fault(int(row), target.name, outside_domain(cost, y[row]))

        numbers, order = {}, None
        for own in formula.variables:
            if not own.as_levels:
                numbers[own.name] = evaluate(own.name, own.expression, columns, usable, fault)
        if by := roles.holdout_by:
            order = keys[by].astype(float) if selection.holds_out_groups else columns[by]
        clusters = np.column_stack([keys[n] for n in roles.clusters]) if roles.clusters else None
        places, folds = batch.start + np.arange(size), self._folds(batch)
        values = ValueBatch(numbers, labels, y, weights, places, folds, clusters, order)

        held = self._at_random(batch) if order is None else order >= self.first_held_out
        return Split(
            training=values.where(usable & ~held),
            held_out=values.where(usable & held),
            dropped=int((~usable).sum()),
            missing=+missing,
            weightless=int((~weighted).sum()),
            labels={name: Labels(text, at[weighted]) for name, (text, at) in labels.items()},
        )

    def _keys(self, batch: CellBatch) -> dict[str, NDArray[np.int64]]:
        roles = self.selection.roles
        names = [*roles.clusters, *[roles.holdout_by or ""] * self.selection.holds_out_groups]
        return {name: group_keys(batch.cells[name], self.recipe) for name in dict.fromkeys(names)}

    def _gaps(
        self,
        columns: dict[str, Floats],
        labels: dict[str, Labels],
        keys: dict[str, NDArray[np.int64]],
    ) -> dict[str, NDArray[np.bool_]]:
        """In the columns that no row can do without."""
        formula, roles = self.selection.formula, self.selection.roles
        always = {*formula.target.columns, roles.weights, roles.holdout_by}
        needed = [name for name in columns if name in always or self.recipe.missing != "fill"]
        gaps = {name: np.isnan(columns[name]) for name in needed if np.isnan(columns[name].min())}
        for column in self.selection.levels:
            if column.missing == "drop":
                gaps.setdefault(column.name, labels[column.name].where(column.is_missing))
        for name, found in keys.items():
            gaps[name] = gaps.get(name, False) | (found == NO_GROUP)
        return gaps

    def _folds(self, batch: CellBatch) -> Folds | None:
        if not self.recipe.cross_validates:
            return None
        if name := self.selection.roles.folds:
            spellings, indices = read_labels(batch.cells[name])
            return numbered(map(level_key, spellings))[indices]
        start = self.in_the_table(batch.start)
        return dealt(start, len(batch.cells), self.recipe.folds, self.recipe.seed)

    def _at_random(self, batch: CellBatch) -> NDArray[np.bool_]:
        size, recipe = len(batch.cells), self.recipe
        if not recipe.holdout:
            return np.zeros(size, dtype=bool)
        start = self.in_the_table(batch.start)
        return at_random(start, size, self.file_rows.total(), recipe.holdout, recipe.seed)
