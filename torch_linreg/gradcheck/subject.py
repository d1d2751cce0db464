"""A function and the point to check it at, seen as a map from real numbers to real numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cached_property
from numbers import Number
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..support.compat import keystr, tree_flatten_with_path, tree_leaves, tree_unflatten
from ..support.tensors import Floats
from .sandbox import Sandbox, held_by
from .tensors import InputTensor, Layout, count, epsilon, flat, is_inexact, shaped

Function: TypeAlias = Callable[..., Any]
Values: TypeAlias = dict[int, Tensor]  # by index
# The rows of a subject's weights
RANDOM = 0
SUMMED = 1


class Inputs:
    """These are a function's arguments. An index counts their leaves, however nested."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        found, self.structure = tree_flatten_with_path(list(arguments))
        self.paths = [path for path, _ in found]
        self.leaves = [leaf for _, leaf in found]
        self.tensors = {i: x for i, x in enumerate(self.leaves) if isinstance(x, Tensor)}
        self.checked = [i for i, x in self.tensors.items() if x.requires_grad]
        self.is_flat = all(path[1:] == () for path in self.paths) and len(found) == len(arguments)
        for path, leaf in found:
            if _hides_a_tensor(leaf):
                raise InputError(
                    f"inputs{keystr(path)} is a {type(leaf).__name__} that holds a tensor "
                    "with requires_grad, out of the check's reach. Pass it in a list, tuple or "
                    "dict."
                )
            if isinstance(leaf, Tensor) and (leaf.is_nested or leaf.is_meta or leaf.is_mkldnn):
                raise InputError(
                    f"inputs{keystr(path)} is a nested, meta or MKL-DNN tensor. Pass "
                    "ordinary tensors, and convert them inside the function."
                )
        if not self.checked:
            raise InputError(
                "No input has requires_grad. Call .requires_grad_() on those to check."
            )

    def position(self, index: int) -> int:
        """Return the position of the argument that holds this leaf."""
        return int(cast(Any, self.paths[index][0]).idx)

    def with_tensors(self, tensors: Values) -> list[Any]:
        leaves = [tensors.get(index, leaf) for index, leaf in enumerate(self.leaves)]
        return leaves if self.is_flat else list(tree_unflatten(leaves, self.structure))


def _hides_a_tensor(leaf: Any, depth: int = 4) -> bool:
    """Tell whether an object holds a tensor with requires_grad, which would be skipped unseen.

    A module's parameters do not count: they are for check_module.
    """
    if isinstance(leaf, nn.ParameterList | nn.ParameterDict):
        return any(parameter.requires_grad for parameter in leaf.parameters())
    if callable(leaf) or not depth:
        return False
    return any(
        x.requires_grad if isinstance(x, Tensor) else _hides_a_tensor(x, depth - 1)
        for x in tree_leaves(held_by(leaf))
    )


def outputs_of(returned: Any) -> list[Tensor]:
    """Return every real or complex tensor that a function returned, made dense."""
    if isinstance(returned, Tensor):
        return [returned.to_dense()] if is_inexact(returned.dtype) else []
    return [part for leaf in tree_leaves(returned) for part in outputs_of(_unwrapped(leaf))]


def _unwrapped(leaf: Any) -> Any:
    if leaf is None:
        return []
    if isinstance(leaf, Tensor):
        return leaf
    if is_dataclass(leaf):
        return [getattr(leaf, field.name) for field in fields(leaf)]
    numbers = np.array(leaf) if isinstance(leaf, Number | np.ndarray | np.generic) else None
    if numbers is None or numbers.dtype.kind not in "biufc":
        raise InputError(
            f"The function returned a {type(leaf).__name__}. Return only the tensors to check: "
            "alone, or in tuples, lists, dicts and dataclasses."
        )
    return torch.from_numpy(numbers)


def joined(parts: Sequence[Tensor]) -> Floats:
    return np.concatenate([flat(part) for part in parts] or [np.empty(0)])


class Subject:
    """A subject is the function under test. Each call gets copies of the inputs to overwrite."""

    def __init__(self, fn: Function, inputs: Inputs, sandbox: Sandbox) -> None:
        self.fn = fn
        self.inputs = inputs
        self.sandbox = sandbox
        self.variables = {i: InputTensor(x, sandbox.width) for i, x in inputs.tensors.items()}
        arguments = inputs.with_tensors(self.tensors({}))
        outputs = sandbox.watch(lambda: outputs_of(fn(*arguments)))
        self.centre = joined(outputs)
        self.has_a_graph = any(part.requires_grad for part in outputs)
        marked = [self.has_a_graph and sandbox.observed.is_marked(part) for part in outputs]
        self.marked = np.repeat(np.array(marked, dtype=bool), list(map(count, outputs)))
        # Left out of every sum: what is masked to infinity, or declared to have no gradient.
        self.ignored = self.marked | ~np.isfinite(self.centre)
        self.ignores_some = bool(self.ignored.any())
        sandbox.observed.recorded.clear()
        self.outputs = [part.detach() for part in outputs]
        types = (epsilon(x.values.dtype) for x in self.variables.values())
        self.epsilon = max(sandbox.observed.epsilon, *types)  # of the coarsest type seen

    def point(self, index: int) -> Floats:
        return flat(self.variables[index].values)

    def tensors(self, moved: Values, layout: Layout = "spaced") -> Values:
        """Return the tensors among the arguments, with these values in place of the point's."""
        return {i: x.argument(moved.get(i, x.values), layout) for i, x in self.variables.items()}

    def call(self, tensors: Values) -> list[Tensor]:
        return outputs_of(self.fn(*self.inputs.with_tensors(tensors)))

    def value(self, moved: Values) -> Floats:
        """Return the outputs' numbers, or NaN where the move left the function's domain."""
        tensors = self.tensors(moved)
        try:
            value = joined(self.sandbox.probe(lambda: self.call(tensors)))
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, ArithmeticError, IndexError, AssertionError):
            value = np.empty(0)
        return value if len(value) == len(self.centre) else np.full_like(self.centre, np.nan)

    def change(self, moved: Values) -> Floats:
        """Return each output's change from the centre. Summing them first would add rounding."""
        value = self.value(moved)
        if not self.ignores_some:
            return value - self.centre
        unmasked = np.isinf(self.centre) & (value != self.centre)
        return np.where(self.ignored, np.where(unmasked, np.nan, 0.0), value - self.centre)

    def is_defined_at(self, moved: Values) -> bool:
        return not np.isnan(self.change(moved)).any()

    def per_output(self, numbers: Floats) -> list[Floats]:
        return np.split(numbers, np.cumsum(list(map(count, self.outputs))))[:-1]

    def like_outputs(self, numbers: Floats) -> list[Tensor]:
        return list(map(shaped, self.per_output(numbers), self.outputs))

    @cached_property
    def sizes(self) -> Floats:
        return np.where(self.ignored, 0.0, np.abs(self.centre))

    @cached_property
    def weights(self) -> Floats:
        """Return the weights of two sums that stand for all outputs: one random and one plain."""
        rng = np.random.default_rng(0)
        n = len(self.centre)
        # Weights other than 1, the first negative, expose a backward that mishandles them.
        random = rng.uniform(0.6, 0.9, n) * np.where(rng.random(n) < 0.5, -1, 1)
        random[:1] = -np.abs(random[:1])
        # A huge output, such as a mask of −1e9, must not swamp the rest in its rounding.
        ceiling = 1e3 * max(1.0, self.sizes[~self.ignored].min(initial=1e300))
        random /= np.maximum(1.0, self.sizes / ceiling)
        summed = joined([torch.ones_like(part) for part in self.outputs])
        return np.where(self.ignored, 0.0, [joined(self.like_outputs(random)), summed])


@contextmanager
def open_subject(
    fn: Function, inputs: Inputs, modules: list[nn.Module], width: int
) -> Iterator[Subject]:
    """Yield the function as a subject, in a sandbox of this width."""
    with Sandbox(modules, inputs.tensors.values(), width) as sandbox:
        yield Subject(fn, inputs, sandbox)
