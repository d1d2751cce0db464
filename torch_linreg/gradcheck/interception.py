"""Every way in which the checker intercepts what torch does while the user's function runs.

There are three levels. A dispatch mode passes each operation through interceptors, which observe it
or change it. A function mode swaps parameters before autograd sees them. Hooks record each call of
a module or an autograd.Function, so that it can be made again alone.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..support.compat import (
    ASSERTION,
    CAST,
    OPERATOR_PREFIX,
    DispatchMode,
    Node,
    in_a_function,
    is_mutating,
    storage_id,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
    upstream,
    written_arguments,
)
from .tensors import AS_GIVEN, InputTensor, epsilon, is_inexact, wider

Proceed: TypeAlias = Callable[..., Any]
Interceptor: TypeAlias = Callable[..., Any]  # of (proceed, operation, *its arguments)

Correction: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of an operation's input and result

aten = torch.ops.aten
ROUNDING = ("round", "floor", "ceil", "trunc", "floor_divide")
CHECKS_ITS_VALUES = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson", ASSERTION)


class Intercepting(DispatchMode):
    """This passes each operation of this thread, and of its backward passes, to interceptors."""

    def __init__(self, interceptors: Sequence[Interceptor]) -> None:
        super().__init__()
        self.interceptors = interceptors

    def dispatch(self, func: Any, by_the_engine: bool) -> Proceed:
        proceed: Proceed = func
        # autograd casts a gradient to its tensor's type, and insists on the result.
        if not (by_the_engine and func is CAST):
            for interceptor in self.interceptors:
                proceed = partial(interceptor, proceed, func)
        return proceed


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among an operation's arguments or results, which nest one list deep."""
    parts = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [x for part in parts for x in part if isinstance(x, Tensor)]


class Observe:
    """This interceptor records what a function does, and changes nothing."""

    def __init__(self) -> None:
        self.epsilon = 0.0  # of the coarsest type in use
        self.custom = False  # whether an autograd.Function or an operator from outside torch ran
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # older tensors, and their values before
        self.recorded: dict[int, Tensor] = {}  # results that autograd saw being made, by their id
        self.generators: dict[torch.Generator, Tensor] = {}  # and their states before
        self.new_storage: set[int] = set()

    def __call__(self, proceed: Proceed, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = tensors_in([*args, *kwargs.values()])
        written = tensors_in(written_arguments(func, args, kwargs))
        if "batch_norm" in func.__name__:  # it updates its statistics unannounced
            written = given[1:]
        self.overwritten += [
            (x, x.clone()) for x in written if storage_id(x) not in self.new_storage
        ]
        generator = kwargs.get("generator")
        if generator:
            self.generators.setdefault(generator, generator.get_state())
        result = proceed(*args, **kwargs)
        made = tensors_in([result])
        if not func.is_view and not is_mutating(func):
            self.new_storage.update(map(storage_id, made))
        self.epsilon = max([self.epsilon, *(epsilon(x.dtype) for x in given + made)])
        hidden = in_a_function()  # from autograd
        self.custom |= hidden or func.namespace != "aten"
        tracked = torch.is_grad_enabled() and func is not torch.ops.aten.detach.default
        if hidden or any(self.is_marked(x) or (tracked and x.requires_grad) for x in given):
            self.recorded.update((id(x), x) for x in made)
        return result

    def is_marked(self, tensor: Tensor) -> bool:
        """Tell whether an operation declared it non-differentiable, as opposed to detached."""
        return not tensor.requires_grad and id(tensor) in self.recorded


# Interceptors that make a function fit for numerical differences


class Widen:
    """This widens what a function closes over, creates or casts. torch's default type stays."""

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
        if not isinstance(dtype, torch.dtype):
            return value
        wide = wider(dtype, self.width)
        if wide == dtype:
            return value
        self.needed = True
        return value.to(wide) if isinstance(value, Tensor) else wide


class FreezeConstants:
    """This keeps, as a first call left it, what torch's gradients take as constant by design.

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
            if self.position < len(self.corrections):
                operation, shape, correct = self.corrections[self.position]
                if operation is func and shape == result.shape:
                    result.copy_(correct(given, result))
            self.position += 1
        elif renorms:
            self.corrections.append((func, result.shape, partial(_shifted, result - given)))
        else:
            if pads:
                share = _embedding_share(*args[1:4])
            else:
                share = _at_a_jump(func, given, args[1:], kwargs)
            self.corrections.append((func, result.shape, partial(_damped, result.clone(), share)))
        return result


def _shifted(shift: Tensor, given: Tensor, _: Tensor) -> Tensor:
    return given + shift


def _damped(first: Tensor, share: Tensor, _: Tensor, result: Tensor) -> Tensor:
    """Return the result with only this share of its change since the first call."""
    return torch.where(result == first, first, first + share * (result - first))


def _name(func: Any) -> str:
    """Return an operation's name, which is the same for its form in place."""
    return str(func.overloadpacket.__name__).removesuffix("_")


def _rounds(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    to_whole = func is CAST and kwargs.get("dtype") in (torch.int32, torch.int64)
    rounds = to_whole or _name(func) in ROUNDING or kwargs.get("rounding_mode")
    return bool(rounds) and args[0].is_floating_point() and args[0].layout == torch.strided


def _at_a_jump(func: Any, x: Tensor, rest: Any, kwargs: dict[str, Any]) -> Tensor:
    """Mark the elements at which a rounding operation would change with the last digits of x."""
    reach = 4 * epsilon(x.dtype) * x.abs() + torch.finfo(x.dtype).tiny ** 0.5
    below, above = (func(x + side * reach, *rest, **kwargs).clone() for side in (-1, 1))
    return torch.ne(below, above)


def _embedding_share(indices: Tensor, padding: int, by_frequency: bool = False) -> Tensor:
    """Return the share of each row's gradient that torch passes on to an embedding."""
    share = indices != padding
    if by_frequency:
        share = share.double() / indices.flatten().bincount()[indices]
    return share[..., None]


class OutsideDomainError(ArithmeticError):
    """The host refused an operation that would have tripped an assertion on a GPU."""


class TryOnHost:
    """This tries on the host whatever a GPU guards by an assertion, which would end the process.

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
            key = hash((func, *(x.shape for x in given), *contents))
            if key not in self.safe:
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


# Parameters that were set aside


class SubstituteParameters(TorchFunctionMode):
    """This gives each of torch's functions the substitute for any parameter that it is called on.

    So one that was set aside, as in `list(module.parameters())`, moves with the module's.
    """

    def __init__(self, substitutes: dict[int, Tensor]) -> None:  # by the original's id
        super().__init__()
        self.substitutes = substitutes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: self._replaced(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._replaced, args), **keywords)

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if id(value) not in self.substitutes:
            return value
        if in_a_function():  # whose inputs are settled by now
            raise InputError(
                "An autograd.Function is given a parameter that was set aside earlier, out of the "
                "check's reach. Read the parameter from its module in each call."
            )
        return self.substitutes[id(value)]


# Calls of modules and Functions


_LOOKUP_LOCK = threading.RLock()  # held while the lookup of Functions' attributes is replaced


@dataclass(eq=False)
class Call:
    """A recorded call can be made again as `fn(*tensors)`."""

    name: str
    fn: Callable[..., Any]
    tensors: list[Tensor]  # copies of those that had requires_grad
    nodes: list[Node]  # where each of them stood in the graph
    function: type | None = None  # the autograd.Function, or None for a module
    grad_outputs: dict[int, Tensor] = field(default_factory=dict)  # a module's, by leaf

    def fed_by(self, leaf: Tensor) -> frozenset[int]:
        """Return the positions of those of its tensors that depend on this one."""
        return frozenset(k for k, node in enumerate(self.nodes) if leaf in upstream([node]))

    def as_used(self, *tensors: Tensor) -> Any:
        """Make the call again. For a module, return only its effect on the function's outputs.

        A module may detach what does not matter.
        """
        returned = self.fn(*tensors)
        if self.function:
            return returned
        outputs = tree_leaves(returned)
        pairs = ((outputs[k], g.to(outputs[k].device)) for k, g in self.grad_outputs.items())
        return sum((g.conj() * y.where(g != 0, 0)).sum().real for y, g in pairs)


class Recorder(TorchFunctionMode):
    """A recorder collects the calls of the modules that it is hooked to, and of Functions."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.running: list[Call] = []  # modules
        self.operations: list[tuple[Any, Any, Any]] = []  # of torch's, that are running
        # Added to each module's outputs, so that a gradient reaches even those that are detached.
        self.zero = torch.zeros((), device="cpu", requires_grad=True)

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
            outputs, structure = tree_flatten(returned)
            if call.tensors and torch.is_grad_enabled():
                for k, y in enumerate(outputs):
                    if isinstance(y, Tensor) and is_inexact(y.dtype) and y.layout == torch.strided:
                        outputs[k] = y + self.zero
                        outputs[k].register_hook(partial(_keep, call.grad_outputs, k))
            return tree_unflatten(outputs, structure)

        with (
            layer.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            layer.register_forward_hook(leave, always_call=True),
        ):
            yield

    def note_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        module = f" in {self.running[-1].name}" if self.running else ""
        name = f"the Function {function_name(function.__name__)}{module}"
        target = function.apply
        # An operator's Function is given the dispatcher's state, which holds for this call only.
        if function.__name__.startswith(OPERATOR_PREFIX) and self.operations:
            target, args, kwargs = self.operations[-1]

        def again(args: Any, kwargs: dict[str, Any]) -> Any:
            return target(*args, **kwargs)

        call = self._note(name, again, args, kwargs)
        call.function = function

    def _note(self, name: str, target: Callable[..., Any], *arguments: Any) -> Call:
        leaves, structure = tree_flatten(arguments)
        checked = [k for k, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        copies = tree_map_only(Tensor, _copy, leaves)

        def again(*tensors: Tensor) -> Any:
            given = dict(zip(checked, tensors, strict=True))
            values = [given.get(k, x) for k, x in enumerate(copies)]
            return target(*tree_unflatten(values, structure))

        nodes = [_lasting_node_of(leaves[k]) for k in checked]
        call = Call(name, again, [copies[k] for k in checked], nodes)
        self.calls.append(call)
        return call


@contextmanager
def reporting_functions(report: Callable[[Any, Any, dict[str, Any]], None]) -> Iterator[None]:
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


def _lasting_node_of(tensor: Tensor) -> Node:
    """Return a node just after the tensor's, which keeps all the graph before it alive.

    The `grad_fn` of a built-in operation does that. A Function's does not, on torch 2.11.
    """
    with torch.enable_grad():
        return tensor.clone().grad_fn


def function_name(name: str) -> str:
    """Leave out what torch.library puts before the name of a custom operator."""
    return name.removeprefix(OPERATOR_PREFIX)
