"""A DataFrame or a dict of columns as Arrow cells."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ..arrays import require_aligned
from ..errors import InputError


def from_frame(frame: Any) -> pa.Table:
    if isinstance(frame, Mapping):
        require_aligned({repr(name): column for name, column in frame.items()})
    try:
        if not hasattr(frame, "iloc") or frame.ndim != 2:
            return pa.table(frame)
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


def _from_series(column: Any) -> pa.Array:
    try:
        return pa.array(column)
    except (pa.ArrowException, TypeError, OverflowError):  # mixed types, or one that Arrow lacks
        return pa.array(column.astype(object).astype("string"))
