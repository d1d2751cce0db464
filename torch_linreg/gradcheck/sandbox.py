"""Run the user's function in float64, on copies, and leave no trace."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..arrays import as_tensor
from ..devices import autograd_on
from ..errors import InputError


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if _is_narrow(tensor) else tensor


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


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
            args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
        result = func(*args, **kwargs)
        if any(map(_is_narrow, _tensors(result))) and "_like" not in func.__name__:
            self.narrowed += [t.clone() for t in wide if not func.__name__.startswith("new_")]
        return result


class Subject:
    """A function and the point to check it at. Every call gets fresh copies of the inputs."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.fn, self.originals = fn, inputs
        self.checked = [
            i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad
        ]
        if not self.checked:
            raise InputError(
                "No input has requires_grad. Call .requires_grad_() on those to check."
            )
        self.point = tree_map_only(
            Tensor, lambda x: widened(as_tensor(x, "input").detach()), inputs
        )
        self.needs_widening = True

    def arguments(self, moves: dict[int, Tensor] | None = None) -> tuple[list[Tensor], list[Any]]:
        """The leaves to differentiate by, and arguments that a function is free to overwrite."""
        arguments, leaves = list(tree_map_only(Tensor, torch.clone, self.point)), []
        for index in self.checked:
            if moves and index in moves:
                arguments[index] += moves[index]
            leaves.append(arguments[index].requires_grad_())
            arguments[index] = leaves[-1].clone()
        return leaves, arguments

    def output(self, arguments: Sequence[Any]) -> Tensor:
        """Every floating-point number that the function returns, in one flat tensor."""
        leaves = [leaf for leaf in tree_leaves(self.fn(*arguments)) if leaf is not None]
        parts = [as_tensor(leaf, "The function's output") for leaf in leaves]
        parts = [part for part in parts if part.is_floating_point() and part.numel()]
        if not parts:
            raise InputError("The function returned no floating-point numbers. Return a tensor.")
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
