"""Try the first batch on the model, to learn how to feed it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...costs import Cost
from ...errors import REFUSALS, plain_memory_errors
from ...model import LinearModel
from ...support.compat import tree_leaves
from ...support.devices import has_float64
from ..modes import batch_norms, evaluating, is_lazy, is_least_squares
from ..randomness import draws_undone
from ..refusals import LESS_MEMORY, cannot_take, require_one_number
from ..scoring import cost_of_prediction
from ..targets import DomainCheck, SoftmaxCheck
from .feeding import Feed, Pair


def feed_for(model: nn.Module, cost: Cost, first: Pair | None, arrays: bool) -> Feed:
    """The first way of giving these rows that the model and the cost can take."""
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
            with plain_memory_errors(LESS_MEMORY), draws_undone(feed.device), evaluating(trial):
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


def _lazy_copy(model: nn.Module) -> nn.Module:
    """A lazy layer keeps the size of the first input that it sees, even one that it refuses."""
    blanks = {  # torch cannot copy them, so the trial gets new ones
        id(buffer): cast(Any, nn.UninitializedBuffer)(device=buffer.device, dtype=buffer.dtype)
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    return copy.deepcopy(model, blanks)


def _feeds(model: nn.Module, X: Any, arrays: bool) -> Iterator[Feed]:
    """Floats go first in the model's type, and whole numbers as they are.

    An array's go first as int64, which holds any value that its own type would wrap round.
    """
    like = next(model.parameters())
    device = like.device
    dtype = like.dtype
    if not isinstance(X, Tensor):
        yield Feed(device, dtype)
        return
    if isinstance(model, LinearModel) or type(model) is nn.Linear:
        yield Feed(device, dtype, whole=dtype, column=True)
        return
    wholes = (torch.int64, dtype, None) if arrays else (None, torch.int64, dtype)
    types = [(dtype, whole) for whole in wholes]
    columns = [False, True] if X.ndim == 1 else [False]
    if X.is_floating_point():
        types = [(dtype, dtype), (X.dtype if has_float64(device) else dtype, dtype)]
        columns = columns[::-1] if arrays else columns
    for (floats, whole), column in product(dict.fromkeys(types), columns):
        yield Feed(device, floats, whole, column)


def needs_two_rows(model: nn.Module, feed: Feed, first: Pair) -> bool:
    """Whether a BatchNorm in training would find just one number per channel in a lone row."""
    layers = batch_norms(model)
    shapes: list[torch.Size] = []
    with ExitStack() as hooks, evaluating(model):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *io: shapes.append(io[2].shape)))
        if layers:
            model(feed(*first, copy=True).X)
    return any(shape.numel() == shape[1] * len(tree_leaves(first[1])[0]) for shape in shapes)
