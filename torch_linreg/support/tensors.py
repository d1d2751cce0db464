"""Turn what users pass into tensors, sharing memory where torch can, and say what is wrong."""

import math
import numbers
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ..errors import InputError
from .dataframes import column_names, require_aligned
from .devices import has_float64

Array: TypeAlias = Any  # a tensor, a NumPy array, a DataFrame of numbers, or nested lists
Floats: TypeAlias = NDArray[np.float64]
Progress: TypeAlias = Callable[[int, int], None]  # called with the work done and the work in all

CLASSES_AS_TEXT = " Classes may stay text for fit with cost='logistic' or 'softmax', on one array."
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
SHORT_SUM = 256  # rows: where they repeat, their roundings add up, and longer sums drift


class Batch(NamedTuple):
    """A slice of rows."""

    X: Tensor
    y: Tensor
    weights: Tensor | None = None

    def weigh(self, values: Tensor, power: float = 1.0) -> Tensor:
        return values if self.weights is None else values * self.weights**power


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
            classes = CLASSES_AS_TEXT if name == "y" and isinstance(value, str) else ""
            raise InputError(
                f"{name} has {str(value)!r}{_place(index, columns)}, which is not a real number. "
                f"Encode text and dates as numbers, and drop or fill missing values.{classes}"
            )


def as_rows(X: Array, y: Array) -> tuple[Tensor, Tensor]:
    """`paired_rows`, with a flat X as one column."""
    features, target = paired_rows(X, y)
    return (features[:, None] if features.ndim == 1 else features), target


def paired_rows(X: Array, y: Array, may_be_empty: bool = False) -> tuple[Tensor, Tensor]:
    """X and y as tensors with the same, non-zero number of rows."""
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
    return features, target


def to_numpy(values: Tensor) -> Floats:
    values = values.detach() if values.requires_grad else values
    return (values if values.is_cpu else values.cpu()).numpy()


def to_floats(values: Tensor) -> Floats:
    """Widened on the host, since not every device has float64."""
    return to_numpy(values.cpu().double())


def real_numbers(values: Tensor) -> Tensor:
    """Dense, with each complex number as its two parts. It is a view where it can be."""
    values = values.to_dense()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def within_reach_of_float64(values: Tensor) -> Tensor:
    """Where they are, or on the host if their device has no float64."""
    return values if has_float64(values.device) else values.cpu()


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


def non_negative(data: Array, name: str) -> Tensor:
    values = within_reach_of_float64(as_tensor(data, name).detach()).double()
    if values.numel() and not 0 <= float(values.min()) <= float(values.max()) < math.inf:
        require_finite(values, name)
        first = int((values.flatten() < 0).nonzero()[0])
        place = f" at position {first}" if values.ndim else ""
        raise InputError(
            f"{name} has the negative value {values.flatten()[first]:g}{place}. Use zero or more."
        )
    return values


def in_blocks(rows: Tensor, size: int = SHORT_SUM) -> Tensor:
    """(n, p) as (blocks, at most `size`, p), padded with zeros, to be summed block by block."""
    if len(rows) <= size:
        return rows[None]
    if spare := -len(rows) % size:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, spare))
    return rows.reshape(len(rows) // size, size, rows.shape[1])


def flattened(X: NDArray[Any]) -> tuple[NDArray[Any], int, int]:
    """For a kernel: the memory that X spans, and its strides in numbers."""
    down, across = (stride // X.itemsize for stride in X.strides)
    extent = (len(X) - 1) * down + (X.shape[1] - 1) * across + 1
    return np.lib.stride_tricks.as_strided(X, (extent,), (X.itemsize,)), down, across
