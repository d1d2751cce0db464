"""Run the user's code in a chosen width, each time from the same state, and leave no trace."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .modules import Attributes, layers_of, prepare
from .steering import Hold, Rehearse, Widen
from .variables import AS_GIVEN
from .watching import Interceptor, Watch

Result = TypeVar("Result")


class Sandbox:
    """A context. `watch` the function once within it, then `run` it any number of times."""

    def __init__(self, modules: list[nn.Module], tensors: Iterable[Tensor], width: int) -> None:
        self.modules, self.width = modules, width
        cuda = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        devices = {*(x.device for x in tensors), *(torch.device("cuda", i) for i in cuda)}
        self.gpus = [device for device in devices if device.type != "cpu"]
        self.notes, self.widen, self.hold = Watch(), Widen(width), Hold()
        self.probing: list[Interceptor] = [Rehearse()] if self.gpus else []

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
        self.undo.close()

    def watch(self, task: Callable[[], Result]) -> Result:
        """The first call, which shows what later ones need."""
        steering: list[Hold | Widen] = [self.hold, self.widen] if self.width != AS_GIVEN else []
        result = self._under([self.notes, *steering], task)
        self.probing += [mode for mode in steering if mode.needed]
        return result

    def probe(self, task: Callable[[], Result]) -> Result:
        """The same call again, perhaps at another point."""
        return self._under(self.probing, task)

    def run(self, task: Callable[[], Result]) -> Result:
        """Code that has not been watched, such as a backward pass or a formula."""
        return self._under([self.widen] if self.width != AS_GIVEN else [], task)

    def torch_random_state(self) -> list[bytes]:
        states = [getattr(torch, gpu.type).get_rng_state(gpu) for gpu in self.gpus]
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *states)]

    def other_random_state(self) -> list[object]:
        """NumPy's, Python's, and that of each generator that the function gave to torch."""
        own = [generator.get_state().tolist() for generator in self.notes.generators]
        return [pickle.dumps(np.random.get_state()), random.getstate(), *own]

    def _under(self, modes: Iterable[Interceptor], task: Callable[[], Result]) -> Result:
        self.attributes.restore()
        put_back(self.notes.overwritten)
        if not modes and (self.width == AS_GIVEN or "torch._dynamo" not in sys.modules):
            return task()
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # or torch.compile would adapt itself to the check
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for mode in modes:
                stack.enter_context(mode)
            return task()


def put_back(overwritten: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, before in reversed(overwritten):
        if tensor.shape == before.shape and has_changed(tensor, before):
            tensor.data.copy_(before)


def has_changed(tensor: Tensor, before: Tensor) -> bool:
    now, before = tensor.detach().to_dense(), before.to_dense()
    return now.shape != before.shape or bool(((now != before) & (before == before)).any())
