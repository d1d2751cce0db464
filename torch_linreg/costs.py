"""The costs, and beside each the formula for its gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from .errors import InputError, bad_option, require_positive, require_share
from .model import LinearModel
from .support.matching import features_for, in_domain, matched, matched_classes
from .support.tensors import Array, require_aligned

Cost: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of a prediction and y: a mean over the rows

KINDS: dict[str, type["RowCost"]] = {}  # every RowCost, by the name that `named` takes
HUBER_WIDTH = 1.345 / 0.6744897501960817  # times the median |r|: 1.345 standard deviations


def cost(prediction: Array, y: Array) -> Tensor:
    """Cost = 1/(2m) Σ (h(xᵢ) − yᵢ)². With several targets, the mean of their costs.

    >>> cost(torch.tensor([[1.0], [5.0]]), torch.tensor([1.0, 3.0]))
    tensor(1.)
    """
    return half_square(*matched(prediction, y)).mean()


def half_square(h: Tensor, y: Tensor) -> Tensor:
    """Return each row's cost, for the prediction h."""
    return torch.square(h - y) / 2


@torch.no_grad()
def analytic_gradients(
    model: LinearModel, X: Array, y: Array, of: Cost = cost
) -> tuple[Tensor, Tensor | None]:
    """∂Cost/∂w = 1/m Σ (h(xᵢ) − yᵢ) xᵢ and ∂Cost/∂b = 1/m Σ (h(xᵢ) − yᵢ), without autograd.

    They are shaped like the parameters; the second is None for a model without a bias. For one
    `of` the costs below, its slope takes the place of h − y.

    >>> analytic_gradients(LinearModel(1), torch.tensor([[2.0]]), torch.tensor([3.0]))
    (tensor([[-6.]]), tensor([-3.]))
    """
    require_aligned({"X": X, "y": y})
    X = features_for(model.weight, X)  # (m, in)
    if not isinstance(formula := squares if of is cost else of, RowCost):
        raise InputError("Only the costs in torch_linreg.costs have a formula. Use autograd.")
    h, y = formula.paired(model(X), y)  # (m, out)
    slope = formula.slope(h, y) / formula.of_rows(h, y).numel()
    dw = slope.T @ X.to(slope.dtype)
    db = slope.sum(dim=0)
    return dw.to(model.weight), None if model.bias is None else db.to(model.bias)


class RowCost(ABC):
    """Called like `cost`, it is the mean of a formula over the rows."""

    paired = staticmethod(matched)
    domain = -math.inf, math.inf  # of y
    takes_classes = False  # whether h has a column for each class, which y names or has shares of

    def __init_subclass__(cls) -> None:
        KINDS.setdefault(cls.__name__.lower(), cls)

    def __call__(self, prediction: Array, y: Array) -> Tensor:
        h, y = self.paired(prediction, y)
        return self.of_rows(h, in_domain(self, h, y)).mean()

    @abstractmethod
    def of_rows(self, h: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def slope(self, h: Tensor, y: Tensor) -> Tensor:
        """Return ∂cost/∂h for each row, by formula."""

    def expected(self, h: Tensor) -> Tensor:
        """Return what h says of y."""
        return h

    def __str__(self) -> str:
        """Spell the cost as the command's --cost takes it."""
        settings = (f":{value}" for value in vars(self).values() if value is not None)
        return type(self).__name__.lower() + "".join(settings)


class Likelihood(RowCost):
    """The cost is minus the log probability of y, and h is its natural parameter.

    So its slope is what h expects of y, less y. Under another link, such as the probit, it is not.
    """

    def slope(self, h: Tensor, y: Tensor) -> Tensor:
        return self.expected(h) - y


@dataclass(frozen=True)
class Squares(RowCost):
    """This is `cost`, in the same form as the others."""

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        return half_square(h, y)

    def slope(self, h: Tensor, y: Tensor) -> Tensor:
        return h - y


@dataclass(frozen=True)
class Logistic(Likelihood):
    """A row costs −y log p − (1 − y) log(1 − p), for p = 1 / (1 + e⁻ʰ). Its slope is p − y."""

    domain = 0, 1

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        return y * softplus(-h, threshold=40) + (1 - y) * softplus(h, threshold=40)

    def expected(self, h: Tensor) -> Tensor:
        return h.sigmoid()


@dataclass(frozen=True)
class Softmax(Likelihood):
    """A row costs −log p(y), for p = eʰ / Σ eʰ. y is a class, or has a share for each."""

    paired = staticmethod(matched_classes)
    takes_classes = True

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        if y.ndim > 1:
            return -(y * h.log_softmax(dim=1)).sum(dim=1, keepdim=True)
        others = h.scatter(1, y[:, None], -math.inf).logsumexp(dim=1, keepdim=True)
        return softplus(others - h.gather(1, y[:, None]), threshold=40)  # precise as p nears 1

    def slope(self, h: Tensor, y: Tensor) -> Tensor:
        return super().slope(h, y if y.ndim > 1 else one_hot(y, h.shape[1]))

    def expected(self, h: Tensor) -> Tensor:
        return h.softmax(dim=1)


@dataclass(frozen=True)
class Poisson(Likelihood):
    """A row costs eʰ − y h, for a count y and the rate eʰ. Its slope is eʰ − y."""

    domain = 0, math.inf

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        return h.exp() - y * h

    def expected(self, h: Tensor) -> Tensor:
        return h.exp()


@dataclass(frozen=True)
class Huber(RowCost):
    """A row costs r²/2 up to δ, and δ(|r| − δ/2) beyond, so that an outlier pulls no harder.

    By default δ is 1.345 robust standard deviations of the residuals, whatever their units.
    """

    delta: float | None = None

    def __post_init__(self) -> None:
        if self.delta is not None:
            require_positive(self.delta, "Huber's delta", 1.0)

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        size = (h - y).abs()
        delta = self._delta(h - y)
        return torch.where(size <= delta, half_square(h, y), delta * (size - delta / 2))

    def slope(self, h: Tensor, y: Tensor) -> Tensor:
        return (h - y).sign() * (h - y).abs().clamp(max=self._delta(h - y))

    def _delta(self, residuals: Tensor) -> Tensor | float:
        if self.delta is not None:
            return self.delta
        sizes = residuals.detach().abs().sort(dim=0).values
        median = (sizes[(len(sizes) - 1) // 2] + sizes[len(sizes) // 2]) / 2
        return HUBER_WIDTH * torch.where(median > 0, median, sizes.mean(dim=0))


@dataclass(frozen=True)
class Quantile(RowCost):
    """A row costs q(y − h) above the line, and (1 − q)(h − y) below. A share q ends below."""

    q: float

    def __post_init__(self) -> None:
        require_share(self.q, "The quantile", 0.9)

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        return (self.q - 0.5) * (y - h) + (y - h).abs() / 2

    def slope(self, h: Tensor, y: Tensor) -> Tensor:
        return 0.5 - self.q + (h - y).sign() / 2


squares = Squares()
logistic = Logistic()
softmax = Softmax()
poisson = Poisson()
huber = Huber
quantile = Quantile


def named(text: str) -> RowCost:
    """Return the cost that prints like this.

    >>> named("quantile:0.9") == quantile(0.9)
    True
    """
    name, _, setting = text.strip().lower().partition(":")
    try:
        make: Callable[..., RowCost] = KINDS[name]
        return make(float(setting)) if setting else make()
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        choices = "squares, logistic, softmax, poisson, huber, or a quantile like quantile:0.9"
        raise bad_option("cost", repr(text), f"Use {choices}") from None
