"""Ask autograd for derivatives, by a backward pass or in forward mode.

A hand-written backward is watched meanwhile, for writes to tensors that are not its own.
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
from .sandbox import has_changed, restore_tensors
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
    """Return the gradients of Σ weights·outputs, over the outputs that are `used`."""
    variables = subject.variables

    def with_respect_to(indices: list[int]) -> Gradients:
        leaves, tensors = _leaves(subject, moved or {}, layout)
        grad_outputs = list(map(arrange, subject.like_outputs(weights)))

        def task() -> tuple[list[Tensor | Verdict | None], list[_OverwriteDetector]]:
            pairs = list(zip(subject.call(tensors), grad_outputs, strict=True))
            return differentiate(pairs[used], [leaves[index] for index in indices])

        try:
            found, detectors = subject.sandbox.differentiate(task)
        except RuntimeError as error:
            verdict = _verdict_on(error)
            if verdict is None:
                raise
        else:
            gradients = {
                i: gradient if isinstance(gradient, Verdict) else variables[i].stored(gradient)
                for i, gradient in zip(indices, found, strict=True)
            }
            causes = {i: w.cause() for w in detectors for i in indices if leaves[i] in w.reached}
            return Gradients(gradients, causes)
        if len(indices) == 1:
            return Gradients({indices[0]: verdict}, {})
        # Each input is tried alone, to learn which of them the error is about.
        alone = [with_respect_to([index]) for index in indices]
        return Gradients(
            {i: gradient for each in alone for i, gradient in each.gradients.items()},
            {i: cause for each in alone for i, cause in each.overwrites.items()},
        )

    return with_respect_to(subject.inputs.checked)


def jvp(subject: Subject, index: int, direction: Floats, moved: Values | None = None) -> Floats:
    """Return the outputs' derivatives along a direction through one input, in forward mode."""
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
    """Refuse a function whose gradient is zero because it uses the original of an input."""
    leaves, tensors = _leaves(subject, {}, "given")
    outputs = subject.sandbox.run(lambda: subject.call(tensors))
    reached = upstream(_node_of(output) for output in outputs if output.requires_grad)
    if (
        _node_of(subject.inputs.tensors[index]) in reached
        and _node_of(leaves[index]) not in reached
    ):
        raise InputError(
            f"The function ignores input {subject.inputs.position(index)} and reaches the same "
            "tensor another way. Use its arguments; for a module's parameters, use check_module."
        )


def _leaves(subject: Subject, moved: Values, layout: Layout) -> tuple[Values, Values]:
    """Return the tensors to differentiate by, and those to pass."""
    tensors = subject.tensors(moved, layout)
    leaves = {i: moved.get(i, subject.variables[i].values) for i in subject.inputs.checked}
    for index in leaves:
        if tensors[index].is_leaf:  # it is sparse, or repeats its numbers in memory
            leaves[index] = tensors[index].requires_grad_()
    return leaves, tensors


def _verdict_on(error: RuntimeError) -> Verdict | None:
    """Return the mistake in a backward that this error shows, if it shows one."""
    if isinstance(error, NotImplementedError) and "Double" not in str(error):
        return not_implemented(error)
    if "returned an invalid gradient" in str(error):
        return Verdict("shape", f"Its shape is not the input's: {error}")
    return None


# One backward pass, and what a custom backward overwrites in it


class _OverwriteDetector:
    """This watches one custom backward for changes to tensors that are not its own.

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
        """Count it as a write if torch refused one to an expanded grad_output, such as a sum's."""
        if self.running and "single memory location" in str(error):
            self.altered = ["grad_output"]

    def finish(self) -> None:
        """Put back what was altered. Call this while the graph is alive."""
        if self.altered:
            self.reached = upstream([self.node])
        if self.altered or self.running:
            restore_tensors(self.saved_before)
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
) -> tuple[list[Tensor | Verdict | None], list[_OverwriteDetector]]:
    """Return the gradients from (output, grad_output) pairs, and each backward that overwrote."""
    outputs = [_seeded(output, weights) for output, weights in pairs if output.requires_grad]
    detectors = [
        _OverwriteDetector(node) for node in _custom_nodes(upstream(map(_node_of, outputs)))
    ]
    gradients: list[Tensor | Verdict | None] = [None] * len(leaves)
    try:
        if outputs:
            found = torch.autograd.grad(outputs, leaves, allow_unused=True)
            gradients = [g if g is None else g.detach().clone() for g in found]
    except RuntimeError as error:
        for detector in detectors:
            detector.note(error)
        if not any(detector.altered for detector in detectors):
            raise
        gradients = [Verdict(doubt="has a backward pass that fails.")] * len(leaves)
    finally:
        for detector in detectors:
            detector.finish()
    return gradients, [detector for detector in detectors if detector.altered]


def _seeded(output: Tensor, grad_output: Tensor) -> Tensor:
    """Return a scalar whose backward hands the output this very tensor.

    Given to `grad` directly, it would have torch import SymPy, which takes as long as 200 checks.
    """
    copy = output.clone()
    copy.register_hook(lambda _: grad_output)
    return copy.sum().real


def _node_of(tensor: Tensor) -> Node:
    """Return the tensor's node in the graph, which is of use only while the tensor lives."""
    return tensor.grad_fn or tensor


def _custom_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Keep the nodes of hand-written autograd.Functions."""
    custom: Iterable[Node] = (node for node in nodes if isinstance(node, BackwardCFunction))
    return [node for node in custom if not is_compiled(node)]
