"""Tell a run that diverged from one that is only noisy, and find the rate that would be stable."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from .devices import evaluating
from .errors import DivergenceError, InputError, LinregError, plain_memory_errors
from .history import History
from .model import LinearModel
from .model import cost as half_mse
from .ranks import Ranks
from .shapes import row_by_row

Cost: TypeAlias = Callable[[Tensor, Tensor], Tensor]

BLOW_UP = 10  # a cost this many times its start is beyond minibatch noise
STEADY_RISE = 10  # so are this many rises in a row, in a full-batch run
CHEAP_COLUMNS = 100  # up to here the stable rate costs about as much as a few steps


@dataclass(frozen=True)
class Bowl:
    """The quadratic cost of a linear model, as far as its trainable parameters see it."""

    X: Tensor  # (m, d), without columns if the weight is frozen
    bias: bool
    rows: int  # on all ranks
    ranks: Ranks
    divisor: float  # the Hessian is XᵀX/m over this

    def is_surely_stable(self, lr: float) -> bool:
        """The Hessian's trace bounds its eigenvalues, and costs one read, not a Gram matrix."""
        squares = sum(float(chunk.norm().double().square()) for chunk in self.X.split(4096))
        return lr * (sum(self.ranks.gather(squares)) / self.rows + self.bias) < 1.9 * self.divisor

    def stable_rate(self, lr: float, momentum: float, batch_size: int) -> float:
        """2(1 + β)/λ for the Hessian's largest eigenvalue λ: beyond it every run diverges.

        Minibatches can diverge below that, so if `lr` is below it they get a rate that is safe.
        """
        hessian, steepest_row = torch.zeros((), dtype=torch.float64, device=self.X.device), 0.0
        for chunk in self.X.split(4096):
            rows = torch.nn.functional.pad(chunk.double(), (0, int(self.bias)), value=1.0)
            hessian = hessian + rows.T @ rows / self.rows
            steepest_row = max(
                [steepest_row, *rows.square().sum(dim=1).topk(min(len(rows), 1))[0].tolist()]
            )
        hessian, steepest_row = self.ranks.sum(hessian), max(self.ranks.gather(steepest_row))
        if not hessian.isfinite().all():
            return 0.0
        largest = float(torch.linalg.eigvalsh(hessian)[-1])
        limit = 2 * (1 + momentum) * self.divisor / largest if largest else math.inf
        if lr > limit or batch_size >= self.rows or not largest:
            return limit
        return 2 * (1 - momentum) * self.divisor / (largest + (steepest_row - largest) / batch_size)


class DivergenceWatch:
    """Notes where a run starts, so that it can judge where the run ends."""

    def __init__(
        self, model: nn.Module, X: Tensor, y: Tensor, cost: Cost, batch_size: int, ranks: Ranks
    ) -> None:
        self.model, self.X, self.y, self.cost, self.batch_size = model, X, y, cost, batch_size
        self.ranks, self.rows = ranks, sum(ranks.gather(len(X)))
        if not self.rows:
            raise InputError("The data is empty on every rank. Pass at least one row.")
        self.bowl = _bowl(model, X, cost, self.rows, ranks)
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
        rows = max(self.batch_size, 2**16) if self.bowl else self.batch_size
        costs = []
        with evaluating(self.model):
            for X, y in zip(self.X.split(rows), self.y.split(rows), strict=True):
                if not len(X):
                    break
                cost = self.cost(*row_by_row((predict or self.model)(X), y))
                if not isinstance(cost, Tensor) or cost.numel() != 1:
                    raise InputError(
                        "The cost function must return one number as a tensor. End it with "
                        ".mean(), and without .item()."
                    )
                costs.append(cost * (len(X) / self.rows))
        return sum(self.ranks.gather(float(torch.stack(costs).sum()) if costs else 0.0))

    def raise_if_diverged(self, history: History, lr: float, momentum: float) -> None:
        """Raise whether or not the run got as far as overflow, and put the starting values back."""
        costs = np.append(history.cost, history.final_cost)
        finite = all(np.isfinite(values).all() for values in (costs, *history.parameters.values()))
        blew_up = not finite or self._blew_up(history.final_cost)
        full_batch, rose = self.batch_size >= self.rows, history.final_cost > self.start_cost
        rises, rate = costs[1:] > costs[:-1], None
        if self.bowl is None:
            steady = len(rises) >= 3 and rises[-STEADY_RISE:].all()
            diverged = blew_up or (full_batch and rose and steady)
        else:
            cheap = self.bowl.X.shape[1] <= CHEAP_COLUMNS
            suspect = rose or (full_batch and (cheap or rises.any()))
            if blew_up or (suspect and not self.bowl.is_surely_stable(lr)):
                rate = self.bowl.stable_rate(
                    lr, momentum, self.batch_size if blew_up else self.rows
                )
            diverged = (
                (rate is not None and lr > rate) or not finite or (blew_up and not full_batch)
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

    def _blew_up(self, final_cost: float) -> bool:
        """Jitter multiplies a cost that starts near 0, but stays below that of predicting 0."""
        if final_cost - self.start_cost <= (BLOW_UP - 1) * abs(self.start_cost):
            return False
        return not final_cost <= self.cost_of_all_rows(lambda X: torch.zeros_like(self.model(X)))


def _bowl(model: nn.Module, X: Tensor, cost: Cost, rows: int, ranks: Ranks) -> Bowl | None:
    mse = cost is nn.functional.mse_loss or (type(cost) is nn.MSELoss and cost.reduction == "mean")
    if type(model) not in (LinearModel, nn.Linear) or X.ndim != 2 or not (mse or cost is half_mse):
        return None
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    divisor = len(model.get_parameter("weight")) / (2 if mse else 1)
    return Bowl(X if "weight" in trainable else X[:, :0], "bias" in trainable, rows, ranks, divisor)


def _advice(lr: float, rate: float | None) -> str:
    if rate is None or not 0 < rate < lr:
        return f"Try {lr / 10:.2g}, or scale the columns and the target to about 1"
    digits = 5 if float(f"{rate:.5g}") < lr else 12
    return (
        f"On this data the rate is stable below {rate:.{digits}g}. Try {rate / 2:.2g}, or use fit "
        "without a rate: it needs none"
    )
