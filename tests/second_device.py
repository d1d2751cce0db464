"""A pretend GPU for a CPU-only torch: it checks device bookkeeping, not CUDA's kernels.

Where there is no real GPU, conftest.py runs every test marked `cuda` on it.

    with second_device.pretend() as gpu:          # or "xpu", or "mps", which has no float64
        torch_linreg.fit(X, y, device="cuda")
        print(gpu.syncs)                          # Counter of host waits, by file:line

Tensors stay on the CPU. Their storage carries a label, which `.device` reports. As on a GPU:
mixing devices, `.numpy()`, a CPU generator and integer matmul raise; random draws come from the
device's own generator; dividing by a host scalar multiplies by its reciprocal; and a failed
device-side assertion makes every later call fail. It does not see inside backward, other threads
or child processes, and knows nothing of cuBLAS, cuSOLVER, cuDNN or NCCL.
"""

import contextlib
import os
import sys
from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

CPU = torch.device("cpu")
TORCH = os.path.dirname(torch.__file__)
WAITS = {"item", "tolist", "__float__", "__int__", "__bool__", "__index__", "__format__"}
WAITS |= {"__repr__", "equal", "allclose", "nonzero", "masked_select", "unique"}
WAITS |= {"linalg_cholesky", "linalg_eigh", "linalg_eigvalsh", "linalg_svd"}
ACROSS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "grad"}
RANDOM = ("dropout", "rand", "bernoulli", "normal", "uniform", "multinomial", "rrelu")
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "mv", "dot", "bmm", "addmm", "linear"}
DIVISIONS = {"div": "mul", "__truediv__": "mul", "div_": "mul_", "__itruediv__": "mul_"}
ASSERTING = {"binary_cross_entropy", "nll_loss", "cross_entropy", "embedding", "multinomial"}


def _holder(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _label(tensor):
    return getattr(_holder(tensor), "_pretend", None)


def _tensors(tree):
    if isinstance(tree, Tensor):
        return [tree]
    tree = tuple(tree.values()) if isinstance(tree, dict) else tree
    return [t for part in tree for t in _tensors(part)] if isinstance(tree, tuple | list) else []


class Pretend(TorchFunctionMode):
    def __init__(self, kind, count):
        super().__init__()
        self.kind, self.current, self.default, self.dead = kind, 0, None, False
        self.has_kernels = True  # if not, it is a GPU that this torch was not built for
        self.free = 2**36  # what mem_get_info reports
        self.reserved = self.allocated = 0  # what torch holds beside that, and uses of it
        self.generators = tuple(torch.Generator().manual_seed(99 + i) for i in range(count))
        self.syncs = Counter()

    def ours(self, device):
        if device is None:
            return None
        device = torch.device(self.kind, device) if type(device) is int else torch.device(device)
        if device.type != self.kind:
            return None
        return torch.device(self.kind, self.current if device.index is None else device.index)

    def wait(self):
        frame = sys._getframe(1)
        while frame.f_code.co_filename.startswith((TORCH, __file__)):
            frame = frame.f_back
        self.syncs[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"] += 1

    def place(self, result, device):
        for tensor in _tensors(result) if device else ():
            if self.kind == "mps" and tensor.dtype == torch.float64:
                raise TypeError(
                    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                    "support float64. Please use float32 instead."
                )
            if not tensor.is_meta:
                _holder(tensor)._pretend = device
        return result

    def move(self, tensor, device, dtype=None, copy=False, **options):
        source, target = _label(tensor), self.ours(device)
        if device is None:
            target = source
        if source != target and not (source and target):
            self.wait()  # a blocking copy waits for the stream, in either direction
        if self.kind == "mps" and source and dtype == torch.float64:
            self.place(torch.zeros((), dtype=dtype), source)
        real = CPU if target else device
        return self.place(tensor.to(real, dtype, copy=copy or source != target, **options), target)

    def to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (_label(args[0]) or args[0].device, args[0].dtype, *args[1:])
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        return self.move(tensor, device, dtype, copy, **{"memory_format": layout} if layout else {})

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if isinstance(func, torch._ops.OpOverload):  # from a TorchDispatchMode, below our level
            return func(*args, **kwargs)
        if name == "__get__":
            label, attribute = _label(args[0]), getattr(func.__self__, "__name__", "")
            if label and attribute == "device":
                return label
            if label and attribute in ("is_cpu", f"is_{self.kind}"):
                return attribute != "is_cpu"
            return self.place(func(*args), label)
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name == "to":
            return self.to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self.move(args[0], args[1] if len(args) > 1 else kwargs.get("device", name))
        if name == "type_as":
            return self.to(*args)

        tensors = _tensors((args, kwargs))
        labels = [_label(tensor) for tensor in tensors]
        device = next(filter(None, labels), None)
        if self.default and func in _device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = self.default
        if kwargs.get("device") is not None:
            device = self.ours(kwargs["device"])
            kwargs["device"] = CPU if device else kwargs["device"]
            if name in ("tensor", "as_tensor", "asarray") and (device or any(labels)):
                return self.place(func(*args, **kwargs).clone(), device)
        elif device:
            self.check(name, args, kwargs, tensors, labels, device)
            if name in ("copy_", "__setitem__", "__set__", "view_as", "expand_as"):
                device = labels[0]
        if not device:
            return func(*args, **kwargs)
        return self.compute(func, name, args, kwargs, device)

    def check(self, name, args, kwargs, tensors, labels, device):
        if name in ("numpy", "__array__", "__dlpack__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu()")
        if name in PRODUCTS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
            raise NotImplementedError(f'"addmm_cuda" not implemented for {tensors[0].dtype}')
        pairs = list(zip(tensors, labels, strict=True))
        if name in ("__getitem__", "__setitem__", "index_put_"):
            indices = _tensors(args[1])
            if any(_label(index) not in (None, labels[0]) and index.ndim for index in indices):
                raise RuntimeError("indices should be either on cpu or on the same device")
            if any(_label(i) and (i.dtype == torch.bool or not i.ndim) for i in indices):
                self.wait()
            pairs = [(t, _label(t)) for t in _tensors((args[0], args[2:] if indices else ()))]
        if name in WAITS or (name == "copy_" and not all(labels)):
            self.wait()
        found = {label or CPU for tensor, label in pairs if label or tensor.ndim}
        if name.endswith("_") and (name.startswith("__i") or name[0] != "_") and not labels[0]:
            found.add(CPU)  # a host scalar may be read, but not written to
        if len(found) > 1 and name not in ACROSS:
            raise RuntimeError(f"Expected all tensors to be on the same device: {name} has {found}")

    def compute(self, func, name, args, kwargs, device):
        if self.dead and name not in ("size", "numel", "__len__", "__hash__"):
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        if not self.has_kernels and name not in ("empty", "size", "numel", "__len__", "__hash__"):
            raise torch.AcceleratorError(
                "CUDA error: no kernel image is available for execution on the device"
            )
        if kwargs.get("generator") is not None:
            raise RuntimeError(
                f"Expected a '{self.kind}' device type for generator but found 'cpu'"
            )
        if name == "linalg_svd":
            kwargs.pop("driver", None)
        if name in DIVISIONS and not kwargs and args[0].dtype == torch.float64:
            by = args[1]
            if not isinstance(by, Tensor) or not (by.ndim or _label(by)):
                inverse = 1 / float(by) if by else float("inf")
                return self.place(getattr(args[0], DIVISIONS[name])(inverse), device)
        if any(word in name for word in RANDOM):
            generator, host = self.generators[device.index], torch.get_rng_state()
            torch.set_rng_state(generator.get_state())
            try:
                return self.place(func(*args, **kwargs), device)
            finally:
                generator.set_state(torch.get_rng_state())
                torch.set_rng_state(host)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            words = ("between 0 and 1", "out of bounds", "out of range", "probability tensor")
            if name in ASSERTING and any(word in str(error) for word in words):
                self.dead = True
                raise torch.AcceleratorError("CUDA error: device-side assert triggered") from error
            raise
        if name == "grad":
            for gradient, source in zip(result, _tensors(args[1]), strict=True):
                self.place(gradient, _label(source))
            return result
        return self.place(result, device)


@contextlib.contextmanager
def pretend(kind="cuda", count=1):
    gpu, seed = Pretend(kind, count), torch.manual_seed

    def generator(device):
        return gpu.generators[gpu.ours(device).index]

    def manual_seed(value):
        for each in gpu.generators:
            each.manual_seed(int(value))
        return seed(value)

    def clone(tensor, **options):  # also called from a TorchDispatchMode, below our level
        return gpu.place(torch.clone(tensor, **options), _label(tensor))

    module = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "get_rng_state": lambda device=kind: generator(device).get_state(),
        "set_rng_state": lambda state, device=kind: generator(device).set_state(state),
    }
    cuda = {
        "is_initialized": lambda: True,
        "current_device": lambda: gpu.current,
        "set_device": lambda device: setattr(gpu, "current", gpu.ours(device).index),
        "synchronize": lambda device=None: gpu.wait(),
        "mem_get_info": lambda device=None: (gpu.free, gpu.free),
        "memory_reserved": lambda device=None: gpu.reserved,
        "memory_allocated": lambda device=None: gpu.allocated,
        "manual_seed_all": lambda value: None,
        "is_current_stream_capturing": lambda: False,
        "default_generators": gpu.generators,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(getattr(torch, kind), **module))
        if kind == "cuda":
            stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
            stream = mock.Mock(is_capturing=lambda: False)  # which torch.optim asks
            stack.enter_context(mock.patch("torch.accelerator.current_stream", return_value=stream))
        else:
            reported = {"current_accelerator": lambda check_available=False: torch.device(kind)}
            stack.enter_context(mock.patch.multiple(torch.accelerator, **reported))
        stack.enter_context(mock.patch.object(Tensor, "clone", clone))
        default = lambda device: setattr(gpu, "default", gpu.ours(device))  # noqa: E731
        stack.enter_context(
            mock.patch.multiple(torch, manual_seed=manual_seed, set_default_device=default)
        )
        yield stack.enter_context(gpu)
