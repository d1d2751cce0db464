"""Numbers and dates as a program writes them, which Arrow can read without our help."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..read.buffers import ending_in_no_digit
from ..read.marks import MARKS, SYMBOLS

LIKE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
IS_MISSING = re.compile(rf"\s*(?:{MARKS}|{SYMBOLS})?\s*")
TRIAL = 8  # cells that are tried first, as a cast that fails is slow to say so


def plain_numbers(text: pa.Array) -> pa.Array | None:
    """As float64, if every cell is such a number or a mark for a missing one."""
    return _cast(text, pa.float64(), float)


def plain_dates(text: pa.Array) -> pa.Array | None:
    """The same for the likes of 2024-01-31 and 2024-01-31 12:00, with no time zone."""
    return _cast(text, pa.timestamp("us"), datetime.fromisoformat)


def _cast(text: pa.Array, kind: pa.DataType, trial: Callable[[str], object]) -> pa.Array | None:
    head = [cell for cell in text[:TRIAL].to_pylist() if cell and not IS_MISSING.fullmatch(cell)]
    with suppress(ValueError):
        list(map(trial, map(str.strip, head)))
        is_padded = any(cell != cell.strip() for cell in head)
        return _without_marks(pc.utf8_trim_whitespace(text) if is_padded else text).cast(kind)
    return None


def _without_marks(text: pa.Array) -> pa.Array:
    """Only the few cells that end in no digit are looked at, and no text is copied."""
    odd = ending_in_no_digit(text)
    if not len(odd):
        return text
    encoded = text.take(odd).fill_null("").dictionary_encode()
    marks = np.array([bool(IS_MISSING.fullmatch(cell)) for cell in encoded.dictionary.to_pylist()])
    valid = np.ones(text.offset + len(text), dtype=bool)
    valid[text.offset + odd] = ~marks[np.asarray(encoded.indices)]
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), *text.buffers()[1:]]
    return pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset)
