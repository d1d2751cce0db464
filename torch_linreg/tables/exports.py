"""The forms in which a table's fit, or its model, is handed over."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..fitting.summary import Summary
from ..support.text import LEAST_P
from .writing import csv_lines


class Exportable(ABC):
    @abstractmethod
    def summary(self) -> Summary: ...

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each term, the intercept first."""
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
    """With every digit. A p below LEAST_P is written as that bound."""
    columns = summary.table.columns()
    columns["p"] = np.maximum(columns["p"], LEAST_P)
    return csv_table(list(columns), list(columns.values()), terminal).decode()


def csv_table(header: Sequence[str], columns: Sequence[Any], terminal: bool) -> bytes:
    head = csv_lines([pa.chunked_array([[name]]) for name in header], terminal)
    return head + csv_lines([pa.chunked_array([column]) for column in columns], terminal)
