"""Write rows as CSV in which the user's text stays text."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from .cells.numbers import CURRENCY
from .cells.values import as_text, simplest

FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"
SIGNED_NUMBER = rf"^\s*[-+]({CURRENCY})?[\d.,'’\s\p{{Zs}}]*([eE][-+]?\d+)?\s*({CURRENCY}|%)?\s*$"
CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def csv_lines(columns: Sequence[pa.ChunkedArray], terminal: bool) -> bytes:
    """One line per row, in UTF-8. For a terminal, control characters are replaced as well."""
    lines = pc.binary_join_element_wise(*(_fields(c, terminal) for c in columns), ",")
    return ("\n".join(lines.to_pylist()) + "\n").encode()


def _fields(column: pa.ChunkedArray, terminal: bool) -> pa.Array:
    cells = simplest(column)
    text = as_text(cells)
    if cells.type != pa.string():
        return text
    formula = pc.match_substring_regex(text, FORMULA)
    if pc.any(formula).as_py():
        formula = pc.and_not(formula, pc.match_substring_regex(text, SIGNED_NUMBER))
        text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    if terminal:
        text = pc.replace_substring_regex(text, CONTROL, "\ufffd")
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]'), quoted, text)
