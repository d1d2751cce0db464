"""See what a function does, one of torch's operations at a time."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .variables import epsilon

CAST = torch.ops.aten._to_copy.default
# torch stops resolving these under a dispatch mode, and then pinv of a complex matrix is wrong.
LAZY_TENSORS = (
    DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative).add(DispatchKey.ZeroTensor)
)


Proceed: TypeAlias = Callable[..., Any]
Interceptor: TypeAlias = Callable[..., Any]  # of (proceed, operation, *its arguments)


class Intercepting(TorchDispatchMode):
    """Passes each operation of this thread, and of its backward passes, through interceptors."""

    supports_higher_order_operators = True

    def __init__(self, interceptors: Sequence[Interceptor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.interceptors = interceptors

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take seconds to import its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        proceed, caller = func, sys._getframe().f_back
        by_the_engine = not caller or "run_backward" in caller.f_code.co_name
        # autograd casts a gradient to its tensor's type, and insists on the result.
        if isinstance(func, OpOverload) and not (by_the_engine and func is CAST):
            for interceptor in self.interceptors:
                proceed = partial(interceptor, proceed, func)
        included = torch._C._dispatch_tls_local_include_set()
        excluded = torch._C._dispatch_tls_local_exclude_set() - LAZY_TENSORS
        with torch._C._ForceDispatchKeyGuard(included, excluded):
            return proceed(*args, **kwargs or {})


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
        # batch_norm updates its statistics unannounced.
        written = given[1:] if "batch_norm" in func.__name__ else _written(func, args, kwargs)
        self.overwritten += [(x, x.clone()) for x in written if _storage(x) not in self.new_storage]
        if generator := kwargs.get("generator"):
            self.generators.setdefault(generator, generator.get_state())
        result = proceed(*args, **kwargs)
        made = tensors_in([result])
        if not func.is_view and not func._schema.is_mutable:
            self.new_storage.update(map(_storage, made))
        self.epsilon = max([self.epsilon, *(epsilon(x.dtype) for x in given + made)])
        in_a_function = not torch._C._is_fwd_grad_enabled()  # which no_grad leaves on
        self.custom |= in_a_function or func.namespace != "aten"
        tracked = torch.is_grad_enabled() and func is not torch.ops.aten.detach.default
        if in_a_function or any(self.is_marked(x) or (tracked and x.requires_grad) for x in given):
            self.recorded.update((id(x), x) for x in made)
        return result

    def is_marked(self, tensor: Tensor) -> bool:
        """Whether an operation declared it non-differentiable, as opposed to its being detached."""
        return not tensor.requires_grad and id(tensor) in self.recorded


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    formal = func._schema.arguments
    named = {argument.name: value for argument, value in zip(formal, args, strict=False)} | kwargs
    return tensors_in(named.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)
