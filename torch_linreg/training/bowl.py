"""The quadratic cost of a linear model, and the learning rate at which descent on it is stable."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..support.devices import outside_autocast
from ..support.ranks import Ranks
from ..support.tensors import Batch, within_reach_of_float64
from .modes import holding
from .scoring import cost_of_batch
from .task import Task

PROBE_ROWS = 256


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
        norms = torch.stack([part.norm() for part in self.X.split(4096)])
        squares = float(norms.cpu().double().square().sum())
        return lr * (self.ranks.merge(squares) / self.rows + self.bias) < 1.9 * self.divisor

    def stable_rate(self, lr: float, momentum: float, batch_size: int) -> float:
        """2(1 + β)/λ for the Hessian's largest eigenvalue λ: beyond it every run diverges.

        Minibatches can diverge below that, so if `lr` is below it they get a rate that is safe.
        """
        X = within_reach_of_float64(self.X)
        hessian = steepest = torch.zeros((), dtype=torch.float64, device=X.device)
        for part in X.split(4096):
            rows = torch.nn.functional.pad(part.double(), (0, int(self.bias)), value=1.0)
            hessian = hessian + rows.T @ rows / self.rows
            steepest = torch.cat([steepest[None], rows.square().sum(dim=1)]).max()
        hessian = self.ranks.merge(hessian)
        steepest_row = self.ranks.merge(float(steepest), max)
        if not hessian.isfinite().all():
            return 0.0
        largest = float(torch.linalg.eigvalsh(hessian)[-1])
        limit = 2 * (1 + momentum) * self.divisor / largest if largest else math.inf
        if lr > limit or batch_size >= self.rows or not largest:
            return limit
        return 2 * (1 - momentum) * self.divisor / (largest + (steepest_row - largest) / batch_size)


def find_bowl(task: Task) -> Bowl | None:
    """By what the model and the cost compute, whatever their types."""
    if (arrays := task.arrays) is None:
        return None
    own = dict(task.model.named_parameters())
    X = arrays.X
    y = arrays.y
    shaped = own.keys() - {"bias"} == {"weight"} and own["weight"].shape[1:] == X.shape[1:]
    shaped = shaped and X.ndim == 2 and X.is_floating_point()
    if not all(task.ranks.gather(shaped)) or list(task.model.buffers()):
        return None
    probe = task.model, X[:PROBE_ROWS], y[:PROBE_ROWS], task.cost
    found = task.ranks.merge([_multiple(*probe)] if len(X) else [])
    if not all(found):
        return None
    trainable = {name for name, parameter in own.items() if parameter.requires_grad}
    divisor = len(own["weight"]) / (found[0] or 1)
    columns = X if "weight" in trainable else X[:, :0]
    return Bowl(columns, "bias" in trainable, arrays.rows, task.ranks, divisor)


def _multiple(model: nn.Module, X: Tensor, y: Tensor, cost: Cost) -> float | None:
    """c, if cost(model(X), y) is c times half the mean square of X wᵀ + b − y, near and far."""
    own = dict(model.named_parameters())
    generator = torch.Generator().manual_seed(0)
    ratios = []
    try:
        with torch.no_grad(), outside_autocast(X.device)():
            # A sum over the rows is no fixed multiple of their mean, so their number varies too.
            for size, rows in (0.01, len(X)), (1.0, 2), (100.0, len(X)), (-1e4, len(X)):
                draw = partial(torch.randn, generator=generator, device="cpu")
                values = {name: size * draw(p.shape).to(p) for name, p in own.items()}
                values["weight"] /= X.abs().sum(dim=1).mean().clamp(min=1)
                prediction = nn.functional.linear(X[:rows], values["weight"], values.get("bias"))
                if (squares := half_mse(prediction, y[:rows])).isfinite():
                    batch = Batch(X[:rows].clone(), y[:rows].clone())
                    with holding(model, values):
                        ratios.append(float(cost_of_batch(cost, model, batch) / squares))
    except Exception:  # whatever cannot take these rows and values is something else
        return None
    alike = all(math.isclose(ratio, ratios[0], rel_tol=1e-5) for ratio in ratios)
    return ratios[0] if alike and ratios and 0 < ratios[0] < math.inf else None
