"""Run the user's code in a chosen width, each time from the same state, and leave no trace."""

import random
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..support.compat import is_compiler_loaded
from .modules import Attributes, layers_of, prepare
from .steering import Hold, Rehearse, Widen
from .variables import AS_GIVEN, DOUBLE
from .watching import Intercepting, Interceptor, Watch

Result = TypeVar("Result")


class Sandbox:
    """A context. `watch` the function once within it, then `run` it any number of times."""

    def __init__(self, modules: list[nn.Module], tensors: Iterable[Tensor], width: int) -> None:
        self.modules = modules
        cuda = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        devices = {*(x.device for x in tensors), *(torch.device("cuda", i) for i in cuda)}
        self.gpus = [device for device in devices if device.type != "cpu"]
        self.notes = Watch()
        self.hold = Hold()
        self.rehearse = Rehearse()
        self.widen = Widen(width)
        self.may_compile = False

    @property
    def width(self) -> int:
        return self.widen.width

    def take_as_double(self) -> None:
        """For code that has been seen to use nothing narrower: from now on, nothing may."""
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
            undo.callback(Attributes(layers).restore)
            prepare(layers, self.width)
            self.attributes = Attributes(layers)
            undo.callback(put_back, self.notes.overwritten)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        for generator, state in self.notes.generators.items():
            generator.set_state(state)
        self.undo.close()

    def watch(self, task: Callable[[], Result]) -> Result:
        """The first call, which shows what later ones need."""
        result = self._through([self.widen, self.hold, self.notes], task)
        self.hold.recording = False
        return result

    def probe(self, task: Callable[[], Result]) -> Result:
        """The same call again, perhaps at another point."""
        needed: list[Interceptor] = [self.rehearse] if self.gpus else []
        needed += [x for x in (self.widen, self.hold) if x.needed and self.width != AS_GIVEN]
        self.hold.position = 0
        return self._through(needed, task)

    def run(self, task: Callable[[], Result]) -> Result:
        """Code that has not been watched, such as a formula."""
        return self._through([self.widen] if self.width != AS_GIVEN else [], task)

    def differentiate(self, task: Callable[[], Result]) -> Result:
        """The watched call and its backward pass. torch's own formulas keep the type given."""
        return self.run(task) if self.notes.custom or self.widen.needed else self._through([], task)

    def torch_random_state(self) -> list[bytes]:
        states = [getattr(torch, gpu.type).get_rng_state(gpu) for gpu in self.gpus]
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *states)]

    def other_random_state(self) -> list[object]:
        """NumPy's, Python's, and that of each generator that the function gave to torch."""
        own = [generator.get_state().tolist() for generator in self.notes.generators]
        _, words, *position = np.random.get_state()
        return [np.asarray(words).tobytes(), position, random.getstate(), *own]

    def _through(self, interceptors: list[Interceptor], task: Callable[[], Result]) -> Result:
        self.attributes.restore()
        put_back(self.notes.overwritten)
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


def put_back(overwritten: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, before in reversed(overwritten):
        if tensor.shape == before.shape and has_changed(tensor, before):
            tensor.data.copy_(before)


def has_changed(tensor: Tensor, before: Tensor) -> bool:
    now = tensor.to_dense()
    before = before.to_dense()
    if now.shape != before.shape:
        return True
    return not torch.equal(now, before) and bool(((now != before) & (before == before)).any())
