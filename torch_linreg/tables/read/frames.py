"""Convert a DataFrame to Arrow, and read what Parquet notes beside its cells.

Those notes are pandas' types and index, and the ranges that suffice to type a file of numbers.
"""

import math
import re
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from ...errors import InputError
from ...support.tensors import require_aligned


def from_frame(frame: Any) -> pa.Table:
    if isinstance(frame, Mapping):
        require_aligned({repr(name): column for name, column in frame.items()})
    try:
        if isinstance(frame, Mapping):
            return pa.table({name: _from_any(column) for name, column in frame.items()})
        if not hasattr(frame, "iloc") or frame.ndim != 2:
            return restore_pandas_types(pa.table(frame))
        # Column by column, because pandas allows duplicate names and columns of mixed types.
        columns = [_from_series(column) for _, column in frame.items()]
        return pa.table(columns, names=[str(name) for name in frame.columns])
    except MemoryError:
        raise
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read this {type(frame).__name__} as a table ({error}). Pass a path, a "
            "DataFrame or a dict of columns."
        ) from None


def is_from_pandas(frame: Any) -> bool:
    parts = frame.values() if isinstance(frame, Mapping) else [frame]
    return any(hasattr(part, "iloc") for part in parts)


def index_columns(schema: pa.Schema) -> list[str]:
    """Return the columns in which pandas stored a frame's index."""
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in stored if isinstance(name, str)]  # a plain range has no column


def restore_pandas_types(cells: pa.Table) -> pa.Table:
    """Restore the categories, periods and intervals that pandas noted beside the cells.

    Parquet has no categories but text, and no periods or intervals.
    """
    notes = (cells.schema.pandas_metadata or {}).get("columns", [])
    categorical = {n.get("field_name") for n in notes if n.get("pandas_type") == "categorical"}
    for at, field in enumerate(cells.schema):
        column = cells.column(at)
        if re.search(r"pandas\.(period|interval)", f"{field.type} {field.metadata}"):
            column = _from_series(_series(field, column.combine_chunks()))
        elif field.name in categorical and not pa.types.is_dictionary(field.type):
            levels = column.unique().drop_null().sort()
            codes = pc.index_in(column, levels).combine_chunks()
            column = pa.DictionaryArray.from_arrays(codes, levels)
        else:
            continue
        cells = cells.set_column(at, field.name, column)
    return cells


def _series(field: pa.Field, cells: pa.Array) -> Any:
    if find_spec("pandas") is None:
        raise InputError(
            f"Column {field.name!r} holds pandas' periods or intervals, which only "
            "pandas can read. Run: pip install pandas"
        )
    import_module("pandas.core.arrays.arrow.extension_types")  # tells Arrow what they are
    if pa.types.is_dictionary(field.type):
        levels = _series(field.with_type(field.type.value_type), cells.dictionary)
        codes = np.asarray(cells.indices.fill_null(-1))
        pandas = import_module("pandas")
        return pandas.Series(pandas.Categorical.from_codes(codes, levels))
    kind = pa.ipc.read_schema(pa.schema([field]).serialize()).field(0).type
    return cells.cast(kind).to_pandas()


def _from_any(column: Any) -> Any:
    if hasattr(column, "iloc"):
        return _from_series(column)
    try:
        return pa.table({"": column}).column(0)
    except OverflowError:  # whole numbers beyond int64, such as ids
        return pa.array([None if value is None else str(value) for value in column])


def _from_series(column: Any) -> pa.Array:
    """Convert a Series. A period is its first moment, and intervals are levels as printed."""
    if str(column.dtype).startswith("period"):
        column = column.dt.to_timestamp()
    elif str(column.dtype).startswith("interval"):
        column = column.astype("category")
    if re.match("period|interval", str(getattr(column.dtype, "categories", column).dtype)):
        column = column.cat.rename_categories(list(map(str, column.cat.categories)))
    try:
        return pa.array(column)
    except (pa.ArrowException, TypeError, OverflowError):  # mixed types, or one that Arrow lacks
        return pa.array(column.astype(object).astype("string"))


def column_ranges(file: parquet.ParquetFile) -> pa.Table | None:
    """Return two rows, each column's least and most, or None unless all are finite numbers."""
    schema = file.schema_arrow
    metadata = file.metadata
    if not all(
        pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64()) for kind in schema.types
    ):
        return None
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    columns = []
    for at, kind in enumerate(schema.types):
        found = [group.column(at).statistics for group in groups if group.num_rows]
        if not found or not all(part is not None and part.has_min_max for part in found):
            return None
        ends = [end for part in found for end in (part.min, part.max)]
        if not all(map(math.isfinite, ends)):
            return None
        columns.append(pa.array([min(ends), max(ends)], kind))
    cells = pa.Table.from_arrays(columns, schema=schema)
    return cells if restore_pandas_types(cells) is cells else None
