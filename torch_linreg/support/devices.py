"""Where and in what mode torch computes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain, islice
from typing import TypeAlias, TypeVar

import torch

from ..errors import DeviceError

Device: TypeAlias = str | torch.device
Mode: TypeAlias = tuple[bool, bool]  # whether inference mode is on, and whether autograd records
Item = TypeVar("Item")

CPU = torch.device("cpu")

# OpenMP's threads do not survive a fork, and a child that asks for them waits for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def choose_device(request: Device, home: torch.device, worth_a_gpu: bool) -> torch.device:
    """Return the requested device. "auto" stays `home` unless the work is worth an upload."""
    if request == "auto":
        if home.type != "cpu" or not worth_a_gpu:
            return home
        request = _accelerator() or "cpu"
    kind, colon, number = str(request).partition(":")
    known = hasattr(getattr(torch, kind, None), "device_count")  # as torch.cuda and torch.mps have
    if not known or (colon and not number.isdecimal()):
        raise DeviceError(f"Unknown device {str(request)!r}. Use auto, cpu, cuda, cuda:N or mps.")
    if kind == "cpu":
        return CPU
    if kind == "cuda":
        return _cuda_device(request, number)
    try:
        return torch.empty(0, device=request).device
    except (RuntimeError, AssertionError) as error:
        present = ", ".join(filter(None, [_accelerator(), "cpu"]))
        raise DeviceError(f"Device {request} is not available. Use {present} or auto.") from error


def _accelerator() -> str | None:
    if torch.cuda.is_available():
        return "cuda" if has_kernels("cuda") else None
    other = torch.accelerator.current_accelerator(check_available=True)
    return None if other is None else other.type


def _cuda_device(request: Device, number: str) -> torch.device:
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not present:
        cause = "no CUDA GPU was found" if torch.version.cuda else "torch is built without CUDA"
        raise DeviceError(f"Device {request} is not available: {cause}. Use cpu or auto.")
    index = int(number) if number else torch.cuda.current_device()
    if index >= present:
        choices = ", ".join(f"cuda:{i}" for i in range(present))
        raise DeviceError(f"Device {request} is not available. Use {choices}, cpu or auto.")
    if not has_kernels(torch.device("cuda", index)):
        raise DeviceError(
            f"Device {request} is not available: torch {torch.__version__} has no kernels for it. "
            "Install a torch that is built for this GPU, or use cpu or auto."
        )
    return torch.device("cuda", index)


def has_kernels(gpu: Device) -> bool:
    """Try a kernel, since torch calls a GPU available even if it was not built for it."""
    try:
        torch.ones(1, device=gpu)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return False
    return True


def free_memory(device: torch.device) -> int:
    """Return the bytes that torch can still use on a CUDA GPU, with those that it has cached."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"  # Apple's GPU


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


@contextmanager
def autograd_on() -> Iterator[None]:
    """Let autograd record, even inside the caller's `no_grad` or `inference_mode`."""
    if current_mode() == (False, True):
        yield
        return
    with torch.inference_mode(False), torch.enable_grad():
        yield


def autocasting(device: torch.device) -> list[str]:
    """Return the kinds of device, of the host and this one, that are under autocast."""
    return [kind for kind in {"cpu", device.type} if torch.is_autocast_enabled(kind)]


def outside_autocast(device: torch.device) -> Callable[[], AbstractContextManager[object]]:
    """Return a context that turns autocast off, since that is for the forward pass alone."""
    kinds = autocasting(device)
    if not kinds:
        return nullcontext

    @contextmanager
    def switched_off() -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)  # its copies of the weights go out of date
            for kind in kinds:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    return switched_off


def without_autocast(values: torch.Tensor) -> AbstractContextManager[object]:
    """Turn autocast off, on the host and where these values are."""
    return outside_autocast(values.device)()


def current_mode() -> Mode:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


def in_its_own_mode(items: Iterable[Item], mode: Mode) -> Iterator[Item]:
    """Yield items made in `mode`, or in one that a generator has entered since. Ours is kept."""
    pending = chain.from_iterable([items])  # so that even `iter` is called in the mode
    while True:
        inference, records = mode
        with torch.inference_mode(inference), torch.set_grad_enabled(records):
            found = list(islice(pending, 1))
            mode = current_mode()
        if not found:
            return
        yield found[0]
