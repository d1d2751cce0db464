"""Validation and early stopping, which happen between epochs."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

from ..errors import InputError, bad_option
from ..history import History
from .objective import any_rank_stops, share_buffers
from .scoring import Score, require_finite_batches
from .sources import BatchSource
from .state import has_overflowed, modes_restored, random_state_restored
from .task import Task

OnEpoch: TypeAlias = Callable[[Any, History], object]  # of the model and the history


class Validator:
    """A validator scores the held-out rows, keeps the best values and calls `on_epoch`."""

    def __init__(self, task: Task, history: History, on_epoch: OnEpoch | None) -> None:
        self.task = task
        self.history = history
        self.on_epoch = on_epoch
        self.best: dict[str, Any] = {}  # the model's state at the lowest validation cost
        if not callable(on_epoch) and on_epoch is not None:
            raise bad_option("on_epoch", repr(on_epoch), "Give a function of (model, history)")
        if task.held_out:
            _held_out_cost(task, task.held_out, task.quick_score)  # so that a fault costs no epoch
        elif task.settings.patience is not None:
            raise InputError("patience watches the held-out cost. Give validation=(X, y) as well.")

    def __call__(self) -> bool:
        """End an epoch, and return whether the run should stop."""
        share_buffers(self.task)
        if self.task.held_out:
            self._validate(self.task.held_out)
        stop = any_rank_stops(self.task, stop=self._call_on_epoch())
        patience = self.task.settings.patience
        return stop or (patience is not None and self._since_best() >= patience)

    def restore_best(self) -> None:
        if self.best:
            self.task.model.load_state_dict(self.best)
            torch.clear_autocast_cache()

    def _validate(self, held_out: BatchSource) -> None:
        history = self.history
        cost = _held_out_cost(self.task, held_out, self.task.score)
        history.validation = np.append(history.validation, cost)
        history.validated_at = np.append(history.validated_at, len(history))
        if self.task.settings.patience and self._since_best() == 0:
            self.best = copy.deepcopy(self.task.model.state_dict())

    def _since_best(self) -> int:
        """Count the epochs since the first with the lowest cost."""
        costs = np.fmin(self.history.validation, np.inf)  # NaN is never the best
        return len(costs) - 1 - int(costs.argmin())

    def _call_on_epoch(self) -> bool:
        """Call `on_epoch`. Only True stops the run, and not whatever else a lambda returns."""
        if self.on_epoch is None:
            return False
        self.history.mark()
        with modes_restored(self.task.model):
            answer = self.on_epoch(self.task.model.eval(), self.history)
        return getattr(answer, "dtype", type(answer)) in (bool, torch.bool) and bool(answer)


@contextmanager
def about_validation() -> Iterator[None]:
    """Say in any InputError that it is about the validation data."""
    try:
        yield
    except InputError as error:
        error.args = (f"In the validation data: {error}",)
        raise


@about_validation()
def _held_out_cost(
    task: Task, held_out: BatchSource, measure: Callable[[BatchSource], Score]
) -> float:
    """Return the validation cost, or raise if it is NaN through a fault of the data.

    Early stopping would take such a NaN for a lack of progress.
    """
    cost = measure(held_out).cost
    if math.isnan(cost) and not has_overflowed(task.model):
        with random_state_restored(task.feed.device):
            require_finite_batches(held_out.in_order())
        if not task.score(held_out).targets:
            raise InputError(
                "It gave nothing to score. Pass a source that can be read again, with labels that "
                "the cost does not ignore."
            )
    return cost
