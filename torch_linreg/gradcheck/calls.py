"""Record each call of a module or Function that a function makes, to be made again alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.overrides import TorchFunctionMode

from ..support.compat import (
    OPERATOR_PREFIX,
    Node,
    in_a_function,
    is_compiler_loaded,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
    upstream,
)
from .graphs import function_name, lasting_node_of
from .modules import layers_of
from .passes import differentiate
from .subject import RANDOM, Function, Subject
from .variables import AS_GIVEN, InputTensor, is_inexact

_LOOKUP_LOCK = threading.RLock()  # held while the lookup of Functions' attributes is replaced


@dataclass(eq=False)
class Call:
    """It can be made again as `fn(*tensors)`."""

    name: str
    fn: Function
    tensors: list[Tensor]  # copies of those that had requires_grad
    nodes: list[Node]  # where each of them stood in the graph
    function: type | None = None  # or else it is a module's
    grad_outputs: dict[int, Tensor] = field(default_factory=dict)  # a module's, by leaf

    def fed_by(self, leaf: Tensor) -> frozenset[int]:
        """Which of its tensors depend on this one."""
        return frozenset(k for k, node in enumerate(self.nodes) if leaf in upstream([node]))

    def as_used(self, *tensors: Tensor) -> Any:
        """A module may detach what does not matter, so it answers only for its effect."""
        returned = self.fn(*tensors)
        if self.function:
            return returned
        outputs = tree_leaves(returned)
        pairs = ((outputs[k], g.to(outputs[k].device)) for k, g in self.grad_outputs.items())
        return sum((g.conj() * y.where(g != 0, 0)).sum().real for y, g in pairs)


def calls_made(subject: Subject) -> list[Call]:
    """In the order that a backward pass meets them, and each before the module that made it."""
    recorder = _Recorder()
    tensors = subject.tensors({})
    grad_outputs = subject.like_outputs(subject.weights[RANDOM])

    def forward_and_back() -> None:
        with ExitStack() as undo:
            if is_compiler_loaded():  # or it would trace the recorder too
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(_reporting_functions(recorder.note_function))
            undo.enter_context(recorder)
            layers = set(layers_of(subject.sandbox.modules))
            for root in subject.sandbox.modules:
                for path, layer in root.named_modules():
                    if layer in layers:
                        layers.remove(layer)
                        undo.enter_context(recorder.hooked_to(layer, path))
            outputs = subject.call(tensors)
        differentiate(list(zip(outputs, grad_outputs, strict=True)), [recorder.tap])

    with suppress(RuntimeError):  # the backward pass reached what is at fault, and failed there
        subject.sandbox.run(forward_and_back)
    return [call for call in reversed(recorder.calls) if call.function or _has_an_effect(call)]


def _has_an_effect(call: Call) -> bool:
    gradients = call.grad_outputs.values()
    return any(g.any() for g in gradients) and all(g.isfinite().all() for g in gradients)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.running: list[Call] = []  # modules
        self.operations: list[tuple[Any, Any, Any]] = []  # of torch's, that are running
        # Added to each module's outputs, so that a gradient reaches even those that are detached.
        self.tap = torch.zeros((), device="cpu", requires_grad=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations.append((func, args, kwargs or {}))
        try:
            return func(*args, **kwargs or {})
        finally:
            self.operations.pop()

    @contextmanager
    def hooked_to(self, layer: nn.Module, path: str) -> Iterator[None]:
        name = f"{path} ({type(layer).__name__})" if path else type(layer).__name__

        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            again = partial(torch.func.functional_call, layer)
            parameters = layer.named_parameters()
            call = self._note(f"the module {name}", again, dict(parameters), args, kwargs)
            self.running.append(call)

        def leave(_: nn.Module, __: Any, returned: Any) -> Any:
            call = self.running.pop()
            (outputs, structure) = tree_flatten(returned)
            for k, y in enumerate(outputs if call.tensors and torch.is_grad_enabled() else ()):
                if isinstance(y, Tensor) and is_inexact(y.dtype) and y.layout == torch.strided:
                    outputs[k] = y + self.tap
                    outputs[k].register_hook(partial(_keep, call.grad_outputs, k))
            return tree_unflatten(outputs, structure)

        with (
            layer.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            layer.register_forward_hook(leave, always_call=True),
        ):
            yield

    def note_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        module = "".join(f" in {call.name}" for call in self.running[-1:])
        name = f"the Function {function_name(function.__name__)}{module}"
        target = function.apply
        # An operator's Function is given the dispatcher's state, which holds for this call only.
        if function.__name__.startswith(OPERATOR_PREFIX) and self.operations:
            target, args, kwargs = self.operations[-1]

        def again(args: Any, kwargs: dict[str, Any]) -> Any:
            return target(*args, **kwargs)

        self._note(name, again, args, kwargs).function = function

    def _note(self, name: str, target: Callable[..., Any], *arguments: Any) -> Call:
        leaves, structure = tree_flatten(arguments)
        checked = [k for k, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        copies = tree_map_only(Tensor, _copy, leaves)

        def again(*tensors: Tensor) -> Any:
            given = dict(zip(checked, tensors, strict=True))
            values = [given.get(k, x) for k, x in enumerate(copies)]
            return target(*tree_unflatten(values, structure))

        nodes = [lasting_node_of(leaves[k]) for k in checked]
        self.calls.append(call := Call(name, again, [copies[k] for k in checked], nodes))
        return call


@contextmanager
def _reporting_functions(report: Callable[[Any, Any, dict[str, Any]], None]) -> Iterator[None]:
    """Report each Function that this thread applies, with its arguments and keywords.

    `apply` cannot be wrapped: it may be written in C, and callers keep it bound. But each call
    looks up `forward` on the class, so the metaclass can hand it a wrapper. No class is changed.
    """
    thread = threading.get_ident()
    running: list[type] = []

    def look_up(function: type, name: str) -> Any:
        found = usual(function, name)
        if name != "forward" or threading.get_ident() != thread:
            return found
        # A Function within another's forward has no part in the graph.
        if running or not issubclass(function, torch.autograd.Function):
            return found

        @wraps(found)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not in_a_function():  # it is called directly, and not by apply
                return found(*args, **kwargs)
            has_context = bool(args) and isinstance(args[0], FunctionCtx)
            report(function, args[1:] if has_context else args, kwargs)
            running.append(function)
            try:
                return found(*args, **kwargs)
            finally:
                running.pop()

        return forward

    metaclass: Any = FunctionMeta
    with _LOOKUP_LOCK:
        usual = metaclass.__getattribute__
        metaclass.__getattribute__ = look_up
        try:
            yield
        finally:
            metaclass.__getattribute__ = usual


def _keep(grad_outputs: dict[int, Tensor], leaf: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        grad_outputs[leaf] = gradient.to_dense().clone()


def _copy(tensor: Tensor) -> Tensor:
    variable = InputTensor(tensor.detach(), AS_GIVEN)
    return variable.argument(variable.values, "given")
