"""Numbers as a program writes them, which Arrow can read without our help."""

import pyarrow as pa
import pyarrow.compute as pc

LIKE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"


def plain_numbers(text: pa.Array) -> pa.Array | None:
    """The quick way, for cells that are all numbers as a program writes them."""
    try:
        pc.cast(text[:32], pa.float64())  # a cast that fails is slow to say so
        return pc.cast(text, pa.float64())
    except pa.ArrowInvalid:
        return None
