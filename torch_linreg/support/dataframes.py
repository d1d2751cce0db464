"""What a DataFrame says beside its numbers: row labels, column names and column types."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from .text import unknown_column

FLOAT32 = 2.0**-23
# Relative spacings, by the names of types in NumPy, pandas and Polars, then in Arrow.
NARROW = {"float32": FLOAT32, "float16": 2.0**-10, "float": FLOAT32, "halffloat": 2.0**-10}


@dataclass(frozen=True)
class NamedColumns:
    """Numbers taken out of a table, with what `fit` would have learned from the table itself."""

    values: NDArray[Any]
    column_names: list[str] | None
    precision: NDArray[np.float64]

    def __array__(self, *_: Any, **__: Any) -> NDArray[Any]:
        return self.values

    def __len__(self) -> int:
        return len(self.values)


def require_aligned(named: Mapping[str, Any]) -> None:
    """Rows are paired by position. Refuse pandas indexes that would pair them otherwise."""
    indexes = [(name, data.index) for name, data in named.items() if hasattr(data, "iloc")]
    for (name, one), (other_name, other) in combinations(indexes, 2):
        if len(one) != len(other) or one.equals(other):
            continue
        a, b = one.to_flat_index().astype(object), other.to_flat_index().astype(object)
        shared, moved = a.isin(b), np.flatnonzero(a != b)
        if len(moved) and (shared.all() or (shared.any() and not (_split(a, b) or _split(b, a)))):
            row = moved[0]
            raise InputError(
                f"The index of {name} does not match the index of {other_name}: row {row} is "
                f"labelled {a[row]} in one and {b[row]} in the other. Put them in one order, as "
                "with b.loc[a.index], or pass .to_numpy() to pair the rows by position."
            )


def _split(one: Any, other: Any) -> bool:
    """A shuffled part, as from train_test_split, beside an array wrapped afresh as 0, 1, 2, …"""
    return bool((one == np.arange(len(one))).all() and not other.is_monotonic_increasing)


def column_names(data: Any) -> list[str] | None:
    """The column names of a DataFrame or Arrow table; None for a plain array."""
    names = getattr(data, "column_names", getattr(data, "columns", None))
    return None if names is None else [str(name) for name in names]


def select_columns(data: Any, wanted: list[str]) -> Any:
    """A table's columns in the wanted order. A plain array has no names, and is taken as it is."""
    if hasattr(data, "iloc") and data.ndim == 1 and set(wanted) <= set(map(str, data.index)):
        data = data.to_frame().T  # one row, labelled
    names = column_names(data)
    if names is None or names == wanted:
        return data
    for name in wanted:
        if name not in names:
            raise unknown_column(name, names)
        if names.count(name) > 1 or wanted.count(name) > 1:
            raise InputError(f"Several columns are named {name!r}. Give each its own name.")
    positions = [names.index(name) for name in wanted]
    return data.iloc[:, positions] if hasattr(data, "iloc") else data.select(wanted)


def column_precision(data: Any, X: Tensor) -> NDArray[np.float64]:
    """The relative spacing of the numbers in each column as the user stored them; 0 if exact."""
    if isinstance(data, NamedColumns):
        return data.precision
    spacing = torch.finfo(X.dtype).eps if X.is_floating_point() else 0.0
    # A DataFrame's narrow columns keep their rounding errors when widened to a common type.
    kinds = getattr(data, "dtypes", None) if column_names(data) else []
    kinds = getattr(getattr(data, "schema", None), "types", []) if kinds is None else kinds
    words = (re.findall(r"\w+", str(kind).lower()) for kind in kinds)
    each = [max(NARROW.get(word, spacing) for word in name) for name in words]
    return np.array(each) if each else np.full(X.shape[1], spacing)
