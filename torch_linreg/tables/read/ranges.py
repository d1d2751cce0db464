"""What a Parquet file's footer says of its cells, which for numbers is enough to type them."""

import math

import pyarrow as pa
from pyarrow import parquet

from .frames import as_pandas_meant


def ranges(file: parquet.ParquetFile) -> pa.Table | None:
    """Two rows: each column's least and most. None unless all hold plain, finite numbers."""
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
    return cells if as_pandas_meant(cells) is cells else None
