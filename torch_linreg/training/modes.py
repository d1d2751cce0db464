"""Set and put back a model's state: its values, its layers' modes, and autocast's cache."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..model import LinearModel
from ..support.compat import has_hooks, is_batch_norm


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
    mha = torch.backends.mha
    with modes_restored(model), torch.no_grad(), ExitStack() as stack:
        if torch.is_autocast_enabled("cpu"):  # where attention's path for inference fails
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
        model.eval()
        yield


@contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """Training mode. Where only some layers are in eval mode, those have been frozen on purpose."""
    with modes_restored(model):
        layers = (layer for layer in model.modules() if not any(True for _ in layer.children()))
        if not model.training or not any(layer.training for layer in layers):
            model.train()
        yield


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def kept_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those in its state_dict. The others are caches, which may differ even in size."""
    buffers = dict(model.named_buffers())
    return {name: buffers[name] for name in model.state_dict() if name in buffers}


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if is_batch_norm(layer) and layer.training]


@contextmanager
def holding(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """The model computes with these values for a while. Its own are set aside untouched."""
    own = {name: tensor for name, tensor in tensors_of(model).items() if name in values}
    before = {name: tensor.data for name, tensor in own.items()}
    try:
        for name, tensor in own.items():
            tensor.data = values[name]
        yield
    finally:
        for name, tensor in own.items():
            tensor.data = before[name]


def has_overflowed(model: nn.Module) -> bool:
    return any(bool(parameter.isnan().any()) for parameter in model.parameters())


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, tensors_of(model).values()))


def is_plain(model: nn.Module) -> bool:
    """Such a model computes X wᵀ + b and no more. Any other may, for one, change X in place."""
    hooked = has_hooks(model)
    return type(model) in (LinearModel, nn.Linear) and not hooked and "forward" not in vars(model)


def is_least_squares(model: nn.Module, cost: Cost) -> bool:
    """Then nothing of the user's runs: no batch is changed, and its size makes no difference."""
    return is_plain(model) and cost is half_mse
