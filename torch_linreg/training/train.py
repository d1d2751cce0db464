"""`train`: the loop run literally, on any nn.Module, with the user's data and step."""

from typing import Any

from torch import nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import plain_memory_errors
from ..history import History
from ..loop import descend
from ..steps import Schedule, Step
from ..support.devices import Device, autograd_on
from ..support.files import PathLike
from ..support.ranks import Ranks
from ..support.tensors import Array, Progress
from .backward import Backward
from .checkpoints import resumable
from .epochs import Epochs
from .guard import guarded
from .objective import objective_of
from .preparing import prepared
from .refusals import LESS_MEMORY
from .review import OnEpoch, Review
from .saved_run import Run
from .settings import Settings, step_from
from .symmetry import require_a_start_that_can_move
from .task import Parts


@autograd_on()
def train(
    model: nn.Module,
    X: Any,
    y: Array | None = None,
    *,
    epochs: int,
    lr: float | Schedule | None = None,
    step: Step | None = None,
    batch_size: int | None = None,
    momentum: float = 0.0,
    cost: Cost = half_mse,
    validation: Any = None,
    patience: int | None = None,
    on_epoch: OnEpoch | None = None,
    seed: int = 0,
    device: Device | None = None,
    checkpoint: PathLike | None = None,
    group: Any = None,
    progress: Progress | None = None,
) -> History:
    """Train `model` in place by θ ← θ − lr·∂cost(model(X), y)/∂θ, or by `step`.

    Without y, X is a Dataset, a DataLoader or another source of (X, y) batches. A run that
    diverges raises DivergenceError, and puts the starting values back.

    >>> from torch_linreg import LinearModel
    >>> model = LinearModel(1)
    >>> history = train(model, [1.0, 2.0, 3.0], [3.0, 5.0, 7.0], lr=0.3, epochs=500)
    >>> round(model.weight.item(), 6), round(model.bias.item(), 6)
    (2.0, 1.0)
    """
    ranks = Ranks.beside(
        group, device, [*model.parameters()] if isinstance(model, nn.Module) else X
    )
    with ranks.failing_together(), plain_memory_errors(LESS_MEMORY):
        step = step_from(lr, momentum, step)
        settings = Settings(step, epochs, batch_size, patience, seed, device, checkpoint)
        with prepared(model, cost, X, y, validation, settings, ranks) as task:
            history = History(dict(model.named_parameters()))
            backward = Backward(task.feed.device)
            objective = objective_of(task, backward)
            require_a_start_that_can_move(task)
            review = Review(task, history, on_epoch)
            batches = Epochs(task, int(epochs), progress, review)

            parts = Parts(model, objective, batches, step, history)
            with (
                guarded(parts, task, review.restore_best) as parts,
                resumable(parts, Run(task, batches, review, backward, history)) as parts,
            ):
                descend(*parts)
    return history
