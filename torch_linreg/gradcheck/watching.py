"""See what a function does, one of torch's operations at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..support.compat import (
    CAST,
    DispatchMode,
    in_a_function,
    is_mutating,
    storage_id,
    written_arguments,
)
from .variables import epsilon

Proceed: TypeAlias = Callable[..., Any]
Interceptor: TypeAlias = Callable[..., Any]  # of (proceed, operation, *its arguments)


class Intercepting(DispatchMode):
    """Passes each operation of this thread, and of its backward passes, through interceptors."""

    def __init__(self, interceptors: Sequence[Interceptor]) -> None:
        super().__init__()
        self.interceptors = interceptors

    def dispatch(self, func: Any, by_the_engine: bool) -> Proceed:
        proceed: Proceed = func
        # autograd casts a gradient to its tensor's type, and insists on the result.
        if not (by_the_engine and func is CAST):
            for interceptor in self.interceptors:
                proceed = partial(interceptor, proceed, func)
        return proceed


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Those of an operation's arguments or results, which nest no deeper than a list."""
    parts = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [x for part in parts for x in part if isinstance(x, Tensor)]


class Watch:
    """Takes notes, and changes nothing."""

    def __init__(self) -> None:
        self.epsilon = 0.0  # of the coarsest type in use
        self.custom = False  # whether an autograd.Function or an operator from outside torch ran
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # older tensors, and their values before
        self.recorded: dict[int, Tensor] = {}  # results that autograd saw being made, by their id
        self.generators: dict[torch.Generator, Tensor] = {}  # and their states before
        self.new_storage: set[int] = set()

    def __call__(self, proceed: Proceed, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = tensors_in([*args, *kwargs.values()])
        written = tensors_in(written_arguments(func, args, kwargs))
        if "batch_norm" in func.__name__:  # it updates its statistics unannounced
            written = given[1:]
        self.overwritten += [
            (x, x.clone()) for x in written if storage_id(x) not in self.new_storage
        ]
        if generator := kwargs.get("generator"):
            self.generators.setdefault(generator, generator.get_state())
        result = proceed(*args, **kwargs)
        made = tensors_in([result])
        if not func.is_view and not is_mutating(func):
            self.new_storage.update(map(storage_id, made))
        self.epsilon = max([self.epsilon, *(epsilon(x.dtype) for x in given + made)])
        hidden = in_a_function()  # from autograd
        self.custom |= hidden or func.namespace != "aten"
        tracked = torch.is_grad_enabled() and func is not torch.ops.aten.detach.default
        if hidden or any(self.is_marked(x) or (tracked and x.requires_grad) for x in given):
            self.recorded.update((id(x), x) for x in made)
        return result

    def is_marked(self, tensor: Tensor) -> bool:
        """Whether an operation declared it non-differentiable, as opposed to its being detached."""
        return not tensor.requires_grad and id(tensor) in self.recorded
