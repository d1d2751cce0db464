"""Ask autograd for derivatives: by a backward pass, or in forward mode.

Autograd's graph: what a result depends on, and what a custom backward does on the way.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from ..errors import InputError
from ..support.compat import Node, is_compiled, upstream
from ..support.tensors import Floats
from .interception import function_name, tensors_in
from .report import Verdict, not_implemented
from .sandbox import has_changed, put_back
from .subject import Subject, Values, joined
from .tensors import Layout, shaped


class Gradients(NamedTuple):
    gradients: dict[int, Tensor | Verdict]  # by each checked input, or else why there is none
    overwrites: dict[int, str]  # what a backward altered on the way to an input


def backward(
    subject: Subject,
    weights: Floats,
    moved: Values | None = None,
    layout: Layout = "given",
    arrange: Callable[[Tensor], Tensor] = torch.clone,
    used: slice = slice(None),
) -> Gradients:
    """The gradient of Σ weights·outputs, over the outputs that are `used`."""
    variables = subject.variables

    def by(indices: list[int]) -> Gradients:
        leaves, tensors = _leaves(subject, moved or {}, layout)
        grad_outputs = list(map(arrange, subject.like_outputs(weights)))

        def task() -> tuple[list[Tensor | Verdict | None], list[Overwrites]]:
            pairs = list(zip(subject.call(tensors), grad_outputs, strict=True))
            return differentiate(pairs[used], [leaves[index] for index in indices])

        try:
            found, watches = subject.sandbox.differentiate(task)
        except RuntimeError as error:
            if (verdict := _verdict_on(error)) is None:
                raise
        else:
            gradients = {
                i: gradient if isinstance(gradient, Verdict) else variables[i].stored(gradient)
                for i, gradient in zip(indices, found, strict=True)
            }
            causes = {i: w.cause() for w in watches for i in indices if leaves[i] in w.reached}
            return Gradients(gradients, causes)
        if len(indices) == 1:
            return Gradients({indices[0]: verdict}, {})
        alone = [by([index]) for index in indices]  # to learn which of them it is about
        return Gradients(
            {i: gradient for each in alone for i, gradient in each.gradients.items()},
            {i: cause for each in alone for i, cause in each.overwrites.items()},
        )

    return by(subject.inputs.checked)


def jvp(subject: Subject, index: int, direction: Floats, moved: Values | None = None) -> Floats:
    """The outputs' derivatives along a direction through one input, in forward mode."""
    variable = subject.variables[index]
    moved = moved or {}
    with forward_ad.dual_level():
        values = moved.get(index, variable.values)
        with warnings.catch_warnings():  # the first call loads a part of torch that uses torch.jit
            warnings.filterwarnings("ignore", "`torch.jit.")
            dual = forward_ad.make_dual(values, shaped(direction, values))
        tensors = subject.tensors(moved | {index: dual})
        pairs = map(forward_ad.unpack_dual, subject.sandbox.run(lambda: subject.call(tensors)))
        tangents = [torch.zeros_like(y) if dy is None else dy.clone() for y, dy in pairs]
    return np.where(subject.ignored, 0.0, joined(tangents))


def require_arguments_used(subject: Subject, index: int) -> None:
    """For an input whose gradient is zero: the function may be using the original instead."""
    leaves, tensors = _leaves(subject, {}, "given")
    outputs = subject.sandbox.run(lambda: subject.call(tensors))
    reached = upstream(node_of(output) for output in outputs if output.requires_grad)
    if node_of(subject.inputs.tensors[index]) in reached and node_of(leaves[index]) not in reached:
        raise InputError(
            f"The function ignores input {subject.inputs.position(index)} and reaches the same "
            "tensor another way. Use its arguments; for a module's parameters, use check_module."
        )


def _leaves(subject: Subject, moved: Values, layout: Layout) -> tuple[Values, Values]:
    """The tensors to differentiate by, and those to pass."""
    tensors = subject.tensors(moved, layout)
    leaves = {i: moved.get(i, subject.variables[i].values) for i in subject.inputs.checked}
    for index in leaves:
        if tensors[index].is_leaf:  # it is sparse, or repeats its numbers in memory
            leaves[index] = tensors[index].requires_grad_()
    return leaves, tensors


def _verdict_on(error: RuntimeError) -> Verdict | None:
    if isinstance(error, NotImplementedError) and "Double" not in str(error):
        return not_implemented(error)
    if "returned an invalid gradient" in str(error):
        return Verdict("shape", f"Its shape is not the input's: {error}")
    return None


# One backward pass, and what a custom backward overwrites in it


class Overwrites:
    """Watches one custom backward for changes to tensors that are not its own.

    Values are compared, because a kernel that writes through a pointer leaves no other sign.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.saved = tensors_in(vars(node).values())
        with suppress(RuntimeError):  # the backward pass will raise it again, if it matters
            self.saved += tensors_in(node.saved_tensors)
        self.saved_before: list[tuple[Tensor, Tensor]] = []
        self.given_before: list[tuple[Tensor, Tensor]] = []
        self.altered: list[str] = []
        self.reached: set[Node] = set()  # what the backward leads to, if it altered anything
        self.running = False
        self.hooks = [node.register_prehook(self._enter), node.register_hook(self._leave)]

    def _enter(self, grad_outputs: Any) -> None:
        self.running = True
        self.saved_before = [(x, x.detach().clone()) for x in self.saved]
        self.given_before = [(x, x.detach().clone()) for x in tensors_in(grad_outputs)]

    def _leave(self, *_: Any) -> None:
        self.running = False
        kinds = {"grad_output": self.given_before, "a saved tensor": self.saved_before}
        self.altered = [what for what, kept in kinds.items() if any(has_changed(*x) for x in kept)]

    def note(self, error: Exception) -> None:
        """torch refuses a write to a grad_output that is expanded, as a sum's is."""
        if self.running and "single memory location" in str(error):
            self.altered = ["grad_output"]

    def finish(self) -> None:
        """Put back what was altered. Call this while the graph is alive."""
        if self.altered:
            self.reached = upstream([self.node])
        put_back(self.saved_before if self.altered or self.running else [])
        for hook in self.hooks:
            hook.remove()

    def cause(self) -> str:
        name = function_name(type(self.node).__name__.removesuffix("Backward"))
        return (
            f"The backward of {name} alters {' and '.join(self.altered)} in place, which other "
            "code may still read: clone it first."
        )


def differentiate(
    pairs: list[tuple[Tensor, Tensor]], leaves: list[Tensor]
) -> tuple[list[Tensor | Verdict | None], list[Overwrites]]:
    """The gradients from (output, grad_output) pairs, and each backward that altered a tensor."""
    outputs = [_seeded(output, weights) for output, weights in pairs if output.requires_grad]
    watches = [Overwrites(node) for node in custom_nodes(upstream(map(node_of, outputs)))]
    gradients: list[Tensor | Verdict | None] = [None] * len(leaves)
    try:
        found = torch.autograd.grad(outputs, leaves, allow_unused=True) if outputs else ()
        gradients[: len(found)] = [g if g is None else g.detach().clone() for g in found]
    except RuntimeError as error:
        for watch in watches:
            watch.note(error)
        if not any(watch.altered for watch in watches):
            raise
        gradients = [Verdict(doubt="has a backward pass that fails.")] * len(leaves)
    finally:
        for watch in watches:
            watch.finish()
    return gradients, [watch for watch in watches if watch.altered]


def _seeded(output: Tensor, grad_output: Tensor) -> Tensor:
    """A scalar whose backward hands the output this very tensor.

    Given to `grad` directly, it would have torch import SymPy, which takes as long as 200 checks.
    """
    copy = output.clone()
    copy.register_hook(lambda _: grad_output)
    return copy.sum().real


def node_of(tensor: Tensor) -> Node:
    """The node is of use only while the tensor lives."""
    return tensor.grad_fn or tensor


def custom_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Those of a hand-written autograd.Function."""
    custom: Iterable[Node] = (node for node in nodes if isinstance(node, BackwardCFunction))
    return [node for node in custom if not is_compiled(node)]
