"""Which columns and rows of a table go into the fit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...rows.arrays import MAX_COLUMNS
from ...support.options import option
from ...support.tensors import Floats
from ...support.text import listed
from ...support.threads import in_parallel
from ..cells.columns import Columns, read_columns
from ..options import Recipe
from ..read.table import FILE_ROWS, CellBatch, Table, shown
from .features import Labels, read_labels

HOLDOUT_BLOCK = 2**16  # rows shuffled together, so that the split does not depend on the batches


class ValueBatch(NamedTuple):
    """Usable rows of one batch, typed."""

    rows: NDArray[np.int64]  # their indices in the table
    numbers: dict[str, Floats]
    labels: dict[str, Labels]
    y: Floats
    weights: Floats

    def where(self, kept: NDArray[np.bool_]) -> "ValueBatch":
        return self if kept.all() else self.at(np.flatnonzero(kept))

    def at(self, at_rows: slice | NDArray[np.intp]) -> "ValueBatch":
        return ValueBatch(
            self.rows[at_rows],
            {name: values[at_rows] for name, values in self.numbers.items()},
            {name: Labels(text, at[at_rows]) for name, (text, at) in self.labels.items()},
            self.y[at_rows],
            self.weights[at_rows],
        )


class Split(NamedTuple):
    training: ValueBatch
    held_out: ValueBatch
    dropped: int
    missing: Counter[str]  # of the dropped rows, how many lack each column
    weightless: int
    labels: dict[str, Labels]  # of every row that has weight, used or not


class Selection:
    """The recipe, checked against the table."""

    def __init__(self, columns: Columns, target: str, recipe: Recipe) -> None:
        self.columns, self.recipe, table = columns, recipe, columns.table
        self.target = table.find(target)
        self.weights = None if recipe.weights is None else table.find(recipe.weights)
        self.named = find_all(table, recipe.features)
        self.codes = find_all(table, recipe.categorical)
        self.styles = {self.target: self._must_be_numbers(self.target, "target")}
        if self.weights:
            self.styles[self.weights] = self._must_be_numbers(self.weights, "weight column")
        if self.target in (*self.named, *self.codes, self.weights):
            raise InputError(
                f"{self.target!r} is the target, so it cannot also be a feature, categorical or "
                "the weights. Take it out of that option."
            )

        dropped = find_all(table, recipe.drop)
        unused = {*dropped, *(() if self.named else self.styles)}
        self.features = [name for name in self.named or table.columns if name not in unused]
        if "" in self.features:
            self.features.remove("")
            columns.notices.append("Left out the first column: it has no name, so it is an index.")
        if index := [
            n for n in self.features if n in table.index and n not in self.named + self.codes
        ]:
            self.features = [name for name in self.features if name not in index]
            columns.notices.append(
                f"Left out the index, {listed(list(map(repr, index)))}. {option('features')} keeps "
                "it."
            )
        empty = [n for n in self.features if columns.kind(n) == "empty" and n not in self.codes]
        if empty:
            columns.notices.append(f"Left out {listed(list(map(repr, empty)))}: no values.")
        self.features = [name for name in self.features if name not in empty]
        self.text = [n for n in self.features if n in self.codes or columns.kind(n) == "text"]
        for name in self.features:
            if name not in self.text:
                self.styles[name] = columns.kind(name), columns.style(name, columns.kind(name))
        for name in self.styles:
            if columns.profiles[name].counts["duration"]:
                columns.notices.append(f"{name!r} holds durations, and counts in days.")

    def _must_be_numbers(self, name: str, role: str) -> tuple[str, str | None]:
        found = self.columns.profiles[name]
        kind = found.kind  # by its cells, so that a categorical of numbers will do
        if kind == "number":
            return kind, self.columns.style(name, kind, codes=False)
        example = min(found.first.values(), default=None)
        holds = (
            f"{'text' if kind == 'text' else 'dates'}, such as {shown(example.text)}"
            if example
            else "no values"
        )
        raise InputError(
            f"{self.columns.table.source}: the {role} {name!r} must be numbers, but it holds "
            f"{holds}. Choose a column of numbers, or code this one as numbers."
        )

    def __iter__(self) -> Iterator[Split]:
        return in_parallel(self._split, self.columns.batches)

    def _split(self, batch: CellBatch) -> Split:
        numbers, size = read_columns(batch, self.styles), len(batch.cells)
        weights = numbers[self.weights] if self.weights else np.ones(size)
        for row in np.flatnonzero(weights < 0)[:1]:
            message = f"the weight {weights[row]:g} is negative. Use zero or more."
            raise self.columns.table.error(batch.start + int(row), self.weights or "", message)

        needed = (self.target, self.weights) if self.recipe.missing == "fill" else numbers
        usable, missing = weights != 0, Counter[str]()
        for name in filter(None, needed):
            if (gaps := np.isnan(numbers[name])).any():
                usable &= ~gaps
                missing[name] = int((gaps & (weights != 0)).sum())
        labels = {name: read_labels(batch.cells[name]) for name in self.text}
        sample = ValueBatch(
            batch.start + np.arange(size), numbers, labels, numbers[self.target], weights
        )
        held = self._held_out(batch.start, size)
        return Split(
            sample.where(usable & ~held),
            sample.where(usable & held),
            int((~usable).sum()),
            +missing,
            int((weights == 0).sum()),
            {name: Labels(text, at[weights != 0]) for name, (text, at) in labels.items()},
        )

    def _held_out(self, start: int, size: int) -> NDArray[np.bool_]:
        if not self.recipe.holdout:
            return np.zeros(size, dtype=bool)
        earlier = sum(n for file, n in self.columns.file_rows.items() if file < start // FILE_ROWS)
        blocks, start = [], earlier + start % FILE_ROWS
        for first in range(start - start % HOLDOUT_BLOCK, start + size, HOLDOUT_BLOCK):
            rows = min(HOLDOUT_BLOCK, self.columns.rows - first)
            order = np.random.default_rng([self.recipe.seed, first]).permutation(rows)
            blocks.append(order < round(self.recipe.holdout * rows))
        return np.concatenate(blocks)[start % HOLDOUT_BLOCK :][:size]


def find_all(table: Table, entries: Iterable[str] | str) -> list[str]:
    """The named columns. An entry is a list with commas, unless a column has that very name."""
    entries = [entries] if isinstance(entries, str) else map(str, entries)
    names = [n for entry in entries for n in ([entry] if table.has(entry) else entry.split(","))]
    return list(dict.fromkeys(table.find(name) for name in names if name.strip()))


def refuse_too_wide(count: int, source: str, advice: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {count:,} columns after encoding, and the limit is {MAX_COLUMNS:,}. "
            f"{advice}."
        )
