"""The shuffles and dropout of `train`: decided by the seed, and never the same twice running."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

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
    wide = (p.to(torch.promote_types(p.dtype, torch.float32)) for p in known)
    return hash(tuple(size.item() for p in wide for size in (p.sum(), p.norm())))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed what the model itself draws, such as dropout, and restore the caller's random state."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus):
            generator.manual_seed(seed)
        yield
