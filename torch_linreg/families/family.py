"""What the solver, the statistics and the reports need to know of a cost.

A new cost is a formula and a family. Nothing else asks what kind of cost it has:

    class Gamma(RowCost): ...

    @family_for(Gamma)
    class GammaFamily(LikelihoodFamily): ...
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..costs import Cost, RowCost, named, squares
from ..costs import cost as half_mse
from ..errors import InputError, NoMinimumError, bad_option, option
from ..rows.order import median
from ..rows.source import Rows
from ..support.parallel import added_by_key
from ..support.tensors import Batch, Floats, in_torch, library, native, to_floats, to_numpy
from ..support.text import listed, quoted

ONE_CLASS = "The target has only one class. Add rows of another."
MAX_STRATA = 1000  # whole numbers up to this may be classes
MAX_OUTPUTS = 2**16  # classes or other outputs of one target
MAX_COEFFICIENTS = 10**8  # of one target
PROBES = 4  # products with the curvature, from which its diagonal is estimated
SURVEYED = 2**14  # rows at a time


class Derivatives(NamedTuple):
    """This has a cost over some rows, and its derivatives by each row's own prediction."""

    total: Tensor  # weighted, and on the graph of the prediction
    slope: Tensor  # (n, outputs), unweighted
    curvature: Tensor | None  # (n, outputs, outputs), unweighted


class Family:
    """The defaults are safe for any convex cost: sandwich errors, and no R² or likelihood."""

    # The shape of the cost
    is_quadratic = False  # whether sums of products hold all that it needs of the rows
    of_residuals = False  # whether it depends on h − y alone, and so always has a minimum
    is_likelihood = False
    levels_off = False  # whether a row's cost can become flat as its h goes far away
    needs_scale = False  # whether it waits for `at_scale`, to be given the size of the residuals
    multiplies_by_curvature = False  # whether `curvature_times` is right for several outputs
    quantile: float | None = None  # the share of rows that a kink at h = y leaves below the line

    # The target
    is_classifier = False
    has_output_per_class = False

    # The statistics
    errors: Literal["sandwich", "information", "m-estimate", "density"] = "sandwich"
    tests_by_t = False  # or else by z
    normal_error: float | None = None  # the first measure's mean for standard normal residuals

    # Words for a summary or a report
    effect_on: str | None = None  # what a coefficient changes, if not the target itself

    def __init__(self, cost: Any) -> None:
        self.cost = cost

    def __str__(self) -> str:
        return str(self.cost)

    @property
    def formula(self) -> RowCost | None:
        """Return the cost, unless it is a plain function, which a result cannot keep."""
        return self.cost if isinstance(self.cost, RowCost) else None

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        return cast(Tensor, self.cost.of_rows(h, y))

    def totals(self, h: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add up the rows' costs, first with their weights and then without."""
        each = self.of_rows(h, y)
        total = each.sum()
        return total if weights is None else (each * weights).sum(), total

    @torch.enable_grad()
    def derivatives(
        self, h: Tensor, y: Tensor, weights: Tensor | None = None, second: bool = False
    ) -> Derivatives:
        """Differentiate the cost by h, with autograd.

        A row's cost depends on its own h only. So the gradient of the sum holds every row's slope,
        and the gradient of the slopes' sum holds every row's curvature.
        """
        if not h.requires_grad:
            h = h.detach().requires_grad_()
        weighted, total = self.totals(h, y, weights)
        (slope,) = torch.autograd.grad(total, h, retain_graph=True, create_graph=second)
        if not second:
            return Derivatives(weighted, slope, None)
        if not slope.requires_grad:
            return Derivatives(weighted, slope, h.new_zeros(*h.shape, h.shape[1]))
        by_output = [
            torch.autograd.grad(column.sum(), h, retain_graph=True, materialize_grads=True)[0]
            for column in slope.T
        ]
        curvature = torch.stack(by_output, dim=1).nan_to_num(0.0, 0.0, 0.0)
        return Derivatives(weighted, slope.detach(), curvature)

    def total(self, h: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        """Return the weighted total alone. h may be overwritten."""
        return self.totals(h, y, weights)[0].detach()

    def slopes(self, h: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the weighted total in float64, and the unweighted slopes. h may be overwritten."""
        total, slope, _ = self.derivatives(h.double(), y, weights)
        return total.detach(), slope

    @torch.enable_grad()
    def own_curvatures(self, h: Tensor, y: Tensor) -> Tensor:
        """Return about the diagonal of each row's curvature, (n, outputs). h may be overwritten.

        For many outputs it comes from products with a few random signs, as in Hutchinson's method.
        """
        k = h.shape[1]
        if k <= PROBES:
            curvature = self.derivatives(h.double(), y, second=True).curvature
            return cast(Tensor, curvature).diagonal(0, 1, 2).abs()
        h = h.double().requires_grad_()
        (slope,) = torch.autograd.grad(self.totals(h, y, None)[1], h, create_graph=True)
        found = torch.zeros_like(h)
        for signs in h.new_tensor(np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, k))):
            along = (slope @ signs).sum() + 0 * h.sum()
            found += signs * torch.autograd.grad(along, h, retain_graph=True)[0]
        return found.abs().nan_to_num(0.0, 0.0) / PROBES

    def curvature_times(self, h: Tensor, y: Tensor) -> Callable[[Floats], Floats]:
        """Return a function that multiplies moves of h, (outputs, n), by the rows' curvatures."""
        return partial(np.multiply, to_numpy(self.own_curvatures(h, y)).T)

    @property
    def has_known_dispersion(self) -> bool:
        return False

    def at_scale(self, size: float) -> "Family":
        """Return the family for residuals whose median size is this."""
        return self

    @property
    def held(self) -> list[Tensor]:
        """Return the cost's settings that are tensors, which `solve` differentiates by."""
        return []

    def of_rows_at(self, h: Tensor, y: Tensor, *held: Tensor) -> Tensor:
        """Return each row's cost with these in place of `held`, or of the scale that it needs."""
        return self.of_rows(h, y)

    def targets(self, rows: Rows, intercept: bool) -> list["Target"]:
        """Say what each run of the loop fits, or raise if the cost cannot take this y."""
        least, most, mean = y_range(rows)
        low, high = self.cost.domain
        for value in [*least[least < low], *most[most > high]]:
            raise InputError(f"In y, {self.outside_domain(value)}")
        for value in most[((most == low) | (least == high)) & intercept]:
            raise NoMinimumError(
                f"The target is {value:g} in every row, so the {self.cost} cost has no minimum. "
                "Add rows with another outcome."
            )
        targets = self.by_column(most - least, mean)
        return [each.centred(rows, intercept) for each in targets] if self.of_residuals else targets

    def by_column(self, spread: Floats, mean: Floats) -> list["Target"]:
        """Make a target of each column of y."""
        columns = (slice(at, at + 1) for at in range(len(mean)))
        return [Target(self, at, mean[at], spread[at].item() or 1.0) for at in columns]

    @property
    def domain_in_words(self) -> str:
        """Return the words that complete "It needs a target"."""
        low, high = self.cost.domain
        return f"of {low or 'zero'} or more" if high == math.inf else f"from {low:g} to {high:g}"

    def outside_domain(self, value: float) -> str:
        """Explain why the cost cannot take this value of y."""
        needs = self.domain_in_words
        advice = "Correct it, or use another cost"
        if self.is_classifier:
            advice = f"Code no as 0 and yes as 1, or give classes to {option('cost', 'softmax')}"
        return f"the {self.cost} cost needs a target {needs}, not {value:g}. {advice}."

    def require_classes(self, classes: list[str]) -> None:
        """Raise unless a classifier can take so many classes."""
        if len(classes) < 2:
            raise InputError(ONE_CLASS)
        if len(classes) > 2 and not self.has_output_per_class:
            raise InputError(
                f"The {self.cost} cost is for two classes, but the target has {len(classes):,}: "
                f"{listed(list(map(repr, classes)), 5)}. Give {option('cost', 'softmax')}."
            )

    def separated_by(self, columns: list[str]) -> NoMinimumError:
        """Return the error for a cost that never rises as these columns' coefficients grow."""
        return NoMinimumError(
            "The cost has no minimum, or no single one: it never rises as the coefficients of "
            f"{quoted(columns)} grow, as when classes are separated. Check the cost and y. "
            + _remedy_for_separation()
        )

    def strata(self, y: Floats) -> NDArray[np.int64]:
        """Return each row's class, of which every fold should get its share.

        A fit may have no minimum if its rows lack some value of y, which is (rows, targets).
        """
        if self.of_residuals:
            return np.zeros(len(y), np.int64)
        classes = np.where((y == y.round()) & (abs(y) < MAX_STRATA), y, MAX_STRATA).astype(np.int64)
        if y.shape[1] == 1:
            return classes[:, 0]
        # With several targets a row goes by the rarest class that it has in any.
        pairs = classes * y.shape[1] + np.arange(y.shape[1])
        _, inverse, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        return np.asarray(pairs[np.arange(len(y)), counts[inverse].argmin(axis=1)])

    def expected(self, h: Floats) -> Floats:
        """Return what h says of y: a value, a rate or probabilities."""
        return self.formula.expected(torch.from_numpy(h)).numpy() if self.formula else h

    def best_constant(self, rows: Rows, target: "Target") -> Floats:
        """Return the h that uses no feature, which R² compares with. It is NaN if unknown."""
        return np.full(target.outputs, np.nan)

    def measures(self, h: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return figures of each row, by the names of their means. The first is an error."""
        return {}

    def measured(
        self, h: Tensor, y: Tensor, weights: Tensor | None, are_trials: bool
    ) -> dict[str, Tensor]:
        """Return the weighted totals of the measures, or else that of the cost."""
        by = 1.0 if weights is None else weights
        totals = {name: (each.double() * by).sum() for name, each in self.measures(h, y).items()}
        return totals or {"mean cost": self.totals(h, y, weights)[0]}


class LikelihoodFamily(Family, ABC):
    """The cost is minus a log probability, up to a constant and a dispersion.

    What the standard errors, R² and the likelihood rest on has no default, so none can be wrong
    without a word.
    """

    is_likelihood = True
    levels_off = True
    errors = "information"
    has_natural_link = False  # whether a row's `information` is its curvature, whatever its y
    needs_trials = False  # whether y has a dispersion only if the weights count its trials
    separated = "classes"  # what a column can separate, so that there is no minimum
    assumed_variance = "chance explains"  # this completes "They vary twice as much as"

    @property
    @abstractmethod
    def has_known_dispersion(self) -> bool:
        """Tell whether the dispersion is 1. If not, Pearson's estimate scales the errors."""

    @abstractmethod
    def link(self, mean: Floats) -> Floats:
        """Return the h that predicts this mean."""

    @abstractmethod
    def information(self, h: Tensor) -> Tensor:
        """Return each row's expected curvature: (n, 1), or (n, outputs, outputs)."""

    @abstractmethod
    def log_constant(self, y: Tensor, sizes: Tensor, dispersion: float) -> Tensor:
        """Return log P(y) + sizes × cost / dispersion, (n, 1), which does not depend on h.

        Each y is a mean over some exposure or some trials, and those are the `sizes`.
        """

    @abstractmethod
    def measures(self, h: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return figures of each row. The first is the error that R² compares, as a deviance is."""

    def pearson(self, h: Tensor, y: Tensor) -> Tensor:
        """Return the square of each row's Pearson residual."""
        return cast(Tensor, self.cost.slope(h, y) ** 2 / self.information(h)).nan_to_num()

    def best_constant(self, rows: Rows, target: "Target") -> Floats:
        return self.link(target.mean)

    def measured(
        self, h: Tensor, y: Tensor, weights: Tensor | None, are_trials: bool
    ) -> dict[str, Tensor]:
        totals = super().measured(h, y, weights, are_trials)
        if are_trials or not self.needs_trials:
            totals["dispersion"] = (self.pearson(h, y) * (1 if weights is None else weights)).sum()
        return totals

    def separated_by(self, columns: list[str]) -> NoMinimumError:
        return NoMinimumError(
            f"The {self.separated} are separated by {quoted(columns)}: some rows can be predicted "
            "perfectly, so the coefficients grow for ever and the cost has no minimum. "
            + _remedy_for_separation()
        )


FAMILIES: dict[type, type[Family]] = {}  # by the class of their cost
Kind = TypeVar("Kind", bound=type[Family])


def family_for(cost: type) -> Callable[[Kind], Kind]:
    """Return a decorator that makes a class the family of this cost."""

    def register(family: Kind) -> Kind:
        FAMILIES[cost] = family
        return family

    return register


def as_cost(given: Any) -> Cost:
    """Return the cost that a user has named or given."""
    if isinstance(given, str):
        return named(given)
    # Trying the cost on a few rows would miss the weight of a rare class.
    weight = given.weight if isinstance(given, nn.CrossEntropyLoss | nn.NLLLoss) else None
    if weight is not None and len(weight.unique()) > 1:
        raise InputError(
            f"With class weights, {type(given).__name__} is not a mean over the rows: it divides "
            "by the weights of those that it is given together. For the same cost, give "
            "cost='softmax' and weights=weight[y]; or use LinearClassifier(class_weight=...)."
        )
    if isinstance(given, type) or not callable(given):
        advice = "Give a function of (prediction, y), or a name such as 'logistic'"
        if isinstance(given, type) and issubclass(given, RowCost) and signature(given).parameters:
            advice = f"Call it, as in costs.{given.__name__.lower()}(...)"
        raise bad_option("cost", repr(given), advice)
    return squares if given is half_mse else cast(Cost, given)


def family_of(cost: object) -> Family:
    """Return the family of the cost's class, or of a base whose formula that class has kept.

    Any other formula of one output gets the safe defaults. The rest are taken as plain functions.
    """
    kind = next(each for each in type(cost).__mro__ if each in FAMILIES or "of_rows" in vars(each))
    is_by_column = isinstance(cost, RowCost) and not cost.takes_classes
    return FAMILIES.get(kind, Family if is_by_column else FAMILIES[object])(cost)


@dataclass(frozen=True)
class Target:
    """A target is what one run fits: a column of y, or all of them if the cost ties them."""

    family: Family
    columns: slice  # of y
    mean: Floats  # (outputs,), of y, or the share of each class
    spread: float  # about how far h ranges
    shift: float = 0.0  # taken from y, where the cost depends only on h − y
    classes: Tensor | None = None  # y's values in order, if they stand for classes
    flat: Tensor | None = None  # (outputs, any), orthonormal moves of h that the cost ignores

    @property
    def outputs(self) -> int:
        return len(self.mean)

    def y(self, batch: Batch) -> Tensor:
        """Return the batch's y as the cost takes it."""
        y = batch.y[:, self.columns].double()
        if self.classes is None:
            return y - self.shift
        classes = native(self.classes.to(y.device))
        return in_torch(library(classes).searchsorted(classes, native(y[:, 0].contiguous())))

    def centred(self, rows: Rows, intercept: bool) -> "Target":
        """Shift y by its median, and find a spread that outliers do not set."""
        target = replace(self, shift=median(rows, self.y) if intercept else 0.0)
        spread = median(rows, lambda batch: target.y(batch).abs())
        return replace(target, spread=spread or abs(self.mean[0] - target.shift) or self.spread)

    def against_the_rest(self, at: int, family: Family) -> "Target":
        """Return a target that is 1 for one of the classes, and 0 for the others."""
        value = cast(Tensor, self.classes)[at]
        return _OneClass(family, self.columns, self.mean[[at]], 1.0, value=value)

    def by_class(self, rows: Rows) -> "Target":
        """Take the values of y as classes, with an output for each."""
        found = class_weights(rows)
        if len(found) < 2:
            raise InputError(ONE_CLASS)
        classes = sorted(found)
        totals = np.array([found[each] for each in classes])
        values = torch.tensor(classes, dtype=torch.float64, device=rows.device)
        return replace(self, mean=totals / totals.sum(), classes=values)


@dataclass(frozen=True, kw_only=True)
class _OneClass(Target):
    value: Tensor

    def y(self, batch: Batch) -> Tensor:
        return (batch.y[:, :1].double() == self.value).double()


def y_range(rows: Rows) -> Floats:
    """Return the least, the most and the mean of each column of y, (3, k), without reading X."""

    def of(batch: Batch) -> Tensor:
        y = batch.y.double()
        return torch.stack([y.amin(0), y.amax(0), batch.weigh(y).sum(0) / rows.total_weight])

    def add(a: Tensor, b: Tensor) -> Tensor:
        return torch.stack([a[0].minimum(b[0]), a[1].maximum(b[1]), a[2] + b[2]])

    found = to_numpy(rows.total(of, add, size=SURVEYED))
    if not np.isfinite(found).all():
        rows.extent()  # which says where
    return found


def class_weights(rows: Rows) -> dict[float, float]:
    """Return the total weight of each value of y."""

    def of(batch: Batch) -> dict[float, float]:
        values, at = np.unique(to_floats(batch.y[:, 0]), return_inverse=True)
        for value in values[values != values.round()]:
            raise InputError(
                f"The softmax cost needs classes, but the target has {value:g}. Number them "
                "with whole numbers, or use another cost."
            )
        require_few_outputs(rows, len(values))
        totals = np.bincount(at, None if batch.weights is None else to_numpy(batch.weights)[:, 0])
        return dict(zip(values.tolist(), totals.tolist(), strict=True))

    return rows.total(of, added_by_key, size=4 * MAX_OUTPUTS)


def require_few_outputs(rows: Rows, outputs: int) -> None:
    size = outputs * (rows.schema.columns + 1)
    if outputs > MAX_OUTPUTS or size > MAX_COEFFICIENTS:
        raise InputError(
            f"{outputs:,} classes or outputs of {rows.schema.columns:,} columns make {size:,} "
            f"coefficients. The limits are {MAX_OUTPUTS:,} classes and {MAX_COEFFICIENTS:,} "
            "coefficients. Use fewer of either, or train."
        )


def _remedy_for_separation() -> str:
    return f"Give {option('l2')} a small penalty, such as 0.001, or leave out such a column."
