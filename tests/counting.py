"""Count the work that a GPU would be given: its kernels, and the bytes that they read and write."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _tensors(things):
    for thing in things:
        if isinstance(thing, torch.Tensor):
            yield thing
        elif isinstance(thing, tuple | list):
            yield from _tensors(thing)


def _distinct_bytes(tensor):
    """An axis that is broadcast holds nothing new."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return torch.Size(length for length, step in axes if step).numel() * tensor.element_size()


class Work(TorchDispatchMode):
    """Every operation is a kernel, but for views and allocations. An `out` is only written."""

    kernels = traffic = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found = func(*args, **kwargs or {})
        if not func.is_view and "empty" not in func.name():
            with torch._C.DisableTorchFunction():
                self.traffic += sum(map(_distinct_bytes, _tensors([args, found])))
            self.kernels += 1
        return found
