"""Cells as numbers or labels, once it is known how their column is written."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...support.tensors import Floats
from .dates import read_dates, temporal_days
from .numbers import read_numbers, undecorated, without_marks
from .plain import plain_numbers
from .suffixes import split_suffixes


class Style(NamedTuple):
    kind: str  # "number" or "date"
    name: str | None  # such as "comma" or "day-first"; None if all read the column alike
    notices: Sequence[str] = ()
    gaps: Sequence[float] = ()  # the numbers declared to be missing


class Labels(NamedTuple):
    """A text column: its distinct spellings, and which one each row has."""

    spellings: list[str]
    indices: NDArray[np.int32]

    def where(self, test: Callable[[str], bool]) -> NDArray[np.bool_]:
        """Return which rows have a spelling that passes the test."""
        return np.array(list(map(test, self.spellings)), dtype=bool)[self.indices]


def read_labels(column: pa.ChunkedArray, null: str = "") -> Labels:
    encoded = as_text(simplest(column), null).dictionary_encode()
    return Labels(encoded.dictionary.to_pylist(), np.asarray(encoded.indices))


def read_values(cells: pa.Table, styles: Mapping[str, Style]) -> dict[str, Floats]:
    """Each of these columns as float64 with NaN where it is missing."""
    found = {}
    for name, style in styles.items():
        found[name] = _read(simplest(cells[name]), style.kind, style.name)
        if style.gaps:
            found[name] = np.where(np.isin(found[name], style.gaps), np.nan, found[name])
    return found


def _read(cells: pa.Array, kind: str, style: str | None) -> Floats:
    if is_temporal(cells):
        return temporal_days(cells)
    if is_numeric(cells):
        return np.asarray(cells.to_numpy(zero_copy_only=False), dtype=np.float64)
    if kind == "number" and style != "comma" and (plain := plain_numbers(cells)) is not None:
        return np.asarray(plain)
    encoded = cells.dictionary_encode(null_encoding="encode")
    text = pc.utf8_trim_whitespace(encoded.dictionary)
    if kind == "date":
        values = read_dates(text, style or "day-first")
    else:
        bare = undecorated(split_suffixes(without_marks(text))[0])
        values = np.asarray(read_numbers(bare, style or "point"))
    return np.asarray(values[np.asarray(encoded.indices)])


def simplest(column: pa.ChunkedArray) -> pa.Array:
    """The column in one piece, as numbers, times or text."""
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = column.type
    if pa.types.is_dictionary(kind):
        return simplest(pa.chunked_array([values.dictionary])).take(values.indices)
    if pa.types.is_decimal(kind):
        text = pc.cast(values, pa.string())
        return pc.cast(text, pa.float64()) if kind.scale else text  # a long id keeps every digit
    if is_numeric(values) or is_temporal(values):
        return values
    try:
        return pc.cast(values, pa.string())
    except pa.ArrowException:  # lists, structs and bytes
        return pa.array([None if v is None else str(v) for v in values.to_pylist()], pa.string())


def as_text(values: pa.Array, null: str = "") -> pa.Array:
    """Cells as text, `null` where missing. Whole numbers such as ids are written out in full."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
        with suppress(pa.ArrowInvalid):
            values = pc.cast(values, pa.int64())
    return pc.cast(values, pa.string()).fill_null(null)


def is_numeric(values: pa.Array) -> bool:
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


def is_temporal(values: pa.Array) -> bool:
    return bool(pa.types.is_temporal(values.type) and not pa.types.is_time(values.type))
