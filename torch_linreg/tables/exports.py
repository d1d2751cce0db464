"""Export a summary as a DataFrame, Markdown, LaTeX or CSV, and write any columns as CSV.

In CSV the user's text stays text: a spreadsheet will not take a cell for a formula.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..fitting.summary import Summary
from ..support.text import LEAST_P
from .cells.values import CURRENCY, as_text, plain_array

FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"
SIGNED_NUMBER = rf"^\s*[-+]({CURRENCY})?[\d.,'’\s\p{{Zs}}]*([eE][-+]?\d+)?\s*({CURRENCY}|%)?\s*$"
CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


class Exportable(ABC):
    """This base class gives the export methods to anything that has a summary."""

    @abstractmethod
    def summary(self) -> Summary: ...

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each term, the intercept first."""
        return self.summary().table.to_frame()

    def to_csv(self) -> str:
        return as_csv(self.summary(), terminal=False)

    def to_markdown(self) -> str:
        return self.summary().to_markdown()

    def to_latex(self) -> str:
        return self.summary().to_latex()

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def as_csv(summary: Summary, terminal: bool) -> str:
    """Return the coefficient table with every digit. A p below LEAST_P is written as that bound."""
    columns = summary.table.columns()
    columns["p"] = np.maximum(columns["p"], LEAST_P)
    return csv_table(list(columns), list(columns.values()), terminal).decode()


def csv_table(header: Sequence[str], columns: Sequence[Any], terminal: bool) -> bytes:
    head = csv_lines([pa.chunked_array([[name]]) for name in header], terminal)
    return head + csv_lines([pa.chunked_array([column]) for column in columns], terminal)


def csv_lines(columns: Sequence[pa.ChunkedArray], terminal: bool) -> bytes:
    """Return a line of UTF-8 for each row. For a terminal, control characters are replaced."""
    lines = pc.binary_join_element_wise(*(_fields(c, terminal) for c in columns), ",")
    return ("\n".join(lines.to_pylist()) + "\n").encode()


def _fields(column: pa.ChunkedArray, terminal: bool) -> pa.Array:
    cells = plain_array(column)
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
