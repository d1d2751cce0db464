"""The model, its cost, and the cost's gradients. Read this first, then loop.py."""

import torch
from torch import Tensor, nn

from .arrays import Array, as_tensor, require_count
from .errors import InputError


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
        X = _features(self, X)
        bias = None if self.bias is None else self.bias.to(X.dtype)
        return nn.functional.linear(X, self.weight.to(X.dtype), bias)  # X wᵀ + b: (m, out)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


def cost(prediction: Array, y: Array) -> Tensor:
    """Cost = 1/(2m) Σ (h(xᵢ) − yᵢ)². With several targets, the mean of their costs.

    >>> cost(torch.tensor([[1.0], [5.0]]), torch.tensor([1.0, 3.0]))
    tensor(1.)
    """
    return _residual(prediction, y).square().mean() / 2


@torch.no_grad()
def analytic_gradients(model: LinearModel, X: Array, y: Array) -> tuple[Tensor, Tensor | None]:
    """∂Cost/∂w = 1/m Σ (h(xᵢ) − yᵢ) xᵢ and ∂Cost/∂b = 1/m Σ (h(xᵢ) − yᵢ), without autograd.

    They are shaped like the parameters; the second is None for a model without a bias.

    >>> analytic_gradients(LinearModel(1), torch.tensor([[2.0]]), torch.tensor([3.0]))
    (tensor([[-6.]]), tensor([-3.]))
    """
    X = _features(model, X)  # (m, in)
    residual = _residual(model(X), y)  # (m, out)
    dw = residual.T @ X.to(residual.dtype) / residual.numel()
    db = residual.sum(dim=0) / residual.numel()
    return dw.to(model.weight), None if model.bias is None else db.to(model.bias)


def _features(model: LinearModel, X: Array) -> Tensor:
    """X beside the model's parameters, in the more precise of their two types."""
    features = as_tensor(X, "X")
    if features.ndim == 1 and model.in_features == 1:
        features = features[:, None]
    if features.shape[-1:] != (model.in_features,):
        raise InputError(
            f"The model takes {model.in_features} columns but X has shape {tuple(features.shape)}. "
            "Give X one column per feature, or build the model with another in_features."
        )
    return features.to(model.weight.device, torch.promote_types(features.dtype, model.weight.dtype))


def _residual(prediction: Array, y: Array) -> Tensor:
    """h(x) − y, row by row. Left to broadcasting, (m, 1) − (m,) would be an m × m matrix."""
    h, target = as_tensor(prediction, "prediction"), as_tensor(y, "y")
    if h.shape != target.shape and {h.shape, target.shape} != {(h.numel(),), (h.numel(), 1)}:
        raise InputError(
            f"The prediction has shape {tuple(h.shape)} but y has shape {tuple(target.shape)}. "
            "Give y one row per row of X and one column per output of the model."
        )
    h = h if h.is_floating_point() else h.double()
    return h - target.to(h.device, torch.promote_types(h.dtype, target.dtype)).reshape(h.shape)
