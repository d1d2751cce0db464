"""Find the module or Function at fault, by checking alone each call that the function makes."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils import _pytree as pytree

from .diagnosis import Verdict
from .graphs import Node, custom_nodes, function_name, node_of, upstream
from .modules import layers_of
from .report import FORMULA, Ruling
from .subject import Function, Subject
from .variables import AS_GIVEN, InputTensor


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module or Function, which can be made again as `fn(*tensors)`."""

    name: str
    fn: Function
    tensors: list[Tensor]  # copies of those that had requires_grad
    nodes: list[Node]  # where each of them stood in the graph

    def fed_by(self, leaf: Tensor) -> set[int]:
        """Which of its tensors depend on this one."""
        wanted = node_of(leaf)
        return {k for k, node in enumerate(self.nodes) if wanted in upstream([node])}


def located(
    rulings: list[Ruling], subject: Subject, check: Callable[[Call], list[Ruling]]
) -> list[Ruling]:
    """Blame the first call on the way back to an input that is at fault when checked alone."""
    calls, alone = cache(partial(_calls_made, subject)), cache(check)

    def traced(ruling: Ruling) -> Ruling:
        verdict = ruling.verdict
        if (
            ruling.index is None
            or ruling.source == FORMULA
            or (verdict.finite and not verdict.kind)
        ):
            return ruling
        variable = subject.variables.get(ruling.index)  # grad_output has none, and feeds every call
        for call in calls():
            fed = call.fed_by(variable.values) if variable else range(len(call.tensors) + 1)
            for local in alone(call) if fed else ():
                at_fault = local.verdict.kind if verdict.finite else not local.verdict.finite
                if at_fault and local.source == ruling.source and local.position in fed:
                    sharper = _sharpened(verdict, local.verdict)
                    return replace(ruling, where=call.name, verdict=sharper)
        return ruling

    return list(map(traced, rulings))


def _sharpened(verdict: Verdict, local: Verdict) -> Verdict:
    """What the rest of a model blurs may have a plain cause at its source."""
    if local.kind == "conjugate":
        return local
    if verdict.kind not in ("partial", "mismatch") or local.cause == verdict.cause:
        return verdict
    return replace(verdict, cause=re.sub("^It ", "At its source, it ", local.cause))


def _calls_made(subject: Subject) -> list[Call]:
    """In the order that a backward pass meets them, and each before the module that made it."""
    run = subject.sandbox.run
    outputs = run(partial(subject.call, subject.tensors({})))
    nodes = custom_nodes(upstream(node_of(y) for y in outputs if y.requires_grad))
    recorder, tensors = _Recorder(), subject.tensors({})

    def recorded() -> None:
        with ExitStack() as undo:
            for function in {node._forward_cls for node in nodes}:
                undo.enter_context(recorder.spying_on(function))
            layers = set(layers_of(subject.sandbox.modules))
            for root in subject.sandbox.modules:
                for path, layer in root.named_modules():
                    if layer in layers:
                        layers.remove(layer)
                        undo.enter_context(recorder.hooked_to(layer, path))
            subject.call(tensors)

    run(recorded)
    return [call for call in reversed(recorder.calls) if call.tensors]


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.within: list[str] = []  # the modules now running
        self.thread = threading.get_ident()

    @contextmanager
    def hooked_to(self, layer: nn.Module, path: str) -> Iterator[None]:
        name = f"{path} ({type(layer).__name__})" if path else type(layer).__name__

        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            self.within.append(name)
            again = partial(torch.func.functional_call, layer)
            self._note(f"the module {name}", again, dict(layer.named_parameters()), args, kwargs)

        def leave(*_: Any) -> None:
            self.within.pop()

        with (
            layer.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            layer.register_forward_hook(leave, always_call=True),
        ):
            yield

    @contextmanager
    def spying_on(self, function: Any) -> Iterator[None]:
        forward, own = function.forward, vars(function).get("forward")

        @wraps(forward)
        def spy(*args: Any) -> Any:
            if threading.get_ident() == self.thread:
                module = "".join(f" in the module {name}" for name in self.within[-1:])
                inputs = [x for x in args if not isinstance(x, FunctionCtx)]
                self._note(
                    f"the Function {function_name(function)}{module}", function.apply, *inputs
                )
            return forward(*args)

        function.forward = staticmethod(spy)
        try:
            yield
        finally:
            del function.forward
            if own is not None:
                function.forward = own

    def _note(self, name: str, target: Callable[..., Any], *arguments: Any) -> None:
        leaves, structure = pytree.tree_flatten(arguments)
        checked = [k for k, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        nodes = [node_of(leaves[k]) for k in checked]
        copies = pytree.tree_map_only(Tensor, _copy, leaves)

        def again(*tensors: Tensor) -> Any:
            given = dict(zip(checked, tensors, strict=True))
            values = [given.get(k, x) for k, x in enumerate(copies)]
            return target(*pytree.tree_unflatten(values, structure))

        self.calls.append(Call(name, again, [copies[k].requires_grad_() for k in checked], nodes))


def _copy(tensor: Tensor) -> Tensor:
    variable = InputTensor(tensor.detach(), AS_GIVEN)
    return variable.argument(variable.values, "given")
