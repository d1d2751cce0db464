"""What `train` was asked to do, checked, with the data beside the model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..errors import InputError
from ..history import History
from ..loop import Objective
from ..model import LinearModel
from ..steps import Step, sgd
from ..support.dataframes import column_names
from ..support.devices import Device, choose_device, has_float64
from ..support.files import PathLike
from ..support.options import require_count
from ..support.ranks import Ranks
from ..support.tensors import Array, Batch, as_rows, require_finite
from .randomness import seed_for_call


@dataclass(frozen=True)
class Settings:
    lr: float
    epochs: int
    batch_size: int | None
    momentum: float
    seed: int
    device: Device | None
    checkpoint: PathLike | None

    def __post_init__(self) -> None:
        sgd(self.lr, self.momentum)
        require_count(self.epochs, "epochs", least=0)
        require_count(self.seed, "seed", least=0)
        if self.batch_size is not None:
            require_count(self.batch_size, "batch_size")


@dataclass(frozen=True)
class Task:
    model: nn.Module
    cost: Cost
    settings: Settings
    X: Tensor  # this rank's rows
    y: Tensor
    ranks: Ranks
    rows: int  # on all ranks
    batch_size: int  # likewise
    seed: int  # for this call, on this rank
    identity: dict[str, Any]  # what all ranks and any checkpoint must agree on


class Parts(NamedTuple):
    """The arguments of `descend`. A wrapper takes them, and gives them back with some replaced."""

    model: nn.Module
    objective: Objective[nn.Module, Batch]
    batches: Iterable[Batch]
    step: Step
    history: History


def prepare(
    model: nn.Module, cost: Cost, X: Array, y: Array, asked: Settings, ranks: Ranks
) -> Task:
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise InputError("There is nothing to train. Pass an nn.Module with trainable parameters.")
    if any(not nn.parameter.is_lazy(p) and p.is_inference() for p in model.parameters()):
        raise InputError(
            "The model was built in inference_mode, so has no gradients. Build it outside."
        )
    if asked.checkpoint is not None and ranks.group is not None:
        raise InputError("A checkpoint is for one process. Leave out the checkpoint or the ranks.")
    X, y = _beside_the_model(model, X, y, asked.device, may_be_empty=ranks.group is not None)
    if not (rows := ranks.merge(len(X))):
        raise InputError("The data is empty on every rank. Pass at least one row.")
    batch_size, seed = min(int(asked.batch_size or rows), rows), int(asked.seed) % 2**62
    agreed = {"lr": float(asked.lr), "epochs": int(asked.epochs), "momentum": float(asked.momentum)}
    agreed |= {"batch size": batch_size, "seed": seed}
    ranks.require_same(**agreed)
    own_seed = seed_for_call(model, seed + ranks.index)
    return Task(model, cost, asked, X, y, ranks, rows, batch_size, own_seed, agreed)


def _beside_the_model(
    model: nn.Module, X: Array, y: Array, device: Device | None, may_be_empty: bool
) -> tuple[Tensor, Tensor]:
    """The data on the model's device and in its type. A LinearModel widens to hold float64 data."""
    features, target = as_rows(X, y, may_be_empty)
    require_finite(features, "X", column_names(X))
    require_finite(target, "y", column_names(y))
    if device is not None:
        model.to(choose_device(device, next(model.parameters()).device, features.numel() > 2**24))
    like = next(model.parameters())
    wide = features.dtype in (torch.float64, torch.int64) and has_float64(like.device)
    if isinstance(model, LinearModel) and wide:
        model.double()
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())

    def convert(values: Tensor, may_be_indices: bool) -> Tensor:
        dtype = torch.int64 if may_be_indices and not values.is_floating_point() else like.dtype
        # Autograd refuses to save a tensor that was made in inference mode.
        return values.to(like.device, dtype, copy=values.is_inference())

    return convert(features, embeds), convert(target, True)
