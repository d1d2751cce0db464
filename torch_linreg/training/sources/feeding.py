"""Move a batch beside the model, changed as little as the model allows."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...errors import InputError
from ...support.compat import tree_map
from ...support.tensors import Batch, as_tensor

Pair: TypeAlias = tuple[Any, Any]  # X and y as they were given: tensors, or containers of them


@dataclass(frozen=True)
class Feed:
    device: torch.device
    floats: torch.dtype  # the model's type
    whole: torch.dtype | None = None  # what whole numbers in X become, if they must change
    column: bool = False  # whether a flat X becomes one column
    masks: bool = False  # whether a y of booleans stays so

    def __call__(self, X: Any, y: Any, copy: bool = False) -> Batch:
        features = self._moved(X, self.whole, copy)
        if self.column and features.ndim == 1:
            features = features[:, None]
        is_mask = self.masks and getattr(y, "dtype", None) == torch.bool
        return Batch(features, self._moved(y, None if is_mask else torch.int64, copy))

    def _moved(self, value: Any, whole: torch.dtype | None, copy: bool) -> Any:
        if isinstance(value, Tensor):
            given = value.dtype
            dtype = self.floats if given.is_floating_point else whole or given
            if dtype != given and not given.is_complex:  # first, as the device may lack the type
                value = value.to(dtype)
                copy = False
            value = value.detach() if value.requires_grad else value
            # Autograd refuses to save a tensor that was made in inference mode.
            return value.to(self.device, copy=copy or value.is_inference())
        if hasattr(value, "to"):  # such as a PackedSequence, which knows what must stay behind
            return value.to(self.device)
        return each_inside(value, lambda item: self._moved(item, None, copy))


def as_pair(batch: Any) -> Pair:
    """With a tensor in place of each array."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise InputError(
            f"Each batch must be a pair (X, y), but one is a {type(batch).__name__}{size}. Give y "
            "beside X. For several inputs, make X a tuple or a dict, which the model gets whole."
        )
    X = _with_tensors(batch[0], "X")
    y = _with_tensors(batch[1], "y")
    if is_number(y):
        raise InputError(
            "A batch's y is a single value, so this source gives rows and not batches. Wrap it in "
            "a DataLoader with a batch_size."
        )
    return X, y


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _with_tensors(value: Any, name: str) -> Any:
    if isinstance(value, Tensor) or hasattr(value, "to"):
        return value
    if hasattr(value, "__array__") or _holds_numbers(value):
        return as_tensor(value, name)
    return each_inside(value, lambda item: _with_tensors(item, name))


def _holds_numbers(value: Any) -> bool:
    filled = isinstance(value, list) and len(value) > 0
    return filled and (isinstance(value[0], numbers.Real) or _holds_numbers(value[0]))


def each_inside(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same dict, list or tuple of changed items. Anything else, such as text, is left alone."""
    return tree_map(
        lambda item: item if item is value else change(item),
        value,
        is_leaf=lambda item: item is not value,
    )
