"""Turn what users pass into tensors, sharing memory where torch can, and say what is wrong."""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ..errors import InputError, unknown_column

Array: TypeAlias = Any  # a tensor, a NumPy array, a DataFrame of numbers, or nested lists
Floats: TypeAlias = NDArray[np.float64]

# Relative spacings, by the names of types in NumPy, pandas and Polars, then in Arrow.
NARROW = {"float32": 2.0**-23, "float16": 2.0**-10, "float": 2.0**-23, "halffloat": 2.0**-10}


def as_tensor(data: Array, name: str) -> Tensor:
    """`data` as a real, dense tensor. It may share memory with `data`: never write to it."""
    if isinstance(data, Tensor):
        if data.is_complex() or data.layout != torch.strided:
            raise InputError(f"{name} is complex or sparse. Pass a dense tensor of real numbers.")
        return data.resolve_neg()
    if hasattr(data, "toarray"):
        raise InputError(f"{name} is sparse, which is not supported. Pass {name}.toarray().")
    if np.ma.is_masked(data):
        raise InputError(f"{name} has masked values. Drop those rows or fill them in.")
    try:
        array = np.asarray(data)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        _require_numbers(array, name, column_names(data))
    if array.dtype.kind == "O" or array.itemsize > 8:
        array = array.astype(np.float64)
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return from_dlpack(array)  # unlike from_numpy, takes read-only memory without a warning


def _require_numbers(array: NDArray[Any], name: str, columns: Sequence[str] | None) -> None:
    for index, value in np.ndenumerate(array):
        if array.dtype.kind != "O" or not isinstance(value, numbers.Real | np.bool_ | Decimal):
            raise InputError(
                f"{name} has {str(value)!r}{_place(index, columns)}, which is not a real number. "
                "Encode text and dates as numbers, and drop or fill missing values."
            )


def require_aligned(named: Mapping[str, Array]) -> None:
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


def as_rows(X: Array, y: Array, may_be_empty: bool = False) -> tuple[Tensor, Tensor]:
    """X and y as tensors with the same, non-zero number of rows. A flat X is one column."""
    require_aligned({"X": X, "y": y})
    features, target = as_tensor(X, "X").detach(), as_tensor(y, "y").detach()
    if features.ndim == 0 or target.ndim == 0:
        raise InputError("X and y need one entry per row, but one is a single value. Pass arrays.")
    if len(features) != len(target):
        raise InputError(
            f"X has {len(features)} rows but y has {len(target)}. "
            "Give one target per row, with rows along the first axis."
        )
    if target.numel() == 0 and not may_be_empty:
        raise InputError("The data is empty. Pass at least one row with a target.")
    return (features[:, None] if features.ndim == 1 else features), target


def to_numpy(values: Tensor) -> Floats:
    return values.detach().cpu().numpy()


def column_names(data: Array) -> list[str] | None:
    """The column names of a DataFrame or Arrow table; None for a plain array."""
    names = getattr(data, "column_names", getattr(data, "columns", None))
    return None if names is None else [str(name) for name in names]


def select_columns(data: Array, wanted: list[str]) -> Array:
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


def column_precision(data: Array, X: Tensor) -> Tensor:
    """The relative spacing of the numbers in each column as the user stored them; 0 if exact."""
    spacing = torch.finfo(X.dtype).eps if X.is_floating_point() else 0.0
    # A DataFrame's narrow columns keep their rounding errors when widened to a common type.
    kinds = getattr(data, "dtypes", None) if column_names(data) else []
    kinds = getattr(getattr(data, "schema", None), "types", []) if kinds is None else kinds
    words = (re.findall(r"\w+", str(kind).lower()) for kind in kinds)
    each = [max(NARROW.get(word, spacing) for word in name) for name in words]
    return torch.tensor(each or [spacing] * X.shape[1], dtype=torch.float64, device="cpu")


def require_finite(values: Tensor, name: str, columns: Sequence[str] | None = None) -> None:
    """Raise an error that locates the first NaN or infinity, if there is one."""
    if not values.is_floating_point() or values.sum().isfinite():
        return
    bad = ~values.isfinite()
    if bad.any():
        first = np.unravel_index(int(bad.flatten().byte().argmax()), values.shape)
        value = float(values[tuple(map(int, first))])
        raise InputError(
            f"{name} has {'NaN' if math.isnan(value) else 'infinity'}{_place(first, columns)} "
            f"(counting from 0; {int(bad.sum())} in all). Drop those rows or fill them in."
        )


def _place(index: Sequence[Any], columns: Sequence[str] | None) -> str:
    if len(index) != 2:
        return f" at row {index[0]}" if index else ""
    return f" at row {index[0]}, column {repr(columns[index[1]]) if columns else index[1]}"


def require_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}. Use a whole number, {least} or more.")
