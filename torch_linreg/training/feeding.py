"""Convert a batch to the model's device and type, changing it as little as the model allows."""

import copy
import numbers
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..errors import REFUSALS, InputError, plain_memory_errors
from ..model import LinearModel
from ..support.compat import tree_leaves, tree_map
from ..support.devices import has_float64
from ..support.matching import require_one_number
from ..support.tensors import Batch, as_tensor
from .scoring import LESS_MEMORY, DomainCheck, SoftmaxCheck, cannot_take, cost_of_prediction
from .state import batch_norms, evaluating, is_lazy, is_least_squares, random_state_restored

Pair: TypeAlias = tuple[Any, Any]  # X and y as they were given: tensors, or containers of them


@dataclass(frozen=True)
class Feed:
    """A feed is one way of converting batches for a model."""

    device: torch.device
    floats: torch.dtype  # the model's type
    integers: torch.dtype | None = None  # what whole numbers in X become, if they must change
    column: bool = False  # whether a flat X becomes one column
    masks: bool = False  # whether a y of booleans stays so

    def __call__(self, X: Any, y: Any, copy: bool = False) -> Batch:
        features = self._moved(X, self.integers, copy)
        if self.column and features.ndim == 1:
            features = features[:, None]
        is_mask = self.masks and getattr(y, "dtype", None) == torch.bool
        return Batch(features, self._moved(y, None if is_mask else torch.int64, copy))

    def _moved(self, value: Any, integers: torch.dtype | None, copy: bool) -> Any:
        if isinstance(value, Tensor):
            given = value.dtype
            dtype = self.floats if given.is_floating_point else integers or given
            if dtype != given and not given.is_complex:  # first, as the device may lack the type
                value = value.to(dtype)
                copy = False
            value = value.detach() if value.requires_grad else value
            # Autograd refuses to save a tensor that was made in inference mode.
            return value.to(self.device, copy=copy or value.is_inference())
        if hasattr(value, "to"):  # such as a PackedSequence, which knows what must stay behind
            return value.to(self.device)
        return _map_items(value, lambda item: self._moved(item, None, copy))


# Choosing a feed, by trials on the first batch


def feed_for(model: nn.Module, cost: Cost, first: Pair | None, arrays: bool) -> Feed:
    """Return the first feed with which the model and the cost can take the first batch."""
    if first is None:  # this rank has no rows
        return next(_feeds(model, torch.empty(0), arrays))
    refusals = []
    feeds = list(_feeds(model, first[0], arrays))
    if getattr(first[1], "dtype", None) == torch.bool:  # a mask if the cost takes one, or classes
        feeds = [replace(feed, masks=masks) for feed in feeds for masks in (True, False)]
    for feed in feeds:
        trial = _lazy_copy(model) if is_lazy(model) else model
        batch = feed(*first, copy=not is_least_squares(model, cost))
        try:
            with (
                plain_memory_errors(LESS_MEMORY),
                random_state_restored(feed.device),
                evaluating(trial),
            ):
                prediction = trial(batch.X)
                if arrays and batch.X.ndim == 1 and len(tree_leaves(prediction)[0]) != len(batch.X):
                    raise ValueError("the model took the rows for one row's columns")
                with SoftmaxCheck(prediction, batch.y):
                    found = cost_of_prediction(DomainCheck(cost), prediction, batch.y)
        except REFUSALS as error:
            refusals.append((batch, error))
        else:
            require_one_number(found)
            return feed
    raise cannot_take(refusals) from refusals[0][1]


def _feeds(model: nn.Module, X: Any, arrays: bool) -> Iterator[Feed]:
    """Yield the feeds to try, the likeliest first.

    Floats go first in the model's type, and whole numbers as they are. An array's go first as
    int64, which holds any value that its own type would wrap round.
    """
    like = next(model.parameters())
    device = like.device
    dtype = like.dtype
    if not isinstance(X, Tensor):
        yield Feed(device, dtype)
        return
    if isinstance(model, LinearModel) or type(model) is nn.Linear:
        yield Feed(device, dtype, integers=dtype, column=True)
        return
    integer_types = (torch.int64, dtype, None) if arrays else (None, torch.int64, dtype)
    types = [(dtype, integers) for integers in integer_types]
    columns = [False, True] if X.ndim == 1 else [False]
    if X.is_floating_point():
        types = [(dtype, dtype), (X.dtype if has_float64(device) else dtype, dtype)]
        if arrays:
            columns.reverse()
    for (floats, integers), column in product(dict.fromkeys(types), columns):
        yield Feed(device, floats, integers, column)


def _lazy_copy(model: nn.Module) -> nn.Module:
    """Copy a lazy model, which keeps the size of the first input it sees, even one it refuses."""
    blanks = {  # torch cannot copy them, so the trial gets new ones
        id(buffer): cast(Any, nn.UninitializedBuffer)(device=buffer.device, dtype=buffer.dtype)
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    return copy.deepcopy(model, blanks)


def needs_two_rows(model: nn.Module, feed: Feed, first: Pair) -> bool:
    """Tell whether a BatchNorm in training would find just one number per channel in a lone row."""
    layers = batch_norms(model)
    shapes: list[torch.Size] = []

    def note_shape(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        shapes.append(output.shape)

    with ExitStack() as hooks, evaluating(model):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note_shape))
        if layers:
            model(feed(*first, copy=True).X)
    return any(shape.numel() == shape[1] * len(tree_leaves(first[1])[0]) for shape in shapes)


# Batches as a source gives them


def as_pair(batch: Any) -> Pair:
    """Return a batch as (X, y), with a tensor in place of each array."""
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
    return _map_items(value, lambda item: _with_tensors(item, name))


def _holds_numbers(value: Any) -> bool:
    filled = isinstance(value, list) and len(value) > 0
    return filled and (isinstance(value[0], numbers.Real) or _holds_numbers(value[0]))


def _map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change each item of a dict, list or tuple. Anything else, such as text, is left alone."""
    return tree_map(
        lambda item: item if item is value else change(item),
        value,
        is_leaf=lambda item: item is not value,
    )
