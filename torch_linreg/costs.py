"""The cost, and beside it the formulas for its gradients."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from .model import LinearModel
from .support.dataframes import require_aligned
from .support.matching import features_for, matched
from .support.tensors import Array

Cost: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of a prediction and y: a mean over the rows


def cost(prediction: Array, y: Array) -> Tensor:
    """Cost = 1/(2m) Σ (h(xᵢ) − yᵢ)². With several targets, the mean of their costs.

    >>> cost(torch.tensor([[1.0], [5.0]]), torch.tensor([1.0, 3.0]))
    tensor(1.)
    """
    return half_square(*matched(prediction, y)).mean()


def half_square(h: Tensor, y: Tensor) -> Tensor:
    """Each row's cost, for the prediction h."""
    return torch.square(h - y) / 2


@torch.no_grad()
def analytic_gradients(model: LinearModel, X: Array, y: Array) -> tuple[Tensor, Tensor | None]:
    """∂Cost/∂w = 1/m Σ (h(xᵢ) − yᵢ) xᵢ and ∂Cost/∂b = 1/m Σ (h(xᵢ) − yᵢ), without autograd.

    They are shaped like the parameters; the second is None for a model without a bias.

    >>> analytic_gradients(LinearModel(1), torch.tensor([[2.0]]), torch.tensor([3.0]))
    (tensor([[-6.]]), tensor([-3.]))
    """
    require_aligned({"X": X, "y": y})
    X = features_for(model.weight, X)  # (m, in)
    h, y = matched(model(X), y)  # (m, out)
    residual = h - y
    dw = residual.T @ X.to(residual.dtype) / residual.numel()
    db = residual.sum(dim=0) / residual.numel()
    return dw.to(model.weight), None if model.bias is None else db.to(model.bias)
