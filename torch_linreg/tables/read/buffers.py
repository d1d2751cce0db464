"""Quick looks at the bytes of Arrow's text, which spare most cells a pattern."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def parts(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Where each cell starts, and then where the last ends; and the bytes that those count."""
    _, offsets, data = text.buffers()
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return ends, np.frombuffer(data or b" ", np.uint8)


def ends_in_a_digit(text: pa.Array) -> NDArray[np.bool_]:
    offsets, data = parts(text)
    last = data.take(offsets[1:] - 1, mode="clip")
    return np.asarray((last - np.uint8(ord("0")) < 10) & (offsets[1:] > offsets[:-1]))


def starts_as_a_number(text: pa.Array) -> NDArray[np.bool_]:
    """With a digit, a sign, a point, or what lies between those in ASCII."""
    offsets, data = parts(text)
    first = data.take(offsets[:-1], mode="clip")
    return np.asarray(first - np.uint8(ord("+")) <= ord("9") - ord("+"))


def is_printable_ascii(text: pa.Array) -> bool:
    offsets, data = parts(text)
    return bool(data[offsets[0] : offsets[-1]].view(np.int8).min(initial=32) >= 32)
