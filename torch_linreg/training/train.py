"""`train`: the loop run literally, with the user's learning rate, on any nn.Module."""

import math
import numbers
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import InputError
from ..history import History
from ..loop import descend, sgd
from ..model import LinearModel
from ..support.dataframes import Array, column_names
from ..support.devices import Device, autograd_on, choose_device
from ..support.files import PathLike
from ..support.matching import row_by_row
from ..support.memory import plain_memory_errors
from ..support.ranks import Ranks
from ..support.tensors import as_rows, require_count, require_finite
from .batches import Epochs, Pair, Progress, while_finite
from .divergence import DivergenceWatch, is_plain
from .lockstep import Objective, shared_objective, shared_step, start_alike
from .modes import learning, with_fresh_weights
from .randomness import seed_for_call, seeded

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
    checkpoint: PathLike | None = None,
    group: Any = None,
    progress: Progress | None = None,
) -> History:
    """Train `model` in place by θ ← θ − lr·∂cost(model(X), y)/∂θ, and return the history.

    A run that diverges raises DivergenceError, and puts the starting values back.

    >>> model = LinearModel(1)
    >>> history = train(model, [1.0, 2.0, 3.0], [3.0, 5.0, 7.0], lr=0.3, epochs=500)
    >>> round(model.weight.item(), 6), round(model.bias.item(), 6)
    (2.0, 1.0)
    """
    ranks = Ranks(group)
    with ranks.failing_together(), plain_memory_errors("a smaller batch_size or model"):
        _check_settings(model, lr, epochs, batch_size, momentum, seed)
        if checkpoint is not None and group is not None:
            raise InputError(
                "A checkpoint is for one process. Leave out the checkpoint or the ranks."
            )
        X, y = _prepare(model, X, y, device, may_be_empty=group is not None)
        rows, seed = max(sum(ranks.gather(len(X))), 1), int(seed) % 2**62
        batch_size = min(int(batch_size or rows), rows)
        settings = {"lr": float(lr), "epochs": int(epochs), "momentum": float(momentum)}
        settings |= {"batch size": batch_size, "seed": seed}
        ranks.require_same(**settings)
        own_seed = seed_for_call(model, seed + ranks.index)
        schedule = Epochs(X, y, int(epochs), batch_size, own_seed, rows, copy=not is_plain(model))

        def own_objective(model: nn.Module, batch: Pair) -> Tensor:
            features, target = batch
            return cost(*row_by_row(model(features), target))

        velocities: dict[Tensor, Tensor] = {}
        objective: Objective = own_objective
        step = sgd(lr, momentum, velocities)
        if group is not None:
            start_alike(model, ranks)
            objective, step = shared_objective(objective, ranks), shared_step(step, ranks)

        def go_on(steps: int) -> History:
            further = with_fresh_weights((X.clone(), y.clone()) for _ in range(steps))
            descend(model, objective, further, step, trial := History({}))
            return trial

        with seeded(own_seed, X.device), learning(model), ExitStack() as stack:
            watch = DivergenceWatch(model, X, y, cost, batch_size, ranks)
            history = _new_history(model, schedule.steps)
            batches = while_finite(model, schedule, history, progress)
            if checkpoint is not None:
                from .checkpoints import Checkpoint, identify

                identity = settings | identify(watch)
                saver = Checkpoint(checkpoint, identity, model, velocities, schedule, history)
                stack.enter_context(saver.deferring_interrupts())
                saver.resume()
                batches = saver.between(batches)

            descend(model, objective, with_fresh_weights(batches), step, history)

            history.close(watch.cost_of_all_rows())
            watch.raise_if_diverged(history, lr, momentum, go_on)
    return history


def _new_history(model: nn.Module, steps: int) -> History:
    size = sum(parameter.numel() for parameter in model.parameters())
    small = size <= MAX_WATCHED and size * steps <= MAX_PATH
    return History(dict(model.named_parameters()) if small else {})


def _check_settings(
    model: nn.Module, lr: float, epochs: int, batch_size: int | None, momentum: float, seed: int
) -> None:
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise InputError("There is nothing to train. Pass an nn.Module with trainable parameters.")
    if any(not nn.parameter.is_lazy(p) and p.is_inference() for p in model.parameters()):
        raise InputError(
            "The model was built in inference_mode, so has no gradients. Build it outside."
        )
    if not isinstance(lr, numbers.Real | Tensor) or not 0 < lr < math.inf:
        raise InputError(f"The learning rate is {lr}. Use a positive number, such as 0.01.")
    if not 0 <= momentum < 1:
        raise InputError(
            f"The momentum is {momentum}. Use a number from 0 to below 1, such as 0.9."
        )
    require_count(epochs, "epochs", least=0)
    require_count(seed, "seed", least=0)
    if batch_size is not None:
        require_count(batch_size, "batch_size")


def _prepare(
    model: nn.Module, X: Array, y: Array, device: Device | None, may_be_empty: bool
) -> Pair:
    """The data on the model's device and in its type. A LinearModel widens to hold float64 data."""
    features, target = as_rows(X, y, may_be_empty)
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
