"""Changes to torch's operations that make a function fit for numerical differences."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..support.compat import ASSERTION, CAST, is_mutating, tree_map_only
from .variables import epsilon, wider
from .watching import Proceed, tensors_in

Correction: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of an operation's input and result

aten = torch.ops.aten
ROUNDING = ("round", "floor", "ceil", "trunc", "floor_divide")
CHECKS_ITS_VALUES = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson", ASSERTION)


class Widen:
    """Widens what a function closes over, creates or casts. torch's default type is untouched."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.needed = False

    def __call__(self, proceed: Proceed, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        shares_memory = func.is_view or is_mutating(func)
        if shares_memory and func is not aten.lift_fresh.default:
            return proceed(*args, **kwargs)
        result = proceed(*map(self.widen, args), **{k: self.widen(v) for k, v in kwargs.items()})
        return self.widen(result)

    def widen(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self.widen, value))
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not isinstance(dtype, torch.dtype) or (wide := wider(dtype, self.width)) == dtype:
            return value
        self.needed = True
        return value.to(wide) if isinstance(value, Tensor) else wide


class Hold:
    """Holds still, as a first call left it, what torch's gradients take as constant by design.

    That is a rounded number, unless it is at a jump, an embedding's padding, and the change that
    `max_norm` makes to an embedding.
    """

    def __init__(self) -> None:
        # For each such operation of the first call: its result's shape, and how to correct it.
        self.corrections: list[tuple[Any, torch.Size, Correction]] = []
        self.recording = True
        self.position = 0  # how many of those this call has passed

    @property
    def needed(self) -> bool:
        return bool(self.corrections)

    def __call__(self, proceed: Proceed, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        pads = func is aten.embedding.default and len(args) > 2 and args[2:4] != (-1, False)
        renorms = func is aten.embedding_renorm_.default
        if not (pads or renorms or _rounds(func, args, kwargs)):
            return proceed(*args, **kwargs)
        given = args[0].clone() if is_mutating(func) else args[0]
        result = proceed(*args, **kwargs)
        if not self.recording:
            self.position += 1
            for operation, shape, correct in self.corrections[self.position - 1 : self.position]:
                if operation is func and shape == result.shape:
                    result.copy_(correct(given, result))
        elif renorms:
            self.corrections.append((func, result.shape, partial(_shifted, result - given)))
        else:
            share = (
                _embedding_share(*args[1:4]) if pads else _at_a_jump(func, given, args[1:], kwargs)
            )
            self.corrections.append((func, result.shape, partial(_damped, result.clone(), share)))
        return result


def _shifted(shift: Tensor, given: Tensor, _: Tensor) -> Tensor:
    return given + shift


def _damped(first: Tensor, share: Tensor, _: Tensor, result: Tensor) -> Tensor:
    """With only this share of its change since the first call."""
    return torch.where(result == first, first, first + share * (result - first))


def _name(func: Any) -> str:
    """The same for an operation in place."""
    return str(func.overloadpacket.__name__).removesuffix("_")


def _rounds(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    to_whole = func is CAST and kwargs.get("dtype") in (torch.int32, torch.int64)
    rounds = to_whole or _name(func) in ROUNDING or kwargs.get("rounding_mode")
    return bool(rounds) and args[0].is_floating_point() and args[0].layout == torch.strided


def _at_a_jump(func: Any, x: Tensor, rest: Any, kwargs: dict[str, Any]) -> Tensor:
    reach = 4 * epsilon(x.dtype) * x.abs() + torch.finfo(x.dtype).tiny ** 0.5
    below, above = (func(x + side * reach, *rest, **kwargs).clone() for side in (-1, 1))
    return torch.ne(below, above)


def _embedding_share(indices: Tensor, padding: int, by_frequency: bool = False) -> Tensor:
    share = indices != padding
    if by_frequency:
        share = share.double() / indices.flatten().bincount()[indices]
    return share[..., None]


class OutsideDomainError(ArithmeticError):
    """The host refused an operation that would have tripped an assertion on a GPU."""


class Rehearse:
    """Tries on the host first whatever a GPU guards by an assertion, which would end the process.

    That is each operation that takes indices, and the few that check their values.
    """

    def __init__(self) -> None:
        self.safe: set[int] = set()

    def __call__(self, proceed: Proceed, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [x for x in tensors_in([*args, *kwargs.values()]) if x.layout == torch.strided]
        indices = [x for x in given if x.dtype in (torch.int32, torch.int64)]
        if _name(func) in CHECKS_ITS_VALUES:
            _try_on_the_host(func, args, kwargs)
        elif indices and len(given) > 1 and func.namespace == "aten":
            contents = (x.cpu().numpy().tobytes() for x in indices)
            if (key := hash((func, *(x.shape for x in given), *contents))) not in self.safe:
                _try_on_the_host(func, args, kwargs)
                self.safe.add(key)
        return proceed(*args, **kwargs)


def _try_on_the_host(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    args, kwargs = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (args, kwargs))
    kwargs = {name: value for name, value in kwargs.items() if name not in ("generator", "device")}
    try:
        with torch.random.fork_rng([]), suppress(NotImplementedError):
            func(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise OutsideDomainError(str(error)) from None
