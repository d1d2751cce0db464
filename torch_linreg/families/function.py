"""The family of a user's own function, which is tried on a few rows to learn what it is.

It must be a convex mean. It may take classes, tie its outputs together, hold tensors on another
device, or raise an error outside its domain.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.overrides import TorchFunctionMode

from ..costs import Cost
from ..errors import REFUSALS, InputError, plain_memory_errors
from ..rows.source import Rows
from ..support.compat import tree_map_only
from ..support.devices import CPU
from ..support.matching import require_one_number
from ..support.tensors import Batch, to_device, with_gradient
from .family import Derivatives, Family, Target, family_for, require_few_outputs, y_range

TRIED = 48  # rows

FAR = 1e30  # a prediction outside any domain that has an end
STRAIGHT = 700.0  # about the largest h at which eʰ is finite
NOT_CONVEX = (
    "The cost is not convex in the prediction, so it may have many minima, and fit cannot tell "
    "which is lowest. Use a convex one, such as costs.huber() for outliers, or run train on it."
)


@family_for(object)
class FunctionFamily(Family):
    """The cost gives only a mean over the rows that it is called on."""

    def __init__(self, cost: Any, levels_off: bool = False) -> None:
        super().__init__(cost)
        self.levels_off = levels_off

    def __str__(self) -> str:
        return "your own"

    def __getstate__(self) -> dict[str, Any]:
        """Leave the function out of a pickle, since it may be no more than a lambda."""
        return {"cost": None}

    def totals(self, h: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        total = self.cost(h, y) * len(h)
        return total if weights is None else self._weighted(h, y, weights), total

    @torch.no_grad()
    def _weighted(self, h: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """For each binary digit, ask for the mean over the rows whose weight has that digit."""
        total = h.new_zeros(())
        largest = weights.max()
        left = weights[:, 0] / largest
        for place in range(53):
            rows = (left >= 2.0**-place).nonzero()[:, 0]
            if len(rows):
                total += self.cost(h[rows], y[rows]) * (len(rows) * 2.0**-place)
                left[rows] -= 2.0**-place
        return total * largest

    def derivatives(
        self, h: Tensor, y: Tensor, weights: Tensor | None = None, second: bool = False
    ) -> Derivatives:
        total, slope, curvature = super().derivatives(h, y, weights, second)
        overflows = (slope.isnan() & (h.abs() > STRAIGHT)).any()
        if overflows:
            # Where eʰ overflows, autograd gives 0 × ∞ even for a finite cost, such as y / eʰ + h.
            # One that has become a straight line before then has the same slope beyond.
            edge, inside = (
                Family.derivatives(self, h.detach().clamp(-limit, limit), y).slope
                for limit in (STRAIGHT, STRAIGHT / 2)
            )
            straight = torch.isclose(edge, inside, rtol=1e-15, atol=1e-100)
            slope = torch.where(slope.isnan() & straight, edge, slope)
        if overflows or weights is not None:
            weighted = slope if weights is None else slope * weights
            total = with_gradient(total, weighted.flatten(), h.flatten())
        return Derivatives(total, slope, curvature)

    def targets(self, rows: Rows, intercept: bool) -> list[Target]:
        """Whole numbers that the cost cannot take as values may be classes, as in cross_entropy."""
        least, most, mean = y_range(rows)
        whole = Target(self, slice(None), mean, float((most - least).max()) or 1.0)
        given = partial(as_given, self.cost, rows.schema.targets is None)
        try:
            target, by_column = _vetted(rows, whole, given)
        except InputError:
            schema = rows.schema
            may_be_classes = not (schema.targets or schema.y_precision or rows.shared)
            by_class = _taking_classes(rows, whole) if may_be_classes else None
            if by_class is None:
                raise
            target = by_class
            by_column = False
        if by_column:
            return target.family.by_column(most - least, mean)
        require_few_outputs(rows, target.outputs)
        return [target]


def as_given(cost: Cost, flat: bool, h: Tensor, y: Tensor) -> Tensor:
    """Call a cost in the shapes that `train` would use, and on copies, which it may write to."""
    h = h.clone()
    y = y.clone()
    found = cost(h[:, 0], y[:, 0]) if flat else cost(h, y)
    return found.squeeze() if isinstance(found, Tensor) else found


# Where the function is called


class _OnHost(TorchFunctionMode):
    """Every operation takes copies on the CPU, even of the tensors that a cost holds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class _Placed:
    """This calls a cost for h and y on any device. Outside its domain it is NaN, as a log is."""

    cost: Cost
    device: torch.device  # of the rows
    on_host: bool  # whether it must be called on the CPU
    has_domain: bool = False  # whether it raises for some predictions, as binary_cross_entropy does

    def __call__(self, h: Tensor, y: Tensor) -> Tensor:
        device = CPU if self.on_host else self.device
        try:
            with plain_memory_errors(), nullcontext() if device == self.device else _OnHost():
                found = self.cost(h.to(device), y.to(device))
        except REFUSALS:
            if not self.has_domain:
                raise
            return h.sum() * math.nan
        return found.to(h.device) if isinstance(found, Tensor) else found


def _place(cost: Cost, guesses: list[Tensor], y: Tensor) -> _Placed:
    """Try it on the CPU first, since a GPU that fails one assertion fails every call after it."""

    @torch.enable_grad()
    def runs(h: Tensor, y: Tensor, on_host: bool = True) -> bool:
        with suppress(*REFUSALS):
            _Placed(cost, y.device, on_host)(h.clone().requires_grad_(), y.clone())
            return True
        return False

    taken = [h for h in guesses if runs(h, y)]
    if not taken:  # Either y is outside its domain, or it is written for a GPU alone.
        return _Placed(cost, y.device, runs(guesses[0], torch.zeros_like(y)))
    has_domain = len(taken) < len(guesses) or not all(runs(h * FAR, y) for h in guesses)
    on_host = has_domain or not runs(taken[0], y, on_host=False)
    return _Placed(cost, y.device, on_host, has_domain)


# What the function is


class _Traits(NamedTuple):
    on_host: bool
    has_domain: bool
    levels_off: bool
    ties_columns: bool  # whether it is not the mean of one cost for each column of y
    slopes: Tensor  # Σ s sᵀ of some slopes s, on the axes of `_tested_axes`


def _taking_classes(rows: Rows, whole: Target) -> Target | None:
    """Return None if y cannot be classes, or the cost fails on them."""
    try:
        target = whole.by_class(rows)
    except InputError:
        return None
    try:
        target, _ = _vetted(rows, target, whole.family.cost)
    except InputError as error:
        if error.__cause__ is None:  # the cost did run, so classes are what it takes
            raise error from None
        if "scalar type" in str(error):
            raise InputError(
                "The cost holds a tensor, such as class weights, that is not in float64 as the "
                "prediction is. Give class weights to the rows instead, as weights=weight[y], and "
                "call .double() on any other."
            ) from None
        return None
    least = float(cast(Tensor, target.classes)[0])
    if least < 0:
        raise InputError(
            f"The cost takes y as classes, but y has {least:g}. Leave out the rows that it should "
            "ignore, and number the classes from 0."
        ) from None
    return target


def _vetted(rows: Rows, target: Target, cost: Cost) -> tuple[Target, bool]:
    """Return the target with what each rank's first batch shows of its cost.

    Also say whether each column of y has a cost to itself.
    """
    batches = count()

    def of(batch: Batch) -> list[_Traits]:
        if next(batches):
            return []
        if target.classes is None:
            return [_vet(cost, _some(target.y(batch)))]
        indicators = one_hot(_some(target.y(batch)), target.outputs).double()
        return [_vet(lambda h, y: cost(h, y.argmax(dim=1)), indicators)]

    *flags, slopes = zip(*rows.total(of), strict=True)
    on_host, has_domain, levels_off, ties_columns = map(any, flags)
    sizes, directions = torch.linalg.eigh(sum(slopes))
    flat = _tested_axes(target.outputs, rows.device) @ directions[:, sizes < 1e-13 * sizes[-1]]
    family = FunctionFamily(_Placed(cost, rows.device, on_host, has_domain), levels_off)
    return replace(target, family=family, flat=flat if flat.numel() else None), not ties_columns


def _tested_axes(outputs: int, device: torch.device) -> Tensor:
    """Return the moves of h among which to look for those that the cost ignores.

    A few rows cannot try all the moves of many outputs. Adding the same to each is the usual one,
    and a random move stands beside it for comparison.
    """
    if outputs <= TRIED:
        return to_device(np.eye(outputs), device)
    moves = np.c_[np.ones(outputs), np.random.default_rng(0).normal(size=outputs)]
    return to_device(np.linalg.qr(moves).Q, device)


def _some(y: Tensor) -> Tensor:
    return y[np.linspace(0, len(y) - 1, TRIED).astype(int).tolist()]


def _vet(given: Cost, y: Tensor) -> _Traits:
    """Raise an error unless the cost is a convex mean that autograd can differentiate twice."""
    draws = y.new_tensor(np.random.default_rng(0).uniform(0.1, 0.9, y.shape))
    guesses = [draws, y + draws, -draws]
    cost = _place(given, guesses, y)
    family = FunctionFamily(cost)
    mean = partial(_mean, cost)

    h = next((h for h in guesses if math.isfinite(mean(h, y))), None)
    if h is None:
        raise InputError(
            "The cost is not finite at any prediction that was tried. Check that y is within its "
            "domain."
        )
    few = TRIED // 4
    whole = mean(h, y)
    parts = mean(h[:few], y[:few]) / 4, mean(h[few:], y[few:]) * 3 / 4
    if not abs(sum(parts) - whole) <= 1e-6 * sum(map(abs, parts)):
        raise InputError(
            "The cost is not a mean over the rows: that of some rows is not the mean of those of "
            "their parts. End it with .mean() in place of .sum(), take no root or ratio of that, "
            "and let no row depend on another. For classes, use costs.softmax. Class weights make "
            "cross_entropy such a ratio: give them to the rows instead, as weights=weight[y]."
        )
    try:
        family.own_curvatures(h.clone(), y)
    except RuntimeError as error:
        raise InputError(
            f"Autograd cannot differentiate the cost twice: {str(error).rstrip('.')}. Write it "
            "with plain torch operations, or run train on it."
        ) from None
    slopes = _require_convex(family, y, draws, h) @ _tested_axes(y.shape[1], y.device)

    by_column = y.shape[1] == 1
    if not by_column:
        with suppress(InputError):
            each = [mean(*pair) for pair in zip(h.split(1, dim=1), y.split(1, dim=1), strict=True)]
            by_column = abs(np.mean(each) - whole) <= 1e-12 * np.abs(each).mean()
    far = torch.cat([family.derivatives(end * draws, y).slope for end in (STRAIGHT, -STRAIGHT)])
    levels_off = bool((far.abs() < 1e-30).any())
    return _Traits(cost.on_host, cost.has_domain, levels_off, not by_column, slopes.T @ slopes)


@torch.enable_grad()
def _mean(cost: Cost, h: Tensor, y: Tensor) -> float:
    try:
        found = cost(h.clone().requires_grad_(), y.clone())
    except REFUSALS as error:
        raise InputError(
            f"The cost failed on {len(y)} rows: {str(error).rstrip('.')}. It must take a "
            "prediction shaped like y, for any rows. Put what else it needs of each row in a "
            "column of y."
        ) from error
    require_one_number(found)
    if not found.requires_grad:
        raise InputError(
            "The cost has no gradient by the prediction. Compute it from the prediction in torch, "
            "without detach, comparisons or NumPy."
        )
    return float(found.detach())


def _require_convex(family: Family, y: Tensor, draws: Tensor, valid: Tensor) -> Tensor:
    """Raise if a row's slope falls along a line through y or 0, and return the slopes, normed.

    A cost that refuses some predictions is tried on a short line through a `valid` one instead.
    """
    spread = float((y - y.mean(dim=0)).abs().max()) or 1.0
    near = spread * 2.0 ** -np.arange(-1, 30)
    direction = draws * (draws * 1e4).sin().sign()
    lines = [(y, np.r_[-near, near[::-1]]), (0 * y, np.linspace(-4, 4, 32))]
    if family.cost.has_domain:
        lines = [(valid, np.linspace(-0.1, 0.1, 32))]

    found = []
    for centre, steps in lines:
        h = centre + y.new_tensor(steps)[:, None, None] * direction
        slopes = family.derivatives(h.flatten(0, 1), y.repeat(len(h), 1)).slope
        found.append(slopes)
        means = y.new_tensor([_mean(family.cost, each, y) for each in h])
        along = (slopes.view(h.shape) * direction).sum(dim=2)
        along = along.where(along.isfinite() & means.isfinite()[:, None], math.nan)
        rounding = 1e-3 * along[1:].abs() + 1e-9 * along.abs().nan_to_num().amax(dim=0)
        if (along.diff(dim=0) < -rounding).any():
            raise InputError(NOT_CONVEX)

    every = torch.cat(found)
    lengths = every.norm(dim=1, keepdim=True)
    steep = lengths.isfinite() & (lengths > 1e-6 * lengths.nanmedian())
    return torch.where(steep, every / lengths, 0.0)
