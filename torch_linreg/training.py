"""`train`: the loop run literally, with the user's learning rate, on any nn.Module."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor, nn

from .arrays import Array, as_rows, column_names, require_count, require_finite
from .batches import Pair, Progress, epochs_of, while_finite
from .devices import Device, autograd_on, choose_device
from .divergence import Bowl, find_divergence
from .errors import InputError
from .history import History
from .loop import descend, sgd
from .model import LinearModel
from .model import cost as half_mse

Cost: TypeAlias = Callable[[Tensor, Tensor], Tensor]

MAX_WATCHED = 1000  # parameters in a model whose path the history keeps
MAX_PATH = 10_000_000  # numbers in that path


@autograd_on()
def train(
    model: nn.Module,
    X: Array,
    y: Array,
    *,
    lr: float,
    epochs: int,
    batch_size: int | None = None,
    momentum: float = 0.0,
    seed: int = 0,
    cost: Cost = half_mse,
    device: Device | None = None,
    progress: Progress | None = None,
) -> History:
    """Train `model` in place by θ ← θ − lr·∂cost(model(X), y)/∂θ, and return the history.

    A run that diverges raises DivergenceError, and puts the model back as it was.

    >>> model = LinearModel(1)
    >>> history = train(model, [1.0, 2.0, 3.0], [3.0, 5.0, 7.0], lr=0.3, epochs=500)
    >>> round(model.weight.item(), 6), round(model.bias.item(), 6)
    (2.0, 1.0)
    """
    _check_settings(model, lr, epochs, batch_size, momentum, seed)
    X, y = _prepare(model, X, y, device)
    batch_size = min(batch_size or len(X), len(X))
    steps = epochs * math.ceil(len(X) / batch_size)

    def objective(model: nn.Module, batch: Pair) -> Tensor:
        features, target = batch
        return cost(*_row_by_row(model(features), target))

    bowl = _bowl(model, X) if cost is half_mse else None
    rows_at_once = max(batch_size, 2**16) if bowl else batch_size
    size = sum(parameter.numel() for parameter in model.parameters())
    small = size <= MAX_WATCHED and size * steps <= MAX_PATH
    history = History(dict(model.named_parameters()) if small else {})
    start = {name: value.clone() for name, value in model.state_dict().items()}

    with _seeded(seed, X.device):
        start_cost = _cost_of_all_rows(model, objective, X, y, rows_at_once)
        if not math.isfinite(start_cost):
            raise InputError(
                f"The cost is {start_cost} before the first step. Check the model's starting "
                "values and the cost function, or scale the data down."
            )
        batches = while_finite(epochs_of(X, y, epochs, batch_size, seed), history, steps, progress)
        descend(model, objective, batches, sgd(lr, momentum), history)
        history.close(_cost_of_all_rows(model, objective, X, y, rows_at_once))

    error = find_divergence(
        history, start_cost, bowl, y, lr=lr, momentum=momentum, batch_size=batch_size
    )
    if error:
        model.load_state_dict(start)
        raise error
    return history


def _check_settings(
    model: nn.Module, lr: float, epochs: int, batch_size: int | None, momentum: float, seed: int
) -> None:
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise InputError("There is nothing to train. Pass an nn.Module with trainable parameters.")
    if not 0 < lr < math.inf:
        raise InputError(f"The learning rate is {lr}. Use a positive number, such as 0.01.")
    if not 0 <= momentum < 1:
        raise InputError(
            f"The momentum is {momentum}. Use a number from 0 to below 1, such as 0.9."
        )
    require_count(epochs, "epochs", least=0)
    require_count(seed, "seed", least=0)
    if batch_size is not None:
        require_count(batch_size, "batch_size")


def _prepare(model: nn.Module, X: Array, y: Array, device: Device | None) -> Pair:
    """The data on the model's device and in its type. A LinearModel widens to hold float64 data."""
    features, target = as_rows(X, y)
    require_finite(features, "X", column_names(X))
    require_finite(target, "y", column_names(y))
    if device is not None:
        model.to(choose_device(device, next(model.parameters()).device, features.numel() > 2**24))
    if isinstance(model, LinearModel) and features.dtype in (torch.float64, torch.int64):
        model.double()
    like = next(model.parameters())
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())

    def convert(values: Tensor, may_be_indices: bool) -> Tensor:
        dtype = torch.int64 if may_be_indices and not values.is_floating_point() else like.dtype
        # Autograd refuses to save a tensor that was made in inference mode.
        return values.to(like.device, dtype, copy=values.is_inference())

    return convert(features, embeds), convert(target, True)


def _row_by_row(prediction: Tensor, y: Tensor) -> Pair:
    """Give a one-column prediction y's shape, so that no cost function can broadcast the two."""
    if prediction.shape != y.shape and prediction.numel() == y.numel() == len(y):
        prediction = prediction.reshape(y.shape)
    # Whole numbers stay whole only as class labels, which have fewer axes than their logits.
    return prediction, y.to(prediction.dtype) if prediction.shape == y.shape else y


def _bowl(model: nn.Module, X: Tensor) -> Bowl | None:
    if type(model) not in (LinearModel, nn.Linear) or X.ndim != 2:
        return None
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    targets = len(model.get_parameter("weight"))
    return Bowl(X if "weight" in trainable else X[:, :0], "bias" in trainable, targets)


@torch.no_grad()
def _cost_of_all_rows(
    model: nn.Module,
    objective: Callable[[nn.Module, Pair], Tensor],
    X: Tensor,
    y: Tensor,
    rows_at_once: int,
) -> float:
    """Measured in evaluation mode, so that dropout adds no noise and no running statistic moves."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        batches = zip(X.split(rows_at_once), y.split(rows_at_once), strict=True)
        costs = [objective(model, batch) * (len(batch[0]) / len(X)) for batch in batches]
    finally:
        for layer, training in modes.items():
            layer.training = training
    if costs[0].numel() != 1:
        raise InputError(
            f"The cost function returned shape {tuple(costs[0].shape)}. "
            "Reduce it to one number, with .mean() for example."
        )
    return float(torch.stack(costs).sum())


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed what the model itself draws, such as dropout, and restore the caller's random state."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            generator.manual_seed(int(seed))
        yield
