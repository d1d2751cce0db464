"""What lets `solve` run under autocast, `torch.compile`, `torch.vmap` and the rest of `torch.func`.

The search for a minimum branches on values, which no transform allows. So it runs inside an
autograd.Function, where tensors are plain. The transforms see only a Function's arguments, and so
the tensors that a cost closes over must become arguments too.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from ..errors import REFUSALS, plain_memory_errors
from ..support.compat import is_transformed, tree_leaves, tree_map, tree_map_only
from ..support.devices import autograd_on, without_autocast
from ..support.tensors import Function

Found = TypeVar("Found")


def as_a_layer(function: Function) -> Function:
    """Run a function of X with autocast off, and outside the graph that the compiler traces."""

    @wraps(function)
    def layer(X: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(layer)(X, *args, **kwargs)
        beside = X if isinstance(X, Tensor) else torch.empty(0)
        with without_autocast(beside), plain_memory_errors("fewer problems, rows or columns"):
            return function(X, *args, **kwargs)

    return cast(Function, layer)


def is_tracked(values: Tensor) -> bool:
    """Tell whether a derivative by these values may be asked for, in any mode."""
    if is_transformed(values) or (values.requires_grad and torch.is_grad_enabled()):
        return True
    return forward_ad.unpack_dual(values).tangent is not None


class OverLeadingAxes(torch.autograd.Function):
    """The arguments are a function and tensors, to which vmap's axis is one more leading axis."""

    apply: ClassVar[Callable[..., Any]]

    @classmethod
    def vmap(cls, info: Any, axes: Any, function: Any, *tensors: Tensor) -> tuple[Any, Any]:
        pairs = zip(tensors, axes[1:], strict=True)
        led = [each[None] if axis is None else each.movedim(axis, 0) for each, axis in pairs]
        found = cls.apply(function, *led)
        found = tree_map_only(Tensor, lambda t: t.expand(info.batch_size, *t.shape[1:]), found)
        return found, tree_map(lambda leaf: 0 if isinstance(leaf, Tensor) else None, found)


class _Untransformed(OverLeadingAxes):
    @staticmethod
    def forward(function: Callable[..., Any], *tensors: Tensor) -> Any:
        with autograd_on():
            return (function(*(tensor.detach() for tensor in tensors)),)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is no derivative to prepare for."""


def on_plain_tensors(function: Callable[..., Found], *tensors: Tensor) -> Found:
    """Call a function that may read its tensors' values. What it returns has no derivative."""
    (found,) = _Untransformed.apply(function, *(tensor.detach() for tensor in tensors))
    return cast(Found, found)


# The tensors that a function closes over


class _Watching(TorchFunctionMode):
    """This notes each tensor that an operation takes, and that no earlier one made."""

    def __init__(self, *given: Tensor) -> None:
        super().__init__()
        self.seen = {id(tensor): tensor for tensor in given}
        self.held: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.held += self._new((args, kwargs))
        found = func(*args, **kwargs or {})
        self._new(found)
        return found

    def _new(self, nest: Any) -> list[Tensor]:
        tensors = {id(leaf): leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)}
        new = [tensor for key, tensor in tensors.items() if key not in self.seen]
        self.seen |= tensors
        return new


def closed_over(function: Callable[..., Any], trials: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Return the other tensors that a function uses when it is tried on these arguments."""
    watching = _Watching(*tree_leaves(trials))
    with watching:
        for arguments in trials:
            with suppress(*REFUSALS):
                function(*arguments)
    return watching.held


class Replacing(TorchFunctionMode):
    """In this context, every operation takes the new tensors in place of the old."""

    def __init__(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        super().__init__()
        self.new = {id(tensor): other for tensor, other in zip(old, new, strict=True)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda t: self.new.get(id(t), t), (args, kwargs or {}))
        return func(*args, **kwargs)
