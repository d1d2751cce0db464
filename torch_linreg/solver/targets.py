"""What each run of the loop fits: one column of y, or all of them if the cost ties them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..costs import Cost, Huber, Likelihood, OfResiduals, RowCost, Softmax
from ..errors import InputError, NoMinimumError, option
from ..rows.order import median
from ..rows.source import Rows
from ..support.parallel import added_by_key
from ..support.tensors import Batch, Floats, beside, to_numpy
from .placing import CostNeeds, PlacedCost
from .vetting import CostTraits, vet

ONE_CLASS = "The target has only one class. Add rows of another."
SURVEYED = 2**14  # rows at a time
MAX_COEFFICIENTS = 10_001  # in one run, whose Hessian takes their square


@dataclass(frozen=True)
class Target:
    cost: Cost  # of h (n, outputs), and what `of` gives
    columns: slice  # of y
    mean: Floats  # (outputs,), of y, or the share of each class
    spread: float  # about how far h ranges
    shift: float = 0.0  # taken from y, where the cost depends only on h − y
    classes: Floats | None = None  # y's values in order, if they stand for classes
    # (outputs, any): the directions of h that the cost ignores
    flat: Floats = field(default_factory=lambda: np.empty((1, 0)))
    levels_off: bool = False  # whether a row's cost can become flat as its h goes far away

    @property
    def outputs(self) -> int:
        return len(self.mean)

    @property
    def of_residuals(self) -> bool:
        return isinstance(self.cost, OfResiduals)

    @property
    def finds_its_scale(self) -> bool:
        return self.cost == Huber()

    def of(self, batch: Batch) -> Tensor:
        y = batch.y[:, self.columns].double()
        if self.classes is not None:
            return torch.searchsorted(beside(self.classes, y), y[:, 0].contiguous())
        return y - self.shift


def find_targets(rows: Rows, cost: Cost, intercept: bool) -> list[Target]:
    """Or an error, if the cost cannot be minimised for this y."""
    least, most, mean = _survey(rows)
    spread = float((most - least).max()) or 1.0
    whole = Target(cost, slice(None), mean, spread, levels_off=isinstance(cost, Likelihood))
    if isinstance(cost, Softmax):
        whole = _by_class(rows, whole) if len(mean) == 1 else _by_shares(whole, least)
        flat = np.full((whole.outputs, 1), whole.outputs**-0.5)  # adding to every h changes nothing
        return [_within_limit(rows, replace(whole, flat=flat))]
    if isinstance(cost, Likelihood):
        _require_domain(cost, least, most, intercept)
    elif not isinstance(cost, RowCost):
        whole, by_column = _of_own_cost(rows, whole)
        if not by_column:
            return [_within_limit(rows, whole)]
    of_column = partial(Target, whole.cost, levels_off=whole.levels_off)
    targets = [
        of_column(slice(at, at + 1), mean[at : at + 1], float(high - low) or 1.0)
        for at, (low, high) in enumerate(zip(least, most, strict=True))
    ]
    return [centred(rows, each, intercept) if each.of_residuals else each for each in targets]


def outside_domain(cost: RowCost, value: float) -> str:
    needs = "of zero or more"
    advice = "Correct it, or use another cost"
    if cost.domain[1] == 1:
        needs = "from 0 to 1"
        advice = f"Code no as 0 and yes as 1, or give classes to {option('cost', 'softmax')}"
    return f"the {cost} cost needs a target {needs}, not {value:g}. {advice}."


def _require_domain(cost: RowCost, least: Floats, most: Floats, intercept: bool) -> None:
    low, high = cost.domain
    for value in [*least[least < low], *most[most > high]]:
        raise InputError(f"In y, {outside_domain(cost, value)}")
    for value in most[((most == low) | (least == high)) & intercept]:
        raise NoMinimumError(
            f"The target is {value:g} in every row, so the {cost} cost has no minimum. Add rows "
            "with another outcome."
        )


def _by_shares(target: Target, least: Floats) -> Target:
    if least.min() < 0 or abs(target.mean.sum() - 1) > 1e-3:
        raise InputError(
            "With a column for each class, softmax needs shares that are zero or more and add up "
            "to 1 in each row. If a row may be in several classes, give "
            f"{option('cost', 'logistic')}."
        )
    return target


def _of_own_cost(rows: Rows, target: Target) -> tuple[Target, bool]:
    """Also whether each column of y has a cost to itself.

    Whole numbers that the cost cannot take as values may be classes, as for cross_entropy.
    """
    given = partial(as_given, target.cost, rows.schema.targets is None)
    try:
        return _vetted(rows, replace(target, cost=given), given, lambda y: y)
    except InputError:
        if rows.schema.targets or rows.schema.y_precision or rows.shared:
            raise
        if (by_class := _taking_classes(rows, target)) is None:
            raise
        return by_class, False


def _taking_classes(rows: Rows, target: Target) -> Target | None:
    """None if y cannot be classes, or the cost fails on them."""
    try:
        target = _by_class(rows, target)
    except InputError:
        return None

    def by_indicators(h: Tensor, y: Tensor) -> Tensor:
        return target.cost(h, y.argmax(dim=1))

    as_indicators = partial(one_hot, num_classes=target.outputs)
    try:
        vetted, _ = _vetted(rows, target, by_indicators, as_indicators)
    except InputError as error:
        if error.__cause__ is None:  # the cost did run, so classes are what it takes
            raise error from None
        return None
    if (least := cast(Floats, target.classes)[0]) < 0:
        raise InputError(
            f"The cost takes y as classes, but y has {least:g}. Leave out the rows that it should "
            "ignore, and number the classes from 0."
        ) from None
    return vetted


def _vetted(
    rows: Rows, target: Target, tried: Cost, shaped: Callable[[Tensor], Tensor]
) -> tuple[Target, bool]:
    """The target with what was learnt of its cost, and whether that is one for each column of y.

    Each rank calls `tried` on its first batch, with y `shaped` like the prediction.
    """
    numbers = count()

    def of(batch: Batch) -> list[CostTraits]:
        return [] if next(numbers) else [vet(tried, shaped(target.of(batch)).double())]

    found = rows.total(of)
    sizes, directions = np.linalg.eigh(sum(each.slopes for each in found))
    flat = directions[:, sizes < 1e-13 * sizes[-1]]
    needs = CostNeeds(
        any(each.needs.host for each in found), any(each.needs.domain for each in found)
    )
    cost = PlacedCost(target.cost, needs, rows.device)
    levels_off = any(each.levels_off for each in found)
    vetted = replace(target, cost=cost, flat=flat, levels_off=levels_off)
    return vetted, all(each.by_column for each in found)


def as_given(cost: Cost, flat: bool, h: Tensor, y: Tensor) -> Tensor:
    """In the shapes that `train` would use, and on copies, which the cost may write to."""
    h = h.clone()
    y = y.clone()
    found = cost(h[:, 0], y[:, 0]) if flat else cost(h, y)
    return found.squeeze() if isinstance(found, Tensor) else found


def _survey(rows: Rows) -> tuple[Floats, Floats, Floats]:
    def of(batch: Batch) -> Floats:
        y = to_numpy(batch.y.double())
        weighted = y if batch.weights is None else y * to_numpy(batch.weights)
        return np.stack([-y.min(axis=0), y.max(axis=0), weighted.sum(axis=0) / rows.total_weight])

    found = rows.total(
        of, lambda a, b: np.r_[np.maximum(a[:2], b[:2]), a[2:] + b[2:]], size=SURVEYED
    )
    if not np.isfinite(found).all():
        rows.extent()  # which says where
    return -found[0], found[1], found[2]


def class_weights(rows: Rows) -> dict[float, float]:
    def weights(batch: Batch) -> dict[float, float]:
        values, at = np.unique(to_numpy(batch.y.double())[:, 0], return_inverse=True)
        if len(broken := values[values != values.round()]):
            raise InputError(
                f"The softmax cost needs classes, but the target has {broken[0]:g}. Number them "
                "with whole numbers, or use another cost."
            )
        _require_coefficients(rows, len(values))
        totals = np.bincount(at, None if batch.weights is None else to_numpy(batch.weights)[:, 0])
        return dict(zip(values.tolist(), totals.tolist(), strict=True))

    return rows.total(weights, added_by_key)


def _by_class(rows: Rows, target: Target) -> Target:
    found = class_weights(rows)
    if len(found) < 2:
        raise InputError(ONE_CLASS)
    classes, totals = np.array(sorted(found.items())).T
    return replace(target, mean=totals / totals.sum(), classes=np.ascontiguousarray(classes))


def _within_limit(rows: Rows, target: Target) -> Target:
    _require_coefficients(rows, target.outputs)
    return target


def _require_coefficients(rows: Rows, outputs: int) -> None:
    if (size := outputs * (rows.schema.columns + 1)) > MAX_COEFFICIENTS:
        raise InputError(
            f"{outputs:,} classes or outputs of {rows.schema.columns:,} columns make {size:,} "
            f"coefficients, and the limit is {MAX_COEFFICIENTS:,}. Use fewer of either, or train."
        )


def centred(rows: Rows, target: Target, intercept: bool) -> Target:
    """On the median, and with a spread that outliers do not set."""
    target = replace(target, shift=median(rows, target.of) if intercept else 0.0)
    spread = median(rows, lambda batch: target.of(batch).abs())
    return replace(target, spread=spread or abs(target.mean[0] - target.shift) or target.spread)
