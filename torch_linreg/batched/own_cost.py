"""A user's own cost, which gives a mean, made a function of each row and of its own tensors."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..costs import Cost
from ..errors import REFUSALS, InputError, plain_memory_errors
from ..families import Family, Target, family_of
from ..families.function import as_given
from ..rows.arrays import to_arrays
from .transforms import Replacing, closed_over

KINKED = (
    "The cost has a kink, where its slope jumps, so its minimum has no derivative. Use fit, which "
    "takes such costs, or a smooth one such as costs.huber()."
)
GRID = 255  # cells into which an interval is cut, in the search for a kink
ZOOMS = 4


class OwnCost:
    """This calls a function on tensors of our own, in place of those that it closes over."""

    def __init__(self, cost: Cost, y: Tensor, is_flat: bool, device: torch.device) -> None:
        """Try it on two rows, with y as values and as classes, since that is not yet known."""
        self.cost = cost
        self.is_flat = is_flat
        half = torch.full((2,) if is_flat else (2, y.shape[-1]), 0.5, device=device)
        trials = [(half, half.clone())]
        if not y.is_floating_point():
            trials.append((half.new_full((2, 2), 0.5), half.new_zeros(2, dtype=torch.long)))
        self.originals = closed_over(cost, trials)
        self.shapes = [each.shape for each in self.originals]

    def held(self, device: torch.device) -> list[Tensor]:
        """Return each tensor that it closes over as one row, in float64 if it is of floats."""
        rows = (each.to(device).reshape(1, -1) for each in self.originals)
        return [row.double() if row.is_floating_point() else row for row in rows]

    def mean(self, held: Sequence[Tensor], h: Tensor, y: Tensor) -> Tensor:
        shaped = [each.reshape(shape) for each, shape in zip(held, self.shapes, strict=True)]
        with Replacing(self.originals, shaped):
            return self.cost(h, y)

    def of_rows(self, h: Tensor, y: Tensor, held: Sequence[Tensor]) -> Tensor:
        """Call it on each row alone, by vmap. h is (…, m, k), and the result (…, m, 1)."""

        def of_one(h: Tensor, y: Tensor, *held: Tensor) -> Tensor:
            if y.is_floating_point():
                return as_given(partial(self.mean, held), self.is_flat, h[None], y[None])
            return self.mean(held, h[None].clone(), y).squeeze()

        rows = h.shape[:-1]
        axes = [0 if each.shape[:-1].numel() > 1 else None for each in held]
        spread = [
            each if axis is None else each.expand(*rows, -1).flatten(0, -2)
            for each, axis in zip(held, axes, strict=True)
        ]
        try:
            with plain_memory_errors():
                each = torch.vmap(of_one, (0, 0, *axes))(
                    h.flatten(0, -2), y.flatten(0, -2), *spread
                )
        except REFUSALS as error:
            raise InputError(
                f"The cost failed under torch.vmap: {str(error).partition('. ')[0]}. Write it with "
                "torch.where in place of masks and ifs, and let it take any prediction; or use fit."
            ) from error
        return each.view(*rows, 1)

    def vetted(self, y: Tensor, held: Sequence[Tensor]) -> Target:
        """Put it to the tests of `fit` on these rows of y, refuse a kink, and return a target."""
        mean = partial(self.mean, [each.flatten(0, -2)[0].clone() for each in held])
        rows = to_arrays(y[:, :0], y[:, 0] if self.is_flat else y, None, y.device, None)
        first = family_of(mean).targets(rows, True)[0]
        some = first.y(rows.scattered(8))
        h = torch.zeros(len(some), first.outputs, dtype=torch.float64, device=some.device)
        if first.family.totals(h, some, None)[0].requires_grad:
            raise InputError(
                "The cost uses a tensor that requires grad where solve cannot follow it, as in an "
                "autograd.Function or a script. Pass it through a torch operation first, or use "
                "plain torch operations."
            )
        if _has_a_kink(partial(_first_slopes, first.family, h, some), some):
            raise InputError(KINKED)
        return first


def _first_slopes(family: Family, h: Tensor, y: Tensor, first: Tensor) -> Tensor:
    """Return the slopes by the first output, where that takes these values, (any, rows)."""
    moved = h.repeat(len(first), 1)
    moved[:, 0] = first.flatten()
    return family.derivatives(moved, torch.cat([y] * len(first))).slope[:, 0].view_as(first)


def _has_a_kink(slopes: Callable[[Tensor], Tensor], y: Tensor) -> bool:
    """Zoom in on where each row's slope rises most. At a kink, that rise does not shrink."""
    width = 7.3 * (1 + y.abs().amax().double())
    low = (-0.49 * width).expand(1, len(y))
    steps = torch.linspace(0, 1, GRID + 1, dtype=torch.float64, device=y.device)[:, None]
    rises = []
    for _ in range(ZOOMS):
        grid = low + width * steps
        found = slopes(grid)
        rise, cell = found.diff(dim=0).nan_to_num(0.0, 0.0, 0.0).max(dim=0, keepdim=True)
        rises.append(rise)
        low = grid.gather(0, cell)
        width = width / GRID
    is_past_rounding = rises[-1] > 1e-5 * found.abs().amax(dim=0)
    return bool((is_past_rounding & rises[-1].isclose(rises[-2], rtol=0.01, atol=0)).any())
