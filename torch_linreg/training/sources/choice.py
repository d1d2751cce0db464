"""Tell arrays, a Dataset and a source of batches apart."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...errors import InputError
from ...support.ranks import Ranks
from ...support.tensors import column_names, paired_rows, require_finite
from .contents import Contents, contents_of
from .feeding import is_number
from .indexed import FromDataset, InMemory
from .loader import Loader
from .protocol import Supply


class CheckedData(NamedTuple):
    """Data that has been checked as far as it can be without reading a source."""

    kind: str
    X: Any
    y: Any = None
    names: list[str] | None = None  # of X's columns

    @property
    def size(self) -> float:
        return self.X.numel() if self.kind == "arrays" else math.inf

    def contents(self, device: torch.device) -> Contents | None:
        """Of a source, which this may read, so ask before its supply has begun to."""
        if self.kind == "arrays":
            return None
        return contents_of(self.X, self.kind == "dataset", device)

    def supply(
        self, batch_size: int | None, seed: int, device: torch.device, ranks: Ranks
    ) -> Supply:
        if self.kind == "arrays":
            return InMemory(self.X, self.y, batch_size, seed, ranks)
        if self.kind == "dataset":
            return FromDataset(self.X, batch_size, seed, ranks)
        return Loader(self.X, device, ranks)


def checked_data(X: Any, y: Any, batch_size: int | None, ranks: Ranks) -> CheckedData:
    """An IterableDataset gives rows if there is a `batch_size`, and otherwise batches."""
    kind = _kind(X, y)
    ranks.require_same(**{"kinds of data": kind})
    if kind == "arrays":
        features, target = paired_rows(X, y, may_be_empty=ranks.group is not None)
        require_finite(features, "X", column_names(X))
        require_finite(target, "y", column_names(y))
        return CheckedData(kind, features, target, column_names(X))
    if kind == "dataset" or batch_size is None:
        return CheckedData(kind, X)
    if not isinstance(X, IterableDataset):
        raise InputError(
            f"A {type(X).__name__} is taken to give whole batches, so batch_size has no use. Leave "
            "it out. If it holds single rows, wrap it in a DataLoader with that batch_size."
        )
    return CheckedData(kind, DataLoader(X, math.ceil(batch_size / ranks.size)))


def as_x_and_y(data: Any) -> tuple[Any, Any]:
    """(X, y) as it is, and (source, None) for a source. A list of two batches is a source."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return data, None
    last = data[1]
    is_batch = isinstance(last, tuple | list) and len(last) == 2 and not is_number(last[1])
    return (data, None) if is_batch else (data[0], last)


def _kind(X: Any, y: Any) -> str:
    if y is not None and isinstance(X, Dataset | DataLoader | Iterator):
        raise InputError(f"A {type(X).__name__} gives its own targets. Leave y out.")
    if y is not None and isinstance(X, Mapping):
        raise InputError("X is a dict, and not one array. Pass it in a list of batches: [(X, y)].")
    if y is not None:
        return "arrays"
    if isinstance(X, Iterator) and not inspect.isfunction(type(X).__iter__):
        raise InputError(
            f"A {type(X).__name__} can be read only once, but every epoch reads the data afresh. "
            "Pass a list of its batches, or an object whose __iter__ makes a new one."
        )
    gives_rows = isinstance(X, Dataset) or not isinstance(X, Iterable)
    if gives_rows and isinstance(X, Sized) and not isinstance(X, IterableDataset):
        return "dataset"
    if not isinstance(X, Iterable) or isinstance(X, str | Mapping) or hasattr(X, "__array__"):
        raise InputError(
            f"There is no y for this {type(X).__name__}. Pass X and y, a Dataset with a length, or "
            "a source of (X, y) batches such as a DataLoader."
        )
    return "batches"
