"""The shuffles and dropout of `train`: decided by the seed, and never the same twice running."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .batches import Epochs


class Draws(NamedTuple):
    """How far a model's calls have come through the random numbers of one seed."""

    seed: tuple[int, torch.device]
    start: list[float]  # a fingerprint of the parameters before the first of those calls
    shuffle: Tensor
    states: list[Tensor]


_DRAWS = WeakIdKeyDictionary()


@contextmanager
def seeded(model: nn.Module, seed: int, epochs: Epochs) -> Iterator[None]:
    """Go on from the model's last call, or begin at the seed. The caller's state is restored.

    A model begins again with another seed, or when it is put back where it started.
    """
    device = epochs.X.device
    gpus = [device.index] if device.type == "cuda" else []
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
    start, last = _fingerprint(model), _DRAWS.get(model)
    with torch.random.fork_rng(gpus):
        if last and last.seed == (seed, device) and last.start != start:
            start, epochs.shuffle_state = last.start, last.shuffle
            for generator, state in zip(generators, last.states, strict=True):
                generator.set_state(state)
        else:
            for generator in generators:
                generator.manual_seed(seed)
        try:
            yield
        finally:
            states = [generator.get_state() for generator in generators]
            _DRAWS[model] = Draws((seed, device), start, epochs.shuffle_state, states)


@torch.no_grad()
def _fingerprint(model: nn.Module) -> list[float]:
    known = (p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    wide = (p.to(torch.promote_types(p.dtype, torch.float32)) for p in known)
    return [size.item() for p in wide for size in (p.sum(), p.norm())]
