"""The shuffles and dropout of `train`: decided by the seed, and never the same twice running."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..support.devices import widest_float

_STARTS = WeakIdKeyDictionary()  # model → seed → the starting values of its calls, numbered


def seed_for_call(model: nn.Module, seed: int) -> int:
    """The seed itself for a model's first call, and another for each new start after that.

    So successive calls differ, a script repeats, and so does a run from a restored snapshot.
    """
    starts = _STARTS.setdefault(model, {}).setdefault(seed, {})
    call = starts.setdefault(_fingerprint(model), len(starts))
    return int(np.random.default_rng([seed, call]).integers(2**62)) if call else seed


@torch.no_grad()
def _fingerprint(model: nn.Module) -> int:
    known = (p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    wide = (p.to(torch.promote_types(p.dtype, widest_float(p.device))) for p in known)
    return hash(tuple(size.item() for p in wide for size in (p.sum(), p.norm())))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed what the model and a loader draw, and restore the caller's random state."""
    count = 0 if device.type == "cpu" else torch.get_device_module(device).device_count()
    with torch.random.fork_rng(range(count), device_type=device.type):
        if device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)  # the one call that reaches every kind of accelerator
        yield


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Of the host's generator and the device's, by kind."""
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu" and (module := torch.get_device_module(device)).device_count():
        state[device.type] = module.get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def draws_undone(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
