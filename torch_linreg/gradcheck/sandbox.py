"""Run the user's code in a chosen width, each time from the same state, and leave no trace.

That state is the random generators, the modules that the code uses, the tensors that it overwrites,
and torch's settings for the precision of float32.
"""

import gc
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from itertools import islice
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..support.compat import flags_unfrozen, is_compiler_loaded, is_spectral_norm, tensor_tables
from ..support.references import globals_named_by, reachable
from .interception import FreezeConstants, Intercepting, Interceptor, Observe, TryOnHost, Widen
from .tensors import AS_GIVEN, DOUBLE, wider

Result = TypeVar("Result")


class Sandbox:
    """Within this context, `watch` the function once and then `run` it any number of times."""

    def __init__(self, modules: list[nn.Module], tensors: Iterable[Tensor], width: int) -> None:
        self.modules = modules
        cuda = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        devices = {*(x.device for x in tensors), *(torch.device("cuda", i) for i in cuda)}
        self.gpus = [device for device in devices if device.type != "cpu"]
        self.observed = Observe()
        self.freeze = FreezeConstants()
        self.try_on_host = TryOnHost()
        self.widen = Widen(width)
        self.may_compile = False

    @property
    def width(self) -> int:
        return self.widen.width

    def take_as_double(self) -> None:
        """Allow nothing narrower than float64, for code that has been seen to use none."""
        self.widen.width = DOUBLE

    def __enter__(self) -> Self:
        layers = layers_of(self.modules)
        with ExitStack() as undo:
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(random.setstate, random.getstate())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            for gpu in self.gpus:
                backend = getattr(torch, gpu.type)
                undo.callback(backend.set_rng_state, backend.get_rng_state(gpu), gpu)
            undo.callback(_AttributeSnapshot(layers).restore)
            _prepare(layers, self.width)
            self.attributes = _AttributeSnapshot(layers)
            undo.callback(restore_tensors, self.observed.overwritten)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        for generator, state in self.observed.generators.items():
            generator.set_state(state)
        self.undo.close()

    def watch(self, task: Callable[[], Result]) -> Result:
        """Make the first call, which shows what interceptors the later ones need."""
        result = self._through([self.widen, self.freeze, self.observed], task)
        self.freeze.recording = False
        return result

    def probe(self, task: Callable[[], Result]) -> Result:
        """Make the same call again, perhaps at another point."""
        needed: list[Interceptor] = [self.try_on_host] if self.gpus else []
        needed += [x for x in (self.widen, self.freeze) if x.needed and self.width != AS_GIVEN]
        self.freeze.position = 0
        return self._through(needed, task)

    def run(self, task: Callable[[], Result]) -> Result:
        """Run code that has not been watched, such as a formula."""
        return self._through([self.widen] if self.width != AS_GIVEN else [], task)

    def differentiate(self, task: Callable[[], Result]) -> Result:
        """Run the watched call and its backward. torch's own formulas keep the type given."""
        if self.observed.custom or self.widen.needed:
            return self.run(task)
        return self._through([], task)

    def torch_random_state(self) -> list[bytes]:
        states = [getattr(torch, gpu.type).get_rng_state(gpu) for gpu in self.gpus]
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *states)]

    def other_random_state(self) -> list[object]:
        """Return the states of NumPy, Python and each generator that the function gave torch."""
        own = [generator.get_state().tolist() for generator in self.observed.generators]
        _, words, *position = np.random.get_state()
        return [np.asarray(words).tobytes(), position, random.getstate(), *own]

    def _through(self, interceptors: list[Interceptor], task: Callable[[], Result]) -> Result:
        self.attributes.restore()
        restore_tensors(self.observed.overwritten)
        # torch.compile would otherwise adapt itself to the check, or trace the interceptors.
        eager = is_compiler_loaded() and (interceptors or not self.may_compile)
        if not interceptors and not eager:
            return task()
        with ExitStack() as stack:
            if eager:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if interceptors:
                stack.enter_context(Intercepting(interceptors))
            return task()


def restore_tensors(overwritten: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, before in reversed(overwritten):
        if tensor.shape == before.shape and has_changed(tensor, before):
            tensor.data.copy_(before)


def has_changed(tensor: Tensor, before: Tensor) -> bool:
    """Tell whether a tensor differs from its copy, other than where that was NaN."""
    now = tensor.to_dense()
    before = before.to_dense()
    if now.shape != before.shape:
        return True
    return not torch.equal(now, before) and bool(((now != before) & (before == before)).any())


# The modules that a function uses


DEPTH = 5  # of references followed from a function
MAX_ITEMS = 1000  # of a container, that are looked into
MAX_NESTING = 4  # of a module's containers, that are put back


def modules_of(values: Iterable[Any]) -> list[nn.Module]:
    """Return the outermost modules within a few references of these values."""
    found = [x for x in reachable(values, _users_referents, DEPTH) if isinstance(x, nn.Module)]
    for root in found:
        if any(map(nn.parameter.is_lazy, [*root.parameters(), *root.buffers()])):
            raise InputError(
                f"{type(root).__name__} has lazy parameters, which have no values yet. Call it "
                "once on a batch, then check it."
            )
    inner = {id(part) for root in found for part in root.modules() if part is not root}
    return [root for root in found if id(root) not in inner]


def held_by(value: Any, most: int | None = None) -> list[Any]:
    """Return what a function closes over, or an object contains."""
    if isinstance(value, Tensor | ModuleType | type | str):
        return []
    if isinstance(value, FunctionType):
        enclosed = gc.get_referents(*value.__closure__ or ())  # a cell may be empty
        return [*enclosed, *(value.__defaults__ or ()), *globals_named_by(value)]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    held = list(getattr(value, "__dict__", {}).values())
    held += [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    if isinstance(value, Mapping | list | tuple | set):
        held += islice(_contents(value), most)
    return held


def _users_referents(value: Any) -> list[Any]:
    """Return what a value holds, unless it is a module or one of torch's own functions."""
    from_torch = isinstance(value, FunctionType) and str(value.__module__).startswith("torch.")
    if from_torch or isinstance(value, nn.Module):
        return []
    return held_by(value, MAX_ITEMS)


def layers_of(roots: list[nn.Module]) -> list[nn.Module]:
    """Return the layers whose attributes Python holds, as it does not a scripted module's."""
    layers = {id(layer): layer for root in roots for layer in root.modules()}
    return [layer for layer in layers.values() if not isinstance(layer, torch.jit.ScriptModule)]


def _prepare(layers: list[nn.Module], width: int) -> None:
    """Give layers wide copies of their tensors, and the mode in which they can be checked."""
    copies: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    for layer in layers:
        for table in tensor_tables(layer):
            for name, x in table.items():
                if x is not None and x not in copies:
                    copies[x] = x.to(wider(x.dtype, width), copy=True)
                table[name] = copies.get(x)
        if isinstance(layer, nn.RNNBase) and not layer.training:
            layer.training = True
            layer.dropout = 0.0  # the same, but cuDNN has a backward for it
        if is_spectral_norm(layer):
            layer.training = False  # spectral norm's gradient takes its iteration as finished


class _AttributeSnapshot:
    """This is what some layers hold now: their attributes, and what is in their dicts and lists."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.containers: list[tuple[Any, Any]] = []
        held: list[Any] = [vars(layer) for layer in layers]
        for _ in range(MAX_NESTING):
            found = [x for x in held if isinstance(x, dict | list | deque)]
            self.containers += [(x, copy(x)) for x in found]
            held = [x for container in found for x in islice(_contents(container), MAX_ITEMS)]

    def restore(self) -> None:
        for now, before in self.containers:
            if (now or before) and not _holds_the_same(now, before):
                now.clear()
                if isinstance(now, dict):
                    now.update(before)
                else:
                    now.extend(before)


def _contents(container: Iterable[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container


def _holds_the_same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(is_, _contents(one), _contents(other)))


# Full precision in float32


FULL = "ieee"
INHERITED = "none"  # from the backend's setting, or from torch's; if they have none, it is full


@contextmanager
def full_float32() -> Iterator[None]:
    """Have float32 keep all its digits, in the whole process, until the context ends.

    torch may round the factors of a float32 product to TF32 or bfloat16. cuDNN does so by default.
    The results are still float32, so that rounding would be taken for a mistake, or would hide one.

    There are two sets of settings: the older `allow_tf32` and `set_float32_matmul_precision`, and
    an `fp32_precision` for each kind of operation. Setting an older one also sets its newer ones.
    Reading an older one raises while they disagree, and the user's code may read either, so both
    are set.
    """
    backends: Any = torch.backends
    products = [backends.cuda.matmul, backends.mkldnn.matmul]
    others = [backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as stack:
        stack.enter_context(_at_full_precision(products + others, _highest_matmul_precision))
        if torch.cuda.is_available():
            cudnn = [backends.cudnn.conv, backends.cudnn.rnn]
            stack.enter_context(_at_full_precision(cudnn, _disallow_cudnn_tf32))
        yield


@contextmanager
def _at_full_precision(
    operations: list[Any], set_older: Callable[[], Callable[[], None]]
) -> Iterator[None]:
    """Set these operations to full precision for a while.

    `set_older` changes the older setting for them, and returns a function that undoes that.
    """
    before = [operation.fp32_precision for operation in operations]
    if set(before) <= {FULL, INHERITED}:
        yield
        return
    with flags_unfrozen():
        for operation in operations:  # first, so that the older setting can be read
            operation.fp32_precision = FULL
        restore_older = set_older()
        for operation in operations:
            operation.fp32_precision = FULL
    try:
        yield
    finally:
        with flags_unfrozen():
            restore_older()
            for operation, precision in zip(operations, before, strict=True):
                operation.fp32_precision = INHERITED  # reading it did not say if it was inherited
                if operation.fp32_precision != precision:
                    operation.fp32_precision = precision


def _highest_matmul_precision() -> Callable[[], None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    return partial(torch.set_float32_matmul_precision, before)


def _disallow_cudnn_tf32() -> Callable[[], None]:
    try:
        before = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the newer settings, which now allow no TF32
        before = True
    torch.backends.cudnn.allow_tf32 = False
    return partial(setattr, torch.backends.cudnn, "allow_tf32", before)
