"""The cost of each row of a batch of problems, with its slope and its curvature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.func import grad

from ..costs import HUBER_WIDTH
from ..errors import InputError
from ..families import Family, LikelihoodFamily
from ..families.family import ONE_CLASS
from ..rows.order import TIE
from .own_cost import OwnCost
from .problems import refuse, stand_in

NARROWEST = 1e-12  # of y's spread: the least δ, which an exact fit would take to zero


@dataclass(frozen=True)
class RowCosts:
    """h is (…, m, free outputs) and y (…, m, any). `held` has any other tensors of the cost."""

    family: Family
    own: OwnCost | None
    outputs: int  # of all the targets together
    classes: list[int]  # the values of y in order, if they stand for classes
    ties_outputs: bool  # whether the outputs are fitted together
    # The cost may ignore some moves of h, as softmax does a number added to every class. The rows
    # of this are orthonormal, and span the other moves. h is in their coordinates.
    free: Tensor | None
    levels_off: bool
    has_absent_rows: bool

    @staticmethod
    def of(
        family: Family,
        own: OwnCost | None,
        y: Tensor,
        present: Tensor,
        is_flat: bool,
        held: Sequence[Tensor],
    ) -> "RowCosts":
        """Learn what the cost is from y, or raise if it cannot take that y."""
        outputs = y.shape[-1]
        values = flat = None
        ties_outputs = family.has_output_per_class
        levels_off = family.levels_off
        if own:
            target = own.vetted(_rows_in_use(y, present), held)
            values = target.classes
            flat = target.flat
            ties_outputs = target.outputs > 1
            levels_off = target.family.levels_off
        elif ties_outputs:
            values = _classes(y, present)
            flat = y.new_ones(outputs if values is None else len(values), 1, dtype=torch.float64)
        else:
            low, high = family.cost.domain
            advice = f"The {family.cost} cost needs a target {family.domain_in_words}"
            refuse(y, (y < low) | (y > high), "y", advice, present)

        classes = [] if values is None else values.long().tolist()
        free = None if flat is None else torch.linalg.qr(flat, "complete").Q.T[flat.shape[1] :]
        absent = not present.all()
        return RowCosts(
            family, own, len(classes) or outputs, classes, ties_outputs, free, levels_off, absent
        )

    def targets(self, y: Tensor) -> Tensor:
        """Return y as the cost takes it: as floats, or as the places of its classes."""
        if not self.classes:
            return y if y.is_floating_point() else y.double()
        earlier = torch.tensor(self.classes[:-1], device=y.device)
        return (y.long() > earlier).sum(dim=-1, keepdim=True)

    def __call__(self, h: Tensor, y: Tensor, held: Sequence[Tensor]) -> Tensor:
        """Return each row's cost: (…, m, 1), or one for each target of squares."""
        h = h if self.free is None else h @ self.free
        y = y.expand(*h.shape[:-1], -1)
        if self.own:
            return self.own.of_rows(h, y, held)
        if not self.ties_outputs:
            return self.family.of_rows_at(h, y, *held)
        rows = y.flatten() if self.classes else y.flatten(0, -2)
        each = self.family.of_rows(h.flatten(0, -2), rows)
        return each.view(*h.shape[:-1], 1)

    @torch.enable_grad()
    def derivatives(self, h: Tensor, y: Tensor, held: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each row's slope by h, (…, m, k), and its curvature, (…, m, k, k).

        A row's cost depends on its own h alone, so the gradient of a sum has each row's own.
        """
        family = self.family
        if isinstance(family, LikelihoodFamily) and family.has_natural_link:  # which is quicker
            return family.cost.slope(h, y), family.information(h)[..., None]
        h = h.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self(h, y, held).sum(), h, create_graph=True)
        by_output = [
            torch.autograd.grad(each.sum(), h, retain_graph=True, materialize_grads=True)[0]
            for each in slope.unbind(dim=-1)
        ]
        return slope.detach(), torch.stack(by_output, dim=-1).nan_to_num(0.0, 0.0, 0.0)

    def weighted_slopes(
        self, h: Tensor, y: Tensor, weights: Tensor, held: Sequence[Tensor]
    ) -> Tensor:
        """Return each row's slope times its weight, differentiably.

        An absent row keeps its own slope, which is the gradient by its weight, unless it has none.
        """
        y = y if self.classes else y.double()
        if self.family.needs_scale:
            held = [huber_delta(h, y, weights)]
        if self.has_absent_rows:
            is_finite = self(h, y, held).isfinite().all(dim=-1, keepdim=True)
            lost = (weights == 0) & ~is_finite
            h = stand_in(h, lost, weights)
            y = stand_in(y, lost, weights)
            weights = weights.masked_fill(lost, 0)
        if self.own:
            # Far out on a straight part of a cost, autograd's curvature can be ∞ × 0 in place of 0.
            bends = grad(lambda h: self._slopes(h, y, held).sum())(h).isfinite()
            bends = bends.all(dim=-1, keepdim=True)
            h = torch.where(bends, h, h.detach())
            y = torch.where(bends, y, y.detach())
        return weights * self._slopes(h, y, held)

    def _slopes(self, h: Tensor, y: Tensor, held: Sequence[Tensor]) -> Tensor:
        if self.family.is_quadratic:
            return cast(Tensor, self.family.cost.slope(h, y))
        return cast(Tensor, grad(lambda h: self(h, y, held).sum())(h))


def _rows_in_use(y: Tensor, present: Tensor) -> Tensor:
    """Return the rows of y as one matrix, less those that no problem gives any weight."""
    _, present = torch.broadcast_tensors(y[..., 0], present[..., 0])
    return y[present.sum_to_size(y.shape[:-1]) > 0]


def _classes(y: Tensor, present: Tensor) -> Tensor | None:
    """Return the classes that softmax finds in y, or None if it has a column of shares for each."""
    if y.shape[-1] > 1:
        advice = (
            "With a column for each class, softmax needs shares that are zero or more and add up "
            "to 1 in each row. If a row may be in several classes, give cost='logistic'"
        )
        is_uneven = (y.sum(dim=-1, keepdim=True) - 1).abs() > 1e-2
        refuse(y, (y < 0) | is_uneven, "y", advice, present)
        return None
    advice = "The softmax cost needs classes. Number them with whole numbers"
    refuse(y, y.double().frac() != 0, "y", advice, present)
    values: Tensor = _rows_in_use(y, present).unique()
    if len(values) < 2:
        raise InputError(ONE_CLASS)
    return values


def huber_delta(h: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return 1.345 robust standard deviations of the residuals, by their weighted median."""
    y = stand_in(y, weights == 0, weights)
    median = weighted_median((h - y).abs(), weights)
    spread = y.detach().diff(dim=-2).abs().sum(dim=-2, keepdim=True) / y.shape[-2]
    return HUBER_WIDTH * median.maximum(NARROWEST * spread).clamp(min=1e-100)


def weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Return it as `fit` takes it: as if each row were repeated in proportion to its weight."""
    values, order = values.sort(dim=-2)
    below = weights.expand_as(values).gather(-2, order).cumsum(dim=-2)
    middle = [(below < share).sum(dim=-2, keepdim=True) for share in (0.5 - TIE, 0.5 + TIE)]
    return values.gather(-2, torch.cat(middle, dim=-2)).mean(dim=-2, keepdim=True)
