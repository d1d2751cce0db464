"""What a model computes depends on its layers' modes, and autocast's cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

Batch = TypeVar("Batch")


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Each layer's mode is put back, and autocast forgets the copies it has made of the weights."""
    modes = {layer: layer.training for layer in model.modules()}
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No gradients, no dropout, and no running statistic moves."""
    with modes_restored(model), torch.no_grad():
        model.eval()
        yield


@contextmanager
def learning(model: nn.Module) -> Iterator[None]:
    """Training mode. Where only some layers are in eval mode, those have been frozen on purpose."""
    with modes_restored(model):
        layers = (layer for layer in model.modules() if not any(True for _ in layer.children()))
        if not model.training or not any(layer.training for layer in layers):
            model.train()
        yield


def with_fresh_weights(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Autocast would go on using its copies of the weights from before the last step."""
    for batch in batches:
        yield batch
        torch.clear_autocast_cache()
