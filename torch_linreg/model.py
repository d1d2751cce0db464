"""The model, its cost, and the cost's gradients. Read this first, then loop.py."""

import torch
from torch import Tensor, nn

from .support.matching import features_for, matched
from .support.tensors import Array, require_aligned, require_count


class LinearModel(nn.Module):
    """h(x) = w·x + b, starting from zeros, or from standard normal draws if `random`.

    >>> model = LinearModel(2)
    >>> model(torch.ones(3, 2)).shape
    torch.Size([3, 1])
    """

    def __init__(
        self, in_features: int, out_features: int = 1, bias: bool = True, *, random: bool = False
    ) -> None:
        super().__init__()
        require_count(in_features, "in_features", least=0)
        require_count(out_features, "out_features")
        self.in_features, self.out_features = in_features, out_features
        start = torch.randn if random else torch.zeros
        self.weight = nn.Parameter(start(out_features, in_features))
        self.bias = nn.Parameter(start(out_features)) if bias else None

    def forward(self, X: Array) -> Tensor:
        X = features_for(self.weight, X)
        bias = None if self.bias is None else self.bias.to(X.dtype)
        return nn.functional.linear(X, self.weight.to(X.dtype), bias)  # X wᵀ + b: (m, out)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


def cost(prediction: Array, y: Array) -> Tensor:
    """Cost = 1/(2m) Σ (h(xᵢ) − yᵢ)². With several targets, the mean of their costs.

    >>> cost(torch.tensor([[1.0], [5.0]]), torch.tensor([1.0, 3.0]))
    tensor(1.)
    """
    h, y = matched(prediction, y)
    return torch.mean(torch.square(h - y)) / 2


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
