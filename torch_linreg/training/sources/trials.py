"""Try the first batch on the model, to learn how to feed it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from ...costs import Cost
from ...errors import plain_memory_errors
from ...model import LinearModel
from ..modes import evaluating, is_lazy
from ..randomness import draws_undone
from ..scoring import LESS_MEMORY, REFUSALS, cannot_take, cost_of_prediction, require_one_number
from .feeding import Feed, Pair


def feed_for(model: nn.Module, cost: Cost, first: Pair | None, arrays: bool) -> Feed:
    """The first way of giving these rows that the model and the cost can take."""
    feeds, refusals = list(_feeds(model, first and first[0], arrays)), []
    if first is None:
        return feeds[0]
    for feed in feeds:
        # A lazy layer keeps the size of the first input that it sees, even one that it refuses.
        trial = copy.deepcopy(model) if is_lazy(model) else model
        batch = feed(*first, copy=True)
        try:
            with plain_memory_errors(LESS_MEMORY), draws_undone(feed.device), evaluating(trial):
                prediction = trial(batch.X)
                if arrays and batch.X.ndim == 1 and len(tree_leaves(prediction)[0]) != len(batch.X):
                    raise ValueError("the model took the rows for one row's columns")
                found = cost_of_prediction(cost, prediction, batch.y)
        except REFUSALS as error:
            refusals.append((batch, error))
        else:
            require_one_number(found)
            return feed
    raise cannot_take(refusals) from refusals[0][1]


def _feeds(model: nn.Module, X: Any, arrays: bool) -> Iterator[Feed]:
    """As given first. Then whole numbers as indices, then as floats, and a flat X as a column."""
    like = next(model.parameters())
    if isinstance(model, LinearModel | nn.Linear) and isinstance(X, Tensor | None):
        yield Feed(like.device, like.dtype, like.dtype, column=True)
        return
    kinds: list[torch.dtype | None] = [None]
    columns = [False]
    if isinstance(X, Tensor) and not X.is_floating_point() and not X.is_complex():
        kinds = list(dict.fromkeys([X.dtype, torch.int64, like.dtype]))
    if isinstance(X, Tensor) and X.ndim == 1:
        columns = [True, False] if arrays and X.is_floating_point() else [False, True]
    for whole, column in product(kinds, columns):
        yield Feed(like.device, like.dtype, whole, column)


def needs_two_rows(model: nn.Module, feed: Feed, first: Pair) -> bool:
    """Whether a BatchNorm in training would find just one number per channel in a lone row."""
    layers = [part for part in model.modules() if isinstance(part, _BatchNorm) and part.training]
    shapes: list[torch.Size] = []
    with ExitStack() as hooks, evaluating(model):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *io: shapes.append(io[2].shape)))
        if layers:
            model(feed(*first, copy=True).X)
    return any(shape.numel() == shape[1] * len(tree_leaves(first[1])[0]) for shape in shapes)
