"""The values that the user declares missing, or real: -99 in any column, or age=-99 in one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..options import scope_of
from ..read.table import Table
from .values import as_text, simplest

Declared: TypeAlias = Mapping[str, Sequence[str]]  # by column


def applies_to(table: Table, entry: str) -> bool:
    name, _ = scope_of(entry)
    return name is None or table.has(name)


def by_column(entries: Iterable[str], table: Table) -> Declared:
    declared = dict[str, list[str]]()
    for name, value in map(scope_of, entries):
        for column in table.columns if name is None else [table.find(name)]:
            declared.setdefault(column, []).append(value)
    return declared


def numbers_among(values: Iterable[str]) -> list[float]:
    numbers = []
    for value in values:
        with suppress(ValueError):
            numbers.append(float(re.sub(r",(?=\d\d?$)", ".", value)))  # -99,9
    return numbers


def blanked(cells: pa.Table, declared: Declared) -> pa.Table:
    """With nulls for those values. Text matches in any case; `read_values` sees to 9.0 for 9."""
    for name in declared.keys() & set(cells.column_names):
        at = cells.column_names.index(name)
        column = cells[name]
        if pa.types.is_floating(column.type):
            with np.errstate(over="ignore"):
                codes = np.array(numbers_among(declared[name]), f"f{column.type.byte_width}")
            is_gap = pa.array(np.isin(np.asarray(column), codes))
        else:
            is_gap = _matches(column, declared[name])
        if pc.any(is_gap).as_py():
            # Arrow cannot pick from every type, such as Polars' text. Categories keep their order.
            plain = column if pa.types.is_dictionary(column.type) else simplest(column)
            cells = cells.set_column(at, name, pc.if_else(is_gap, None, plain))
    return cells


def _matches(column: pa.ChunkedArray, values: Sequence[str]) -> pa.Array:
    text = pc.utf8_trim_whitespace(as_text(simplest(column)))
    return pc.is_in(pc.utf8_lower(text), pc.utf8_lower(pa.array(values)))
