"""`train`: the loop run literally, with the user's learning rate, on any nn.Module."""

from functools import partial
from typing import Any

from torch import nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import plain_memory_errors
from ..history import History
from ..loop import descend
from ..steps import sgd
from ..support.devices import Device, autograd_on
from ..support.files import PathLike
from ..support.ranks import Ranks
from ..support.tensors import Array, Progress
from .checkpoints import resumable
from .divergence import guarded
from .epochs import Epochs
from .lockstep import in_lockstep
from .modes import in_training_mode
from .randomness import seeded
from .scoring import LESS_MEMORY, cost_of_batch
from .task import Parts, Settings, prepare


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

    >>> from torch_linreg import LinearModel
    >>> model = LinearModel(1)
    >>> history = train(model, [1.0, 2.0, 3.0], [3.0, 5.0, 7.0], lr=0.3, epochs=500)
    >>> round(model.weight.item(), 6), round(model.bias.item(), 6)
    (2.0, 1.0)
    """
    with (ranks := Ranks(group)).failing_together(), plain_memory_errors(LESS_MEMORY):
        settings = Settings(lr, epochs, batch_size, momentum, seed, device, checkpoint)
        task = prepare(model, cost, X, y, settings, ranks)  # the data, beside the model
        batches = Epochs(task, int(epochs), progress)
        objective = partial(cost_of_batch, cost)
        step = sgd(lr, momentum)
        history = History(dict(model.named_parameters()))

        parts = in_lockstep(Parts(model, objective, batches, step, history), ranks)
        with (
            seeded(task.seed, task.X.device),
            in_training_mode(model),
            guarded(parts, task) as parts,
            resumable(parts, task, batches, step) as parts,
        ):
            descend(*parts)
    return history
