"""The family of each cost in costs.py."""

from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..costs import HUBER_WIDTH, Huber, Logistic, Poisson, Quantile, Softmax, Squares
from ..errors import InputError, option
from ..rows.order import median, quantiles
from ..rows.source import Rows
from ..support.tensors import Floats, Native, in_torch, in_type, library, native
from .family import Family, LikelihoodFamily, Target, family_for, require_few_outputs, y_range

NORMAL = NormalDist()


@family_for(Squares)
class SquaresFamily(Family):
    """All the columns of y are fitted at once, and the statistics come from sums."""

    is_quadratic = True
    tests_by_t = True
    of_residuals = True

    def targets(self, rows: Rows, intercept: bool) -> list[Target]:
        return []


def squares_by_column(rows: Rows, intercept: bool) -> list[Target]:
    """Return targets that fit squares as any other cost, for columns too many to condense."""
    return Family.targets(SquaresFamily(Squares()), rows, intercept)


@family_for(Logistic)
class LogisticFamily(LikelihoodFamily):
    has_natural_link = True
    is_classifier = True
    has_known_dispersion = True
    needs_trials = True
    effect_on = "the log odds"

    def link(self, mean: Floats) -> Floats:
        return np.log(mean / (1 - mean))

    def information(self, h: Tensor) -> Tensor:
        return h.sigmoid() * (-h).sigmoid()

    def own_curvatures(self, h: Tensor, y: Tensor) -> Tensor:
        return self.information(h)

    def log_constant(self, y: Tensor, sizes: Tensor, dispersion: float) -> Tensor:
        return _log_orderings(sizes, torch.cat([1 - y, y], dim=1))

    def measures(self, h: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"log loss": self.of_rows(h, y), "accuracy": torch.where(h > 0, y, 1 - y)}


@family_for(Softmax)
class SoftmaxFamily(LikelihoodFamily):
    """y is one column of classes, or has a column of shares for each class."""

    is_classifier = True
    has_output_per_class = True
    multiplies_by_curvature = True
    has_known_dispersion = True
    needs_trials = True
    effect_on = "a class's log odds"

    def targets(self, rows: Rows, intercept: bool) -> list[Target]:
        least, most, mean = y_range(rows)
        target = Target(self, slice(None), mean, float((most - least).max()) or 1.0)
        if len(mean) == 1:
            target = target.by_class(rows)
        elif least.min() < 0 or abs(mean.sum() - 1) > 1e-3:
            raise InputError(
                "With a column for each class, softmax needs shares that are zero or more and add "
                "up to 1 in each row. If a row may be in several classes, give "
                f"{option('cost', 'logistic')}."
            )
        k = target.outputs
        require_few_outputs(rows, k)
        # Adding the same to every h changes nothing.
        flat = torch.full((k, 1), k**-0.5, dtype=torch.float64, device=rows.device)
        return [replace(target, flat=flat)]

    def total(self, h: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return super().total(h, y, weights) if y.ndim > 1 else self.slopes(h, y, weights)[0]

    def slopes(self, h: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take p − y by formula, in h's own type and memory, and with one exponential."""
        if y.ndim > 1:
            return super().slopes(h, y, weights)
        H = native(h).T
        xp = library(H)
        own = native(y), xp.arange(len(y), device=H.device)
        H -= xp.amax(H, 0)
        behind = -in_type(H[own], torch.float64)
        xp.exp(H, out=H)
        share = H[own]
        H[own] = 0
        others = H.sum(0)  # on its own, so that it keeps its digits as p nears 1
        H[own] = -others
        H /= share + others
        each = behind + xp.log1p(in_type(share - 1 + others, torch.float64))
        if weights is not None:
            each *= native(weights)[:, 0]
        total = each.sum()[None]  # since NumPy's scalars do not become tensors
        return in_torch(total)[0], h

    def own_curvatures(self, h: Tensor, y: Tensor) -> Tensor:
        P = _as_probabilities(h)
        P *= 1 - P
        return h

    def curvature_times(self, h: Tensor, y: Tensor) -> Callable[[Floats], Floats]:
        P = _as_probabilities(h)

        def times(moves: Floats) -> Floats:
            moves *= P
            moves -= P * np.add.reduce(moves)
            return moves

        return times

    def strata(self, y: Floats) -> NDArray[np.int64]:
        if y.shape[1] > 1:
            return np.asarray(y.argmax(axis=1))
        return np.where((y == y.round()) & (abs(y) < 2**53), y, 2**53).astype(np.int64)[:, 0]

    def link(self, mean: Floats) -> Floats:
        return np.log(mean)

    def information(self, h: Tensor) -> Tensor:
        """Return diag(p) − p pᵀ, in a form that keeps its digits as one p nears 1."""
        p = h.softmax(dim=1)
        between = (p[:, :, None] * p[:, None]).diagonal_scatter(0 * p, 0, 1, 2)
        return between.sum(dim=2).diag_embed() - between

    def pearson(self, h: Tensor, y: Tensor) -> Tensor:
        each = cast(Tensor, self.cost.slope(h, y) ** 2 / h.softmax(dim=1)).nan_to_num()
        return each.sum(dim=1, keepdim=True) / (h.shape[1] - 1)

    def log_constant(self, y: Tensor, sizes: Tensor, dispersion: float) -> Tensor:
        return _log_orderings(sizes, y) if y.ndim > 1 else torch.zeros_like(sizes)

    def measures(self, h: Tensor, y: Tensor) -> dict[str, Tensor]:
        chosen = h.argmax(dim=1, keepdim=True)
        right = y.gather(1, chosen) if y.ndim > 1 else chosen == y[:, None]
        return {"log loss": self.of_rows(h, y), "accuracy": right}


def _as_probabilities(h: Tensor) -> Native:
    """Overwrite h with its softmax, and return that with a row for each class."""
    P = native(h).T
    P -= library(P).amax(P, 0)
    library(P).exp(P, out=P)
    P /= P.sum(0)
    return P


def _log_orderings(trials: Tensor, shares: Tensor) -> Tensor:
    """Return the logarithm of the multinomial coefficient."""
    return (trials + 1).lgamma() - (trials * shares + 1).lgamma().sum(dim=1, keepdim=True)


@family_for(Poisson)
class PoissonFamily(LikelihoodFamily):
    has_natural_link = True
    has_known_dispersion = True
    effect_on = "the log rate"
    separated = "rows that count zero"
    assumed_variance = "Poisson counts do"

    def strata(self, y: Floats) -> NDArray[np.int64]:
        return super().strata((y == 0).astype(float))

    def link(self, mean: Floats) -> Floats:
        return np.log(mean)

    def information(self, h: Tensor) -> Tensor:
        return h.exp()

    def log_constant(self, y: Tensor, sizes: Tensor, dispersion: float) -> Tensor:
        return torch.xlogy(sizes * y, sizes) - (sizes * y + 1).lgamma()

    def measures(self, h: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"mean deviance": 2 * (self.of_rows(h, y) + torch.xlogy(y, y) - y)}


@family_for(Huber)
class HuberFamily(Family):
    of_residuals = True
    errors = "m-estimate"
    normal_error = 2 * NORMAL.pdf(0)

    def __init__(self, cost: Huber) -> None:
        super().__init__(cost)
        self.needs_scale = cost.delta is None

    def __str__(self) -> str:
        return f"huber, δ = {self.cost.delta:.6g}"

    def at_scale(self, size: float) -> Family:
        return HuberFamily(Huber(HUBER_WIDTH * size))

    @property
    def held(self) -> list[Tensor]:
        return [self.cost.delta] if isinstance(self.cost.delta, Tensor) else []

    def of_rows_at(self, h: Tensor, y: Tensor, *held: Tensor) -> Tensor:
        if not held:
            return self.of_rows(h, y)
        (delta,) = held
        return delta**2 * Huber(1.0).of_rows(h / delta, y / delta)

    def best_constant(self, rows: Rows, target: Target) -> Floats:
        return np.array([median(rows, target.y)])

    def measures(self, h: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"mean absolute error": (h - y).abs()}


@family_for(Quantile)
class QuantileFamily(Family):
    of_residuals = True
    errors = "density"
    tests_by_t = True

    def __init__(self, cost: Quantile) -> None:
        super().__init__(cost)
        self.quantile = cost.q
        self.normal_error = NORMAL.pdf(NORMAL.inv_cdf(cost.q))

    def best_constant(self, rows: Rows, target: Target) -> Floats:
        return quantiles(rows, target.y, [self.cost.q])

    def measures(self, h: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"pinball loss": self.of_rows(h, y), "share below": y < h}
