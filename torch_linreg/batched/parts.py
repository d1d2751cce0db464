"""Take a batch a few problems at a time, so that X is never copied for all of them.

The parts are views. What is made of one stays small, and on a CPU stays in the cache.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ..support.compat import is_transformed, is_vectorised, tree_leaves, tree_map
from ..support.limits import LIMITS
from .problems import Problems, leading_shape

Found = TypeVar("Found")
Span: TypeAlias = tuple[slice, ...]  # one for each leading axis

ROW_COPIES = 10  # of each output, that differentiating a cost makes


def a_few_at_a_time(find: Callable[[Problems], Found], problems: Problems, numbers: int) -> Found:
    """Return what `find` gives for all the problems, if it takes so many numbers for each."""
    shape = problems.shape
    whole = None
    for span in _spans(shape, numbers, problems.X):
        found = find(Problems.of(*(_part(each, span) for each in problems.tensors)))
        whole = whole or tree_map(lambda each: each.new_empty(shape + each.shape[-2:]), found)
        for destination, each in zip(tree_leaves(whole), tree_leaves(found), strict=True):
            destination[span] = each
    return cast(Found, whole)


def gradients(
    total: Callable[..., Tensor],
    theta: Tensor,
    u: Tensor,
    data: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Any]:
    """Differentiate `total(θ, u, *data)`, a sum over the problems, by each tensor that is wanted.

    The others get None. A gradient that may itself be differentiated is taken all at once.
    """
    places = [at for at, is_wanted in enumerate(wanted) if is_wanted]
    by_wanted = torch.func.grad(total, tuple(2 + at for at in places))
    given = theta, u, *data
    rows = max(each.shape[-2] for each in data)
    numbers = rows * (theta.shape[-1] + ROW_COPIES * theta.shape[-2])
    spans = _spans(leading_shape(given), numbers, u)
    is_plain = not (torch.is_grad_enabled() or is_transformed(u) or is_vectorised(u))
    if len(spans) == 1 or not is_plain:
        found = by_wanted(*given)
    else:
        found = [_zeros_like(data[at]) for at in places]
        for span in spans:
            parts = by_wanted(*(_part(each, span) for each in given))
            for whole, part in zip(found, parts, strict=True):
                _part(whole, span).add_(part)
    by_place = dict(zip(places, found, strict=True))
    return [by_place.get(at) for at in range(len(data))]


def _spans(shape: Sequence[int], numbers: int, beside: Tensor) -> list[Span]:
    limit = LIMITS.solved_at_once if beside.is_cpu else 4 * LIMITS.gpu_batch
    each: list[list[slice]] = []
    for size in reversed(shape):
        step = max(limit // numbers, 1)
        each.insert(0, [slice(start, start + step) for start in range(0, size, step)])
        numbers *= size
    return list(product(*each))


def _part(values: Tensor, span: Span) -> Tensor:
    """An axis that broadcasts stays as it is."""
    pairs = zip(span, values.shape[:-2], strict=True)
    return values[tuple(at if size > 1 else slice(None) for at, size in pairs)]


def _zeros_like(values: Tensor) -> Tensor:
    """NumPy asks for huge pages. Without them, page faults are half of the backward pass."""
    if not (values.is_cpu and values.numel()):
        return values.new_zeros(values.shape)
    memory = torch.from_numpy(np.zeros(values.numel() * values.itemsize, np.uint8))
    return memory.view(values.dtype).view(values.shape)
