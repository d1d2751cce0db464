"""Quick looks at the bytes of Arrow's text, which spare most cells a pattern."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def parts(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Where each cell starts, and then where the last ends; and the bytes that those count."""
    _, offsets, data = text.buffers()
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return ends, np.frombuffer(data or b" ", np.uint8)


def ending_in_no_digit(text: pa.Array) -> NDArray[np.intp]:
    """The indices of those cells, among them the empty ones."""
    offsets, data = parts(text)
    last = data.take(offsets[1:] - 1, mode="clip")
    return np.flatnonzero((last - np.uint8(ord("0")) > 9) | (offsets[1:] == offsets[:-1]))


def starting_as_no_number(text: pa.Array) -> NDArray[np.intp]:
    """With no digit, sign or point, nor what lies between those in ASCII."""
    offsets, data = parts(text)
    first = data.take(offsets[:-1], mode="clip")
    return np.flatnonzero(first - np.uint8(ord("+")) > ord("9") - ord("+"))


def is_printable_ascii(text: pa.Array) -> bool:
    offsets, data = parts(text)
    return bool(data[offsets[0] : offsets[-1]].view(np.int8).min(initial=32) >= 32)
