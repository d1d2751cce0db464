"""Turn what users pass into tensors, sharing memory where torch can, and say what is wrong.

The row labels, column names and column types of a DataFrame are read here too.
"""

import math
import numbers
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ..errors import InputError
from .devices import CPU, has_float64
from .text import unknown_column

Array: TypeAlias = Any  # a tensor, a NumPy array, a DataFrame of numbers, or nested lists
Floats: TypeAlias = NDArray[np.float64]
Progress: TypeAlias = Callable[[int, int], None]  # called with the work done and the work in all

CLASSES_AS_TEXT = " Classes may stay text for fit with cost='logistic' or 'softmax', on one array."
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
SHORT_SUM = 256  # rows: where they repeat, their roundings add up, and longer sums drift


class Batch(NamedTuple):
    """A batch is a slice of rows."""

    X: Tensor
    y: Tensor
    weights: Tensor | None = None

    @property
    def weights_or_ones(self) -> Tensor:
        if self.weights is None:
            return torch.ones((len(self.X), 1), dtype=torch.float64, device=self.X.device)
        return self.weights

    def weigh(self, values: Tensor, power: float = 1.0) -> Tensor:
        if self.weights is None:
            return values
        return values * (self.weights if power == 1 else self.weights**power)


# From what users pass to tensors


def as_tensor(data: Array, name: str) -> Tensor:
    """Return `data` as a real, dense tensor. It may share memory with `data`: never write to it."""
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
    if array.dtype.kind == "f" and array.flags.owndata and array.flags.writeable:
        return torch.from_numpy(array)  # which is quicker, but refuses or warns of some others
    return from_dlpack(array)


def _require_numbers(array: NDArray[Any], name: str, columns: Sequence[str] | None) -> None:
    for index, value in np.ndenumerate(array):
        if array.dtype.kind != "O" or not isinstance(value, numbers.Real | np.bool_ | Decimal):
            classes = CLASSES_AS_TEXT if name == "y" and isinstance(value, str) else ""
            raise InputError(
                f"{name} has {str(value)!r}{_place(index, columns)}, which is not a real number. "
                f"Encode text and dates as numbers, and drop or fill missing values.{classes}"
            )


def paired_rows(X: Array, y: Array, may_be_empty: bool = False) -> tuple[Tensor, Tensor]:
    """Return X and y as tensors with the same, non-zero number of rows."""
    require_aligned({"X": X, "y": y})
    features = as_tensor(X.detach() if isinstance(X, Tensor) else X, "X")
    target = as_tensor(y.detach() if isinstance(y, Tensor) else y, "y")
    if features.ndim == 0 or target.ndim == 0:
        raise InputError("X and y need one entry per row, but one is a single value. Pass arrays.")
    if features.shape[0] != target.shape[0]:
        raise InputError(
            f"X has {len(features)} rows but y has {len(target)}. "
            "Give one target per row, with rows along the first axis."
        )
    if target.numel() == 0 and not may_be_empty:
        raise InputError("The data is empty. Pass at least one row with a target.")
    return features, target


def as_rows(X: Array, y: Array) -> tuple[Tensor, Tensor]:
    """Return `paired_rows`, with a flat X as one column."""
    features, target = paired_rows(X, y)
    return (features[:, None] if features.ndim == 1 else features), target


class Detaching:
    """This watches the inputs of `fit`, whose result no gradient can pass through."""

    def __init__(self) -> None:
        self.is_recording = torch.is_grad_enabled()  # or else the user wants no gradient
        self.names: set[str] = set()  # of the data that required one

    def __call__(self, X: Array, y: Array, weights: Array = None, **penalties: Array) -> None:
        """Note data that requires grad. Refuse weights or a penalty, which do so only to learn."""
        if not self.is_recording:
            return
        for name, values in {"X": X, "y": y, "weights": weights, **penalties}.items():
            if not (isinstance(values, Tensor) and values.requires_grad):
                continue
            if name not in ("X", "y"):
                raise InputError(
                    f"{name} requires grad, but no gradient passes through fit. Use tl.solve, "
                    f"which is differentiable by l2 and the weights, or pass {name}.detach()."
                )
            self.names.add(name)

    def warn(self, stacklevel: int) -> None:
        if self.names:
            warnings.warn(
                f"fit detaches {' and '.join(sorted(self.names))}, so a gradient through its "
                "result leaves out how the coefficients depend on the data. Use tl.solve for that. "
                "If it is not needed, detach the data or call fit under torch.no_grad().",
                stacklevel=stacklevel + 1,
            )


def non_negative(data: Array, name: str) -> Tensor:
    values = on_float64_device(as_tensor(data, name).detach()).double()
    if values.numel() and not 0 <= float(values.min()) <= float(values.max()) < math.inf:
        require_finite(values, name)
        first = int((values.flatten() < 0).nonzero()[0])
        place = f" at position {first}" if values.ndim else ""
        raise InputError(
            f"{name} has the negative value {values.flatten()[first]:g}{place}. Use zero or more."
        )
    return values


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


# Conversions


def to_numpy(values: Tensor) -> Floats:
    if values.requires_grad:
        values = values.detach()
    return (values if values.is_cpu else values.cpu()).numpy()


def to_host(*tensors: Tensor) -> list[Floats]:
    """Fetch tensors of one type with one wait for their device. On a CPU they share memory."""
    if not tensors[0].is_cpu:
        joined = torch.cat([each.detach().flatten() for each in tensors]).cpu()
        parts = joined.split([each.numel() for each in tensors])
        tensors = tuple(part.view(each.shape) for part, each in zip(parts, tensors, strict=True))
    return list(map(to_numpy, tensors))


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    on_the_host = torch.from_numpy(values)
    return on_the_host if device == CPU else on_the_host.to(device)


def with_gradient(value: Tensor, gradient: Tensor, by: Tensor) -> Tensor:
    """Give autograd a gradient that was found another way. `by` has one more axis than `value`."""
    return value.detach() + ((by - by.detach()) * gradient).sum(dim=-1)


def to_floats(values: Tensor) -> Floats:
    """Return a NumPy array, widened on the host since not every device has float64."""
    return to_numpy(values.cpu().double())


def real_numbers(values: Tensor) -> Tensor:
    """Return dense values, each complex one as its two parts. It is a view where it can be."""
    values = values.to_dense()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def on_float64_device(values: Tensor) -> Tensor:
    """Leave the values where they are, or move them to the host if their device has no float64."""
    return values if has_float64(values.device) else values.cpu()


# What a DataFrame says beside its numbers


FLOAT32 = 2.0**-23
# Relative spacings, by the names of types in NumPy, pandas and Polars, then in Arrow.
NARROW = {"float32": FLOAT32, "float16": 2.0**-10, "float": FLOAT32, "halffloat": 2.0**-10}


@dataclass(frozen=True)
class NamedColumns:
    """These are numbers taken out of a table, with what `fit` would have learned from the table."""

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
        a = one.to_flat_index().astype(object)
        b = other.to_flat_index().astype(object)
        shared = a.isin(b)
        moved = np.flatnonzero(a != b)
        if len(moved) and (
            shared.all()
            or (shared.any() and not (_is_split_beside_array(a, b) or _is_split_beside_array(b, a)))
        ):
            row = moved[0]
            raise InputError(
                f"The index of {name} does not match the index of {other_name}: row {row} is "
                f"labelled {a[row]} in one and {b[row]} in the other. Put them in one order, as "
                "with b.loc[a.index], or pass .to_numpy() to pair the rows by position."
            )


def _is_split_beside_array(one: Any, other: Any) -> bool:
    """Recognise a shuffled part, as from train_test_split, beside an array indexed 0, 1, 2, …"""
    return bool((one == np.arange(len(one))).all() and not other.is_monotonic_increasing)


def column_names(data: Any) -> list[str] | None:
    """Return the column names of a DataFrame or Arrow table, or None for a plain array."""
    names = getattr(data, "column_names", getattr(data, "columns", None))
    return None if names is None else [str(name) for name in names]


def select_columns(data: Any, wanted: list[str]) -> Any:
    """Return a table's columns in the wanted order. A plain array is taken as it is."""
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
    """Return the relative spacing of each column's numbers as they were stored, or 0 if exact."""
    if isinstance(data, NamedColumns):
        return data.precision
    spacing = torch.finfo(X.dtype).eps if X.is_floating_point() else 0.0
    # A DataFrame's narrow columns keep their rounding errors when widened to a common type.
    kinds = getattr(data, "dtypes", None) if column_names(data) else []
    if kinds is None:
        kinds = getattr(getattr(data, "schema", None), "types", [])
    words = (re.findall(r"\w+", str(kind).lower()) for kind in kinds)
    each = [max(NARROW.get(word, spacing) for word in name) for name in words]
    return np.array(each) if each else np.full(X.shape[1], spacing)


# Native arrays: NumPy's on a CPU, and tensors on a GPU. A small operation takes NumPy a quarter of
# the time, it knows that AᵀA is symmetric, and it starts no threads inside ours. What is written
# for them uses only what the two libraries have in common.

Native: TypeAlias = Any  # a NumPy array, or a tensor
Function = TypeVar("Function", bound=Callable[..., Any])


def native(values: Tensor) -> Native:
    return to_numpy(values) if values.is_cpu else values


def library(values: Native) -> Any:
    return torch if isinstance(values, Tensor) else np


def to_like(values: NDArray[Any], other: Native) -> Native:
    """Put host values in the other's library, and on its device."""
    return to_device(values, other.device) if isinstance(other, Tensor) else values


def on_host(values: Native) -> Floats:
    return to_numpy(values) if isinstance(values, Tensor) else np.asarray(values)


def in_torch(values: Native) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def in_type(values: Native, dtype: torch.dtype) -> Native:
    """Return the values in float32 or float64, laid out so that BLAS can read them."""
    if isinstance(values, Tensor):
        return values.to(dtype)
    is_dense = values.itemsize in values.strides
    return values.astype(f"f{dtype.itemsize}", copy=not is_dense)


def rows_at(values: Tensor, places: Tensor) -> Tensor:
    """Take some rows by their bits, since not every type can be indexed."""
    bits = values.view(SIGNED[values.itemsize])
    found = native(bits)[native(places.to(values.device))]
    return in_torch(found).view(values.dtype)


def readable(values: Tensor) -> Native:
    """Return the user's values natively. NumPy lacks bfloat16, and is slow with float16."""
    narrow = values.is_cpu and values.is_floating_point() and values.itemsize < 4
    return native(values.float() if narrow else values)


def quietly(function: Function) -> Function:
    """Let NumPy's overflows and NaNs pass without a warning, as torch's do. Checks find them."""
    return np.errstate(all="ignore")(function)
