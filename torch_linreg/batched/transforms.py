"""What lets `solve` run under autocast, `torch.compile`, `torch.vmap` and `torch.func.grad`.

The search for a minimum branches on values, which no transform allows. So it runs inside an
autograd.Function, where tensors are plain. The transforms see only a Function's arguments, and so
the tensors that a cost closes over must become arguments too. A `Tape` finds them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from ..errors import plain_memory_errors
from ..support.compat import is_transformed, is_vectorised, tree_leaves, tree_map, tree_map_only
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
    if is_transformed(values) or is_vectorised(values):
        return True
    is_recorded = values.requires_grad and torch.is_grad_enabled()
    return is_recorded or forward_ad.unpack_dual(values).tangent is not None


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


# What a function does, and the tensors that it closes over


@dataclass(frozen=True)
class _Place:
    """This stands for a tensor on a tape, by the order in which they appeared."""

    at: int


class Tape(TorchFunctionMode):
    """This context records torch's operations on some inputs, to be replayed on others."""

    def __init__(self, *inputs: Tensor) -> None:
        super().__init__()
        self.tensors = list(inputs)  # which also keeps their ids from being used again
        self.places = {id(tensor): _Place(at) for at, tensor in enumerate(inputs)}
        self.operations: list[tuple[Callable[..., Any], Any]] = []
        self.closed_over: dict[int, Tensor] = {}  # those that are no input and no result, by id

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = tree_map_only(Tensor, self.place_of, (args, kwargs or {}))
        found = func(*args, **kwargs or {})
        results = _tensors_in(found)
        if results or func is Tensor.__setitem__:
            self.operations.append((func, arguments))
        for tensor in results:
            self.places[id(tensor)] = _Place(len(self.tensors))
            self.tensors.append(tensor)
        return found

    def place_of(self, tensor: Tensor) -> _Place | Tensor:
        if id(tensor) not in self.places:
            return self.closed_over.setdefault(id(tensor), tensor)
        return self.places[id(tensor)]

    def replay(self, result: Tensor, *inputs: Tensor) -> Tensor:
        """Return what one of the recorded tensors is for these inputs."""
        tensors = list(inputs)

        def at(place: _Place) -> Tensor:
            return tensors[place.at]

        for func, arguments in self.operations:
            args, kwargs = tree_map_only(_Place, at, arguments)
            tensors.extend(_tensors_in(func(*args, **kwargs)))
        return at(self.places[id(result)])


def _tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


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
