"""Autograd's graph: what a result depends on, and what a custom backward does on the way."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..support.compat import OPERATOR_PREFIX, Node, is_compiled, upstream
from .sandbox import has_changed, put_back
from .watching import tensors_in


def node_of(tensor: Tensor) -> Node:
    """The node is of use only while the tensor lives."""
    return tensor.grad_fn or tensor


def lasting_node_of(tensor: Tensor) -> Node:
    """Return a node just after the tensor's, which keeps all the graph before it alive.

    The `grad_fn` of a built-in operation does that. A Function's does not, on torch 2.11.
    """
    with torch.enable_grad():
        return tensor.clone().grad_fn


def custom_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Those of a hand-written autograd.Function."""
    custom: Iterable[Node] = (node for node in nodes if isinstance(node, BackwardCFunction))
    return [node for node in custom if not is_compiled(node)]


def function_name(name: str) -> str:
    """Leave out what torch.library puts before the name of a custom operator."""
    return name.removeprefix(OPERATOR_PREFIX)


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
