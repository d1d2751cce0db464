"""Tell a run that diverged from one that is only noisy, and find the rate that would be stable."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .errors import DivergenceError
from .history import History

BLOW_UP = 10  # a cost this many times its start is beyond minibatch noise
STEADY_RISE = 10  # so are this many rises in a row, in a full-batch run
CHEAP_COLUMNS = 100  # up to here the stable rate costs about as much as a few steps


@dataclass(frozen=True)
class Bowl:
    """The quadratic cost of a linear model, as far as its trainable parameters see it."""

    X: Tensor  # (m, d), without columns if the weight is frozen
    bias: bool
    targets: int

    def stable_rate(self, lr: float, momentum: float, batch_size: int) -> float:
        """2(1 + β)/λ for the Hessian's largest eigenvalue λ: beyond it every run diverges.

        Minibatches can diverge below that, so if `lr` is below it they get a rate that is safe.
        """
        hessian, steepest_row = torch.zeros((), dtype=torch.float64, device=self.X.device), 0.0
        for chunk in self.X.split(4096):
            rows = torch.nn.functional.pad(chunk.double(), (0, int(self.bias)), value=1.0)
            hessian = hessian + rows.T @ rows / len(self.X)
            steepest_row = max(steepest_row, float(rows.square().sum(dim=1).max()))
        if not hessian.isfinite().all():
            return 0.0
        largest = float(torch.linalg.eigvalsh(hessian)[-1])
        limit = 2 * (1 + momentum) * self.targets / largest if largest else math.inf
        if lr > limit or batch_size >= len(self.X) or not largest:
            return limit
        return 2 * (1 - momentum) * self.targets / (largest + (steepest_row - largest) / batch_size)


def find_divergence(
    history: History,
    start_cost: float,
    bowl: Bowl | None,
    y: Tensor,
    *,
    lr: float,
    momentum: float,
    batch_size: int,
) -> DivergenceError | None:
    """The error to raise if the finished run diverged, whether or not it got as far as overflow."""
    costs = np.append(history.cost, history.final_cost)
    finite = all(np.isfinite(values).all() for values in (costs, *history.parameters.values()))
    full_batch = batch_size >= len(y)
    # At an exact fit the cost is rounding noise, which can grow many times over and mean nothing.
    noise = torch.finfo(torch.float32).eps ** 2 * 1e3 * float(y.double().square().mean())
    rise = history.final_cost - start_cost - noise
    rising = costs[1:] > costs[:-1]
    diverged = not finite or rise > (BLOW_UP - 1) * abs(start_cost)

    rate = None
    if bowl is None:
        diverged |= full_batch and rise > 0 and rising[-STEADY_RISE:].sum() == STEADY_RISE
    elif (
        diverged or rise > 0 or (full_batch and (rising.any() or bowl.X.shape[1] <= CHEAP_COLUMNS))
    ):
        rate = bowl.stable_rate(lr, momentum, batch_size if diverged else len(y))
        diverged = lr > rate or not finite or (diverged and not full_batch)
    if not diverged:
        return None

    end = f"{history.final_cost:.6g}" if finite else "overflow"
    advice = (
        f"On this data the rate is stable below {rate:.5g}. Try {rate / 2:.2g}, or use fit without "
        "a rate: it needs none"
        if rate is not None and 0 < rate < lr
        else f"Try {lr / 10:.2g}, or scale the columns and the target to about 1"
    )
    return DivergenceError(
        f"Training diverges at learning rate {lr:g}: in {len(history)} steps the cost went from "
        f"{start_cost:.6g} to {end}. {advice}.",
        history,
        rate,
    )
