"""Between epochs: score the held-out rows, keep the best values, and decide whether to stop."""

import copy
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from ..errors import InputError
from ..history import History
from .lockstep import share_buffers
from .modes import has_overflowed, modes_restored
from .scoring import Score, require_finite_batches
from .sources.indexed import InMemory
from .task import Task

OnEpoch: TypeAlias = Callable[[Any, History], object]  # of the model and the history


class Review:
    def __init__(self, task: Task, history: History, on_epoch: OnEpoch | None) -> None:
        self.task, self.history, self.on_epoch = task, history, on_epoch
        self.best: dict[str, Any] = {}  # the model's state at the lowest validation cost
        self.may_be_stopped = any(task.ranks.gather(on_epoch is not None))
        if task.held_out:
            self._checked(task.glance(task.held_out), whole=isinstance(task.held_out, InMemory))
        elif task.settings.patience is not None:
            raise InputError("patience watches the held-out cost. Give validation=(X, y) as well.")

    def __call__(self, epochs: int) -> bool:
        share_buffers(self.task)
        if self.task.held_out and len(self.history.validation) < epochs:  # or on_epoch was cut off
            self._validate()
        asked = self.may_be_stopped and any(self.task.ranks.gather(self._ask()))
        patience = self.task.settings.patience
        return asked or (patience is not None and self._since_best() >= patience)

    def restore_best(self) -> None:
        if self.best:
            self.task.model.load_state_dict(self.best)
            torch.clear_autocast_cache()
            self.history.mark()

    def _validate(self) -> None:
        history = self.history
        cost = self._checked(self.task.score(self.task.held_out), whole=True)
        history.validation = np.append(history.validation, cost)
        history.validated_at = np.append(history.validated_at, len(history))
        if self.task.settings.patience and self._since_best() == 0:
            self.best = copy.deepcopy(self.task.model.state_dict())

    def _since_best(self) -> int:
        """Epochs since the first with the lowest cost."""
        costs = np.fmin(self.history.validation, np.inf)  # NaN is never the best
        return len(costs) - 1 - int(costs.argmin())

    def _checked(self, score: Score, whole: bool) -> float:
        if self.task.held_out and not math.isfinite(score.cost):
            require_finite_batches(self.task.held_out.in_order(), "validation data")
        if whole and not score.targets and not has_overflowed(self.task.model):
            raise InputError(
                "The validation data gave nothing to score. Pass a source that can be read "
                "again, with labels that the cost does not ignore."
            )
        return score.cost

    def _ask(self) -> bool:
        """Only True stops the run, and not whatever else a lambda happens to return."""
        if self.on_epoch is None:
            return False
        self.history.mark()
        with modes_restored(self.task.model):
            answer = self.on_epoch(self.task.model.eval(), self.history)
        return getattr(answer, "dtype", type(answer)) in (bool, torch.bool) and bool(answer)
