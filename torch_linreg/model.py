"""The model. Read this first, then costs.py and loop.py."""

import torch
from torch import Tensor, nn

from .errors import require_count
from .support.matching import features_for

torch.fx.wrap("features_for")  # which looks at values, and so must be one node of a traced graph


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
        self.in_features = in_features
        self.out_features = out_features
        start = torch.randn if random else torch.zeros
        self.weight = nn.Parameter(start(out_features, in_features))
        self.bias = nn.Parameter(start(out_features)) if bias else None

    def forward(self, X: Tensor) -> Tensor:
        w: Tensor = self.weight
        b: Tensor | None = self.bias
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            X = features_for(w, X)  # from any array, in the more precise of their types
            w = w.to(X.dtype)
            b = None if b is None else b.to(X.dtype)
        return nn.functional.linear(X, w, b)  # X wᵀ + b: (m, out)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
