"""Decide which rows of a table go into the fit, in which fold, and which are held out."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from ...costs import RowCost
from ...families import family_of
from ...rows.copies import Keys, scrambled
from ...rows.folds import Folds, dealt, how_dealt, numbered
from ...support.parallel import Add, Value, added, added_by_key, in_parallel, merged
from ...support.tensors import Floats
from ..cells.columns import Columns
from ..cells.values import Labels, read_labels, read_values
from ..formula.expressions import evaluate
from ..options import Recipe
from ..table import FILE_ROWS, CellBatch, Table
from .features import level_key
from .groups import (
    NO_GROUP,
    Duplicates,
    GroupCounts,
    GroupFolds,
    OrderStatistics,
    counted_from,
    first_held_out,
    group_keys,
    origin_of,
    random_holdout,
    split_between_blocks,
)
from .levels import class_indices
from .selection import Selection, grouping_cluster


class ValueBatch(NamedTuple):
    """This is a batch of rows once they are typed, and before they are encoded."""

    numbers: dict[str, Floats]  # of each variable
    labels: dict[str, Labels]
    y: Floats
    weights: Floats
    places: NDArray[np.int64]  # each row's index, as the table numbers them
    folds: Folds | None  # for cross-validation
    clusters: NDArray[np.int64] | None  # (n, 1 or 2)
    order: Floats | None  # by which the last rows are held out
    time: Floats | None
    groups: Keys | None  # rows with the same key stay in one fold

    def where(self, kept: NDArray[np.bool_]) -> "ValueBatch":
        return self if kept.all() else self.at(np.flatnonzero(kept))

    def at(self, rows: slice | NDArray[np.intp]) -> "ValueBatch":
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        labels = {name: Labels(text, at[rows]) for name, (text, at) in self.labels.items()}
        rest = (None if values is None else values[rows] for values in self[2:])
        return ValueBatch._make([numbers, labels, *rest])


class Split(NamedTuple):
    """This is a batch divided into training and held-out rows, with counts of the rest."""

    training: ValueBatch
    held_out: ValueBatch
    dropped: int
    missing: Counter[str]  # of the dropped rows, how many lack each column
    weightless: int
    labels: dict[str, Labels]  # of every row that has weight, used or not


Stage: TypeAlias = Callable[[Split], Split]


class Splits:
    """This yields a Split for each of this rank's batches, made only once if they fit in memory."""

    def __init__(
        self, table: Table, columns: Columns, selection: Selection, recipe: Recipe
    ) -> None:
        self.table = table
        self.selection = selection
        self.recipe = recipe
        self.cells = columns.batches
        self.file_rows = columns.file_rows
        self.columns = columns
        self.first_held_out = math.inf
        roles = selection.roles
        orders = filter(None, [roles.holdout_by, roles.time])
        self.origins = {name: origin_of(columns.profiles[name]) for name in orders}
        self.grouped_by = grouping_cluster(selection.formula, roles)
        if selection.holds_out_groups:
            self.grouped_by = roles.holdout_by
        self.how_folded = ""

        # Each stage sees the rows as the earlier ones have left them.
        self._stages: list[Stage] = []
        self.cached: list[Split] | None = None
        if not self.cells.overflowed:
            self.cached = list(self)
        has_folds = roles.folds or self.grouped_by or roles.holdout_by or roles.time
        deals = recipe.cross_validates and not has_folds
        self.draws_rows = bool(deals or (recipe.holdout and not roles.holdout_by))
        has_duplicates = self.draws_rows and self._group_duplicates()
        if recipe.holdout:
            self._hold_out(has_duplicates)
        if recipe.cross_validates:
            self.how_folded = self._make_folds(has_duplicates)

    def __iter__(self) -> Iterator[Split]:
        return in_parallel(self._split, self.cells) if self.cached is None else iter(self.cached)

    def each(self, work: Callable[[Split], Value]) -> Iterator[Value]:
        """Apply `work` in threads, of which each takes a batch all the way from its cells."""
        if self.cached is not None:
            return in_parallel(work, self.cached)
        return in_parallel(lambda batch: work(self._split(batch)), self.cells)

    def total(self, own: Iterable[Value], add: Add[Value] = added) -> Value:
        """Return the sum of what each rank has found in its splits."""
        return self.table.ranks.merge(merged(own, add), add)

    @property
    def is_read_again(self) -> bool:
        """Return whether each pass reads the files themselves."""
        return self.cells.overflowed and self.cells.reread is not None

    def leading(self, rows: int) -> Iterator[ValueBatch]:
        """Yield this rank's training rows among the table's first so many."""
        for start, cells in self.cells:
            left = rows - self.row_index(start)
            if left > 0:
                yield self._split(CellBatch(start, cells.slice(0, left))).training
            if left <= len(cells):
                return

    def ordered(self, of: Callable[[ValueBatch], Floats]) -> OrderStatistics:
        """Return the order statistics of a value of each training row."""
        return OrderStatistics(lambda: (of(split.training) for split in self), self.table.ranks)

    def row_index(self, start: int) -> int:
        """Return a row's index, counted through all the files."""
        earlier = sum(n for file, n in self.file_rows.items() if file < start // FILE_ROWS)
        return earlier + start % FILE_ROWS

    def row_numbers(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the numbers of some rows of one file, counting the table's from 1."""
        first = int(places[0])
        return places - first + self.row_index(first) + 1

    def _add_stage(self, stage: Stage) -> None:
        self._stages.append(stage)
        if self.cached is not None:
            for at, split in enumerate(self.cached):
                self.cached[at] = stage(split)

    def _split(self, batch: CellBatch) -> Split:
        split = self._read(batch)
        for stage in self._stages:
            split = stage(split)
        return split

    def _training(self) -> Iterator[ValueBatch]:
        return (split.training for split in self)

    def _indices(self, values: ValueBatch) -> Keys:
        """Return the rows' indices, counted through all the files."""
        return self.row_numbers(values.places) - 1 if len(values.y) else values.places

    def _by_index(self, values: ValueBatch, of_run: Callable[[int, int], Any]) -> Any:
        """Pick these rows from `of_run(start, count)`, which covers dropped rows too."""
        at = self._indices(values)
        return of_run(int(at[0]), int(at[-1] - at[0]) + 1)[at - at[0]] if len(at) else at

    def _group_duplicates(self) -> bool:
        """Make a group of each row and its copies, and return whether there are any."""

        def read() -> Iterator[tuple[Floats, Keys]]:
            return ((_as_numbers(values), self._indices(values)) for values in self._training())

        duplicates = Duplicates.find(read, self.table.ranks)
        if duplicates is None:
            return False

        def stage(split: Split) -> Split:
            values = split.training
            keys = duplicates.keys(_as_numbers(values), self._indices(values), self.recipe.seed)
            if values.order is None:
                values = values._replace(order=keys.astype(float))
            if values.groups is None:
                values = values._replace(groups=keys)
            return split._replace(training=values)

        self._add_stage(stage)
        return True

    def _hold_out(self, has_duplicates: bool) -> None:
        recipe = self.recipe
        if self.selection.roles.holdout_by or has_duplicates:
            order = self.ordered(lambda batch: cast(Floats, batch.order))
            self.first_held_out = first_held_out(order, recipe.holdout)
        total = self.file_rows.total()
        drawn = partial(random_holdout, total=total, share=recipe.holdout, seed=recipe.seed)

        def is_chosen(values: ValueBatch) -> NDArray[np.bool_]:
            if values.order is None:
                return np.asarray(self._by_index(values, drawn), dtype=bool)
            return values.order >= self.first_held_out

        scarce = []  # the classes that a random draw would leave too few rows to fit
        if family_of(self.selection.cost).is_likelihood and not self.selection.roles.holdout_by:
            left = self.total(
                (_rows_by_class(self._classes(v), ~is_chosen(v)) for v in self._training()),
                added_by_key,
            )
            scarce = [each for each, rows in (left or {}).items() if rows < 2]

        def stage(split: Split) -> Split:
            values = split.training
            held = is_chosen(values)
            if scarce:
                held &= ~np.isin(self._classes(values), scarce)
            return split._replace(training=values.where(~held), held_out=values.where(held))

        self._add_stage(stage)

    def _make_folds(self, has_duplicates: bool) -> str:
        """Give each training row its fold, and return how, in words."""
        roles = self.selection.roles
        count = self.recipe.folds
        if roles.folds:
            return f"the values of {roles.folds!r}"
        if not self.total(len(values.y) for values in self._training()):
            return ""  # the tally will say why there are no rows
        if self.grouped_by:
            self._fold_groups()
            return f"whole groups of {self.grouped_by!r}"
        if by := roles.holdout_by or roles.time:
            self._fold_blocks(attrgetter("order" if roles.holdout_by else "time"))
            return f"blocks in the order of {by!r}"
        if has_duplicates or not family_of(self.selection.cost).of_residuals:
            return how_dealt(self._fold_groups(), has_duplicates)
        in_turn = partial(dealt, count=count, seed=self.recipe.seed)
        self._fold_by(lambda values: self._by_index(values, in_turn))
        return how_dealt(False, False)

    def _fold_by(self, of: Callable[[ValueBatch], Folds]) -> None:
        def stage(split: Split) -> Split:
            return split._replace(training=split.training._replace(folds=of(split.training)))

        self._add_stage(stage)

    def _fold_groups(self) -> bool:
        """Deal out the groups, or else single rows. Return whether there are several classes."""

        def keys(values: ValueBatch) -> Keys:
            if values.groups is None:
                return scrambled(self._indices(values), self.recipe.seed)
            return values.groups

        parts = (GroupCounts.of(keys(values), self._classes(values)) for values in self._training())
        folds = GroupFolds(GroupCounts.total(parts, self.table.ranks), self.recipe.folds)
        self._fold_by(lambda values: folds.of(keys(values)))
        return folds.by_class

    def _fold_blocks(self, order: Callable[[ValueBatch], Floats]) -> None:
        starts = self.ordered(order).block_starts(self.recipe.folds)
        if not family_of(self.selection.cost).of_residuals:
            rows = self.total(Counter(self._classes(v).tolist()) for v in self._training())
            rarest = min(sorted(rows), key=rows.__getitem__)
            own = self.ordered(lambda values: order(values)[self._classes(values) == rarest])
            starts = split_between_blocks(starts, own)
        self._fold_by(lambda values: starts.searchsorted(order(values), "right"))

    def _classes(self, values: ValueBatch) -> Keys:
        return family_of(self.selection.cost).strata(values.y[:, None])

    def _read(self, batch: CellBatch) -> Split:
        """Type a batch's cells, and take every row that can be used for training."""
        selection = self.selection
        size = len(batch.cells)
        formula = selection.formula
        roles = selection.roles
        target = formula.target
        cell_error = self.table.errors_from(batch.start)
        columns = read_values(batch.cells, selection.styles)
        if selection.classes:
            columns[target.name] = class_indices(
                selection.classes, read_labels(batch.cells[target.name])
            )
        weights = columns[roles.weights] if roles.weights else np.ones(size)
        for row in np.flatnonzero(weights < 0)[:1]:
            message = f"the weight {weights[row]:g} is negative. Use zero or more."
            raise cell_error(int(row), roles.weights or "", message)

        keys = self._keys(batch)
        weighted = weights != 0
        usable = weighted.copy()
        missing = Counter[str]()
        labels = {own.name: read_labels(batch.cells[own.name]) for own in selection.levels}
        for name, gaps in self._missing_values(columns, labels, keys).items():
            usable &= ~gaps
            missing[name] = int((gaps & weighted).sum())
        y = evaluate(target.name, target.expression, columns, usable, cell_error)
        cost = selection.cost
        if isinstance(cost, RowCost):
            low, high = cost.domain
            for row in np.flatnonzero(((y < low) | (y > high)) & weighted)[:1]:
                raise cell_error(int(row), target.name, family_of(cost).outside_domain(y[row]))

        numbers = {}
        for own in formula.variables:
            if not own.as_levels:
                numbers[own.name] = evaluate(own.name, own.expression, columns, usable, cell_error)

        def ordered_by(name: str) -> Floats:
            return counted_from(self.origins[name], batch.cells[name], columns[name])

        order = None
        if by := roles.holdout_by:
            order = keys[by].astype(float) if selection.holds_out_groups else ordered_by(by)
        values = ValueBatch(
            numbers=numbers,
            labels=labels,
            y=y,
            weights=weights,
            places=batch.start + np.arange(size),
            folds=group_keys(batch.cells[roles.folds], self.recipe) if roles.folds else None,
            clusters=np.column_stack([keys[n] for n in roles.clusters]) if roles.clusters else None,
            order=order,
            time=ordered_by(roles.time) if roles.time else None,
            groups=keys[self.grouped_by] if self.grouped_by else None,
        )
        return Split(
            training=values.where(usable),
            held_out=values.at(np.arange(0)),
            dropped=int((~usable).sum()),
            missing=+missing,
            weightless=int((~weighted).sum()),
            labels={name: Labels(text, at[weighted]) for name, (text, at) in labels.items()},
        )

    def _keys(self, batch: CellBatch) -> dict[str, NDArray[np.int64]]:
        roles = self.selection.roles
        names = filter(None, [*roles.clusters, self.grouped_by])
        return {name: group_keys(batch.cells[name], self.recipe) for name in dict.fromkeys(names)}

    def _missing_values(
        self,
        columns: dict[str, Floats],
        labels: dict[str, Labels],
        keys: dict[str, NDArray[np.int64]],
    ) -> dict[str, NDArray[np.bool_]]:
        """Mark the missing values in each column that no row can do without."""
        formula = self.selection.formula
        roles = self.selection.roles
        always = {*formula.target.columns, roles.weights, roles.holdout_by, roles.time}
        needed = [name for name in columns if name in always or self.recipe.missing != "fill"]
        gaps = {name: np.isnan(columns[name]) for name in needed if np.isnan(columns[name].min())}
        for column in self.selection.levels:
            if column.missing == "drop":
                gaps.setdefault(column.name, labels[column.name].where(column.is_missing))
        for name, found in keys.items():
            gaps[name] = gaps.get(name, False) | (found == NO_GROUP)
        return gaps


def _rows_by_class(classes: Keys, counted: NDArray[np.bool_]) -> dict[int, float]:
    distinct, at = np.unique(classes, return_inverse=True)
    return dict(zip(distinct.tolist(), np.bincount(at, counted).tolist(), strict=True))


def _as_numbers(values: ValueBatch) -> Floats:
    """Return the rows' variables and then their target, with a number for each level."""
    levels = (numbered(map(level_key, text))[at] for text, at in values.labels.values())
    rows = np.column_stack([*values.numbers.values(), *levels, values.y])
    rows[np.isnan(rows)] = np.nan  # of which there are several bit patterns
    return rows
