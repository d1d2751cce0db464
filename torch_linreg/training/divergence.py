"""Tell a run that diverged from one that is only noisy, and find the rate that would be stable."""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import DivergenceError, InputError, LinregError
from ..history import History
from ..model import LinearModel
from ..support.matching import row_by_row
from ..support.memory import plain_memory_errors
from ..support.ranks import Ranks
from ..support.tensors import Floats
from .bowl import find_bowl
from .modes import evaluating

BLOW_UP = 10  # a cost this many times its start is beyond minibatch noise
STEADY_RISE = 10  # so are this many rises in a row, in a full-batch run
CHEAP_COLUMNS = 100  # up to here the stable rate costs about as much as a few steps


class DivergenceWatch:
    """Notes where a run starts, so that it can judge where the run ends."""

    def __init__(
        self, model: nn.Module, X: Tensor, y: Tensor, cost: Cost, batch_size: int, ranks: Ranks
    ) -> None:
        self.model, self.X, self.y, self.cost, self.batch_size = model, X, y, cost, batch_size
        self.ranks, self.rows = ranks, sum(ranks.gather(len(X)))
        if not self.rows:
            raise InputError("The data is empty on every rank. Pass at least one row.")
        try:
            with plain_memory_errors("a smaller batch_size or model"):
                self.start_cost = self.cost_of_all_rows()
        except LinregError:
            raise
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"The model and the cost function cannot take X of shape {tuple(X.shape)} and y of "
                f"shape {tuple(y.shape)}: {error}. Check the model's sizes and the cost."
            ) from error
        if not math.isfinite(self.start_cost):
            raise InputError(
                f"The cost is {self.start_cost} before the first step. Check the model's starting "
                "values and the cost function, or scale the data down."
            )
        self.start = copy.deepcopy(model.state_dict())

    def cost_of_all_rows(self, predict: Callable[[Tensor], Tensor] | None = None) -> float:
        rows = (
            max(self.batch_size, 2**16)
            if is_plain(self.model) and self.cost is half_mse
            else self.batch_size
        )
        costs = []
        with evaluating(self.model):
            for X, y in zip(self.X.split(rows), self.y.split(rows), strict=True):
                if not len(X):
                    break
                features = X if is_plain(self.model) else X.clone()
                cost = self.cost(*row_by_row((predict or self.model)(features), y.clone()))
                if not isinstance(cost, Tensor) or cost.numel() != 1:
                    raise InputError(
                        "The cost function must return one number as a tensor. End it with "
                        ".mean(), and without .item()."
                    )
                costs.append(cost * (len(X) / self.rows))
        return sum(self.ranks.gather(float(torch.stack(costs).sum()) if costs else 0.0))

    def raise_if_diverged(
        self, history: History, lr: float, momentum: float, go_on: Callable[[int], History]
    ) -> None:
        """Raise whether or not the run got as far as overflow, and put the starting values back.

        `go_on` takes so many further steps on all rows.
        """
        costs = np.append(history.cost, history.final_cost)
        finite = all(np.isfinite(values).all() for values in (costs, *history.parameters.values()))
        blew_up = not finite or self._blew_up(history.final_cost)
        full_batch, rose = self.batch_size >= self.rows, history.final_cost > self.start_cost
        rises, rate = costs[1:] > costs[:-1], None
        if not (full_batch or rose or blew_up):
            return
        if (bowl := find_bowl(self.model, self.X, self.y, self.cost, self.ranks)) is None:
            diverged = blew_up or (full_batch and rose and self._keeps_rising(costs, go_on))
        else:
            cheap = bowl.X.shape[1] <= CHEAP_COLUMNS
            suspect = rose or (full_batch and (cheap or rises.any()))
            if blew_up or (suspect and not bowl.is_surely_stable(lr)):
                rate = bowl.stable_rate(lr, momentum, self.batch_size if blew_up else self.rows)
            overshoots = full_batch and momentum > 0  # a stable run may, on its way
            diverged = (
                (rate is not None and lr > rate) or not finite or (blew_up and not overshoots)
            )
        if diverged:
            self.model.load_state_dict(self.start)
            end = f"{history.final_cost:.6g}" if finite else "overflow"
            raise DivergenceError(
                f"Training diverges at learning rate {lr:g}: in {len(history)} steps the cost went "
                f"from {self.start_cost:.6g} to {end}. {_advice(lr, rate)}.",
                history,
                rate,
            )

    def _keeps_rising(self, costs: Floats, go_on: Callable[[int], History]) -> bool:
        """A run too short to tell is taken further, and then put back where it ended."""
        if len(costs) <= STEADY_RISE and (costs[1:] > costs[:-1]).all():
            end = copy.deepcopy(self.model.state_dict())
            further, _ = go_on(STEADY_RISE + 2 - len(costs)).so_far()
            self.model.load_state_dict(end)
            costs = np.append(costs[:-1], further)
        return not (costs[1:] <= costs[:-1])[-STEADY_RISE:].any()

    def _blew_up(self, final_cost: float) -> bool:
        """Jitter multiplies a cost that starts near 0, but stays below that of predicting 0."""
        if final_cost - self.start_cost <= (BLOW_UP - 1) * abs(self.start_cost):
            return False
        return not final_cost <= self.cost_of_all_rows(lambda X: torch.zeros_like(self.model(X)))


def is_plain(model: nn.Module) -> bool:
    """Such a model leaves its input alone. Any other may have a layer that works in place."""
    return type(model) in (LinearModel, nn.Linear) and not model._forward_pre_hooks


def _advice(lr: float, rate: float | None) -> str:
    if rate is None or not 0 < rate < lr:
        return f"Try {lr / 10:.2g}, or scale the columns and the target to about 1"
    digits = 5 if float(f"{rate:.5g}") < lr else 12
    return (
        f"On this data the rate is stable below {rate:.{digits}g}. Try {rate / 2:.2g}, or use fit "
        "without a rate: it needs none"
    )
