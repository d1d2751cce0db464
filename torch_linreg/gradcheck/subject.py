"""Run the user's function in float64, on copies, and leave no trace."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr

from ..errors import InputError
from ..support.devices import autograd_on
from ..support.tensors import as_tensor
from .layouts import Layout, laid_out_like

Function: TypeAlias = Callable[..., Any]


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if _is_narrow(tensor) else tensor


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _hides_a_tensor(leaf: Any, depth: int = 4) -> bool:
    """A module's parameters are for check_module. Any other object's would be skipped unseen."""
    if isinstance(leaf, torch.nn.ParameterList | torch.nn.ParameterDict):
        return any(map(_needs_grad, leaf.parameters()))
    if isinstance(leaf, Tensor | ModuleType) or callable(leaf) or not depth:
        return False
    held = list(getattr(leaf, "__dict__", {}).values())
    held += [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())]
    if isinstance(leaf, Mapping | list | tuple | set):  # of a kind that torch does not open
        held += leaf.values() if isinstance(leaf, Mapping) else leaf
    return any(_needs_grad(x) or _hides_a_tensor(x, depth - 1) for x in pytree.tree_leaves(held))


class Watch(TorchDispatchMode):
    """Widens the float32 tensors that a function closes over, and notes what else it does."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.widened = False
        self.narrowed: list[Tensor] = []  # float64 values that it cast down
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # with their earlier values

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take seconds to import its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, _tensors((args, kwargs))
        wide, in_place = [t for t in given if t.dtype == torch.float64], func._schema.is_mutable
        if in_place or "batch_norm" in func.__name__:  # which updates its statistics unannounced
            targets = given[:1] if in_place else given
            self.overwritten += [(target, target.clone()) for target in targets]
        if wide and any(map(_is_narrow, given)) and not in_place:
            self.widened = True
            args, kwargs = pytree.tree_map_only(Tensor, widened, (args, kwargs))
        result = func(*args, **kwargs)
        if any(map(_is_narrow, _tensors(result))) and "_like" not in func.__name__:
            self.narrowed += [t.clone() for t in wide if not func.__name__.startswith("new_")]
        return result


class Subject:
    """A function and the point to check it at. Every call gets fresh copies of the inputs.

    An index counts the inputs' leaves, so that a tensor within a list or dict has one too.
    """

    def __init__(self, fn: Function, inputs: Sequence[Any]) -> None:
        found, self.structure = pytree.tree_flatten_with_path(list(inputs))
        self.fn, self.paths, self.originals = fn, [path for path, _ in found], [x for _, x in found]
        self.checked = [i for i, x in enumerate(self.originals) if _needs_grad(x)]
        for path, leaf in found:
            if _hides_a_tensor(leaf):
                raise InputError(
                    f"inputs{keystr(path)} is a {type(leaf).__name__} that holds a tensor with "
                    "requires_grad, out of the check's reach. Pass it in a list, tuple or dict."
                )
        if not self.checked:
            raise InputError(
                "No input has requires_grad. Call .requires_grad_() on those to check."
            )
        self.point = pytree.tree_map_only(
            Tensor, lambda x: widened(as_tensor(x, "input").detach()), self.originals
        )
        self.needs_widening, self.output_count = True, 0  # until a first call shows

    def position(self, index: int) -> int:
        """Which of the function's arguments holds this leaf."""
        return int(cast(pytree.SequenceKey[Any], self.paths[index][0]).idx)

    def arguments(
        self, moves: dict[int, Tensor] | None = None, layout: Layout = "spaced"
    ) -> tuple[dict[int, Tensor], list[Any]]:
        """The tensors to differentiate by, and arguments that a function is free to overwrite."""
        arguments, leaves = list(self.point), {}
        for index, x in enumerate(self.point):
            if index in self.checked:
                x = x + moves[index] if moves and index in moves else x.clone()
                leaves[index] = x.requires_grad_()
            if isinstance(x, Tensor):
                arguments[index] = laid_out_like(x, self.originals[index], layout)
            if index in leaves and not arguments[index].requires_grad:  # it repeats its numbers
                leaves[index] = arguments[index].requires_grad_()
        return leaves, pytree.tree_unflatten(arguments, self.structure)

    def outputs(self, arguments: Sequence[Any]) -> list[Tensor]:
        """Every floating-point tensor that the function returns."""
        leaves = [leaf for leaf in pytree.tree_leaves(self.fn(*arguments)) if leaf is not None]
        parts = [as_tensor(leaf, "The function's output") for leaf in leaves]
        parts = [part for part in parts if part.is_floating_point() and part.numel()]
        if not parts:
            raise InputError("The function returned no floating-point numbers. Return a tensor.")
        self.output_count = len(parts)
        return parts

    def output(self, arguments: Sequence[Any]) -> Tensor:
        """Their numbers in one flat tensor."""
        parts = self.outputs(arguments)
        return torch.cat([part.flatten().to(parts[0].device, torch.float64) for part in parts])

    def value(self, moves: dict[int, Tensor] | None = None) -> Tensor:
        arguments = self.arguments(moves)[1]
        with Watch() if self.needs_widening else nullcontext():
            return self.output(arguments).detach()


@contextmanager
def sandbox(subject: Subject) -> Iterator[str | None]:
    """Float64 by default, then everything put back. Yields why numbers cannot decide, if so."""
    default, numpy_state, first = torch.get_default_dtype(), np.random.get_state(), Watch()
    python_state = random.getstate()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with autograd_on(), torch.random.fork_rng(gpus):
        torch.set_default_dtype(torch.float64)
        try:
            yield _obstacle(subject, first)
        finally:
            torch.set_default_dtype(default)
            np.random.set_state(numpy_state)
            random.setstate(python_state)
            for tensor, before in reversed(first.overwritten):
                if tensor.shape == before.shape and not torch.equal(tensor, before):
                    tensor.data.copy_(before)


def _obstacle(subject: Subject, first: Watch) -> str | None:
    arguments = subject.arguments()[1]
    with first:
        output = subject.output(arguments).detach()
    subject.needs_widening = first.widened
    if not output.isfinite().all():
        return "the function's value is NaN or infinite here. Check at another point."

    state = torch.get_rng_state()
    repeats = all(torch.equal(output, subject.value()) for _ in range(3))
    if not repeats or not torch.equal(state, torch.get_rng_state()):
        return (
            "the function is random, or changes from call to call, as dropout does. Use eval(), or "
            "set the seed inside the function."
        )

    if first.narrowed:  # which is harmless if the same values are cast wherever the inputs are
        nudges = {i: 1e-9 * (subject.point[i].abs() + 1e-9) for i in subject.checked}
        arguments = subject.arguments(nudges)[1]
        with Watch() as nudged:
            subject.output(arguments)
        if not all(map(torch.equal, first.narrowed, nudged.narrowed)):
            return (
                "the function casts to float32 or less inside, which is too coarse for numerical "
                "differences. Keep the type of its inputs."
            )
    return None
