"""A user's own cost, which gives a mean, made a function of each row and of its own tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress

import torch
from torch import Tensor

from ..costs import Cost
from ..errors import REFUSALS, InputError, plain_memory_errors
from ..families import Family, Target, family_of
from ..families.function import as_given
from ..rows.arrays import to_arrays
from .transforms import Replacing, Tape

KINKED = (
    "The cost has a kink, where its slope jumps, so its minimum has no derivative. Use fit, which "
    "takes such costs, or a smooth one such as costs.huber()."
)
PLAINLY = (
    "Use fit, or write it with plain torch operations: torch.where in place of masks and ifs, no "
    "autograd.Function, and no tensor where torch takes a number. For a δ that is learned, use "
    "costs.huber(delta)."
)
GRID = 255  # cells into which an interval is cut, in the search for a kink
ZOOMS = 4


class OwnCost:
    """This is a function as it was when `solve` was called, with its tensors as arguments.

    The backward pass needs it later, when a loop's variable or a module's parameter may be another.
    So what it does to one row is recorded, and replayed from then on.
    """

    of_one: Callable[..., Tensor]  # of h (k,), y (any,) and the held tensors

    def __init__(self, cost: Cost, y: Tensor, is_flat: bool, device: torch.device) -> None:
        """Try it on two rows, with y as values and as classes, since that is not yet known."""
        self.cost = cost
        self.is_flat = is_flat
        half = torch.full((2,) if is_flat else (2, y.shape[-1]), 0.5, device=device)
        trials = [(half, half.clone())]
        if not y.is_floating_point():
            trials.append((half.new_full((2, 2), 0.5), half.new_zeros(2, dtype=torch.long)))
        tape = Tape(*chain(*trials))
        for trial in trials:
            with suppress(*REFUSALS), tape:
                cost(*trial)
        self.originals = list(tape.closed_over.values())
        self.shapes = [each.shape for each in self.originals]
        self.are_learned = [each.requires_grad for each in self.originals]

    def of_rows(self, h: Tensor, y: Tensor, held: Sequence[Tensor]) -> Tensor:
        """Take each row alone, by vmap. h is (…, m, k), and the result (…, m, 1)."""
        rows = h.shape[:-1]
        axes = [0 if each.shape[:-1].numel() > 1 else None for each in held]
        spread = [
            each if axis is None else each.expand(*rows, -1).flatten(0, -2)
            for each, axis in zip(held, axes, strict=True)
        ]
        each = torch.vmap(self.of_one, (0, 0, *axes))(h.flatten(0, -2), y.flatten(0, -2), *spread)
        return each.view(*rows, 1)

    def vetted(self, y: Tensor, held: Sequence[Tensor]) -> Target:
        """Put it to the tests of `fit` on these rows of y, and to our own. Return a target."""
        held = [each.flatten(0, -2)[0].clone() for each in held]
        rows = to_arrays(y[:, :0], y[:, 0] if self.is_flat else y, None, y.device, None)
        first = family_of(partial(self._mean, held)).targets(rows, True)[0]
        some = first.y(rows.scattered(8))
        h = torch.zeros(len(some), first.outputs, dtype=torch.float64, device=some.device)
        if _has_a_kink(partial(_first_slopes, first.family, h, some), some):
            raise InputError(KINKED)
        self._record(h, some.view(len(some), -1), held)
        return first

    def _mean(self, held: Sequence[Tensor], h: Tensor, y: Tensor) -> Tensor:
        shaped = [each.reshape(shape) for each, shape in zip(held, self.shapes, strict=True)]
        with Replacing(self.originals, shaped):
            return self.cost(h, y)

    def _of_one(self, h: Tensor, y: Tensor, *held: Tensor) -> Tensor:
        if y.is_floating_point():
            return as_given(partial(self._mean, held), self.is_flat, h[None], y[None])
        return self._mean(held, h[None].clone(), y).squeeze()

    def _record(self, h: Tensor, y: Tensor, held: Sequence[Tensor]) -> None:
        """Record it on the first row, and hold the recording to the function on all of them."""
        h = (h + torch.linspace(0.1, 0.9, len(h), device=h.device)[:, None]).requires_grad_()
        learned = [each.requires_grad_() for each in compress(held, self.are_learned)]
        self.of_one = self._of_one
        try:
            with plain_memory_errors():
                expected = self.of_rows(h, y, held)
        except REFUSALS as error:
            cause = str(error).partition(". ")[0]
            raise InputError(f"The cost failed under torch.vmap: {cause}. {PLAINLY}") from error

        inputs = h[0].detach(), y[0], *(each.detach() for each in held)
        tape = Tape(*inputs)
        with tape:
            result = self._of_one(*inputs)
        self.of_one = partial(tape.replay, result)
        by_function = torch.autograd.grad(expected.sum(), h)
        by_tape = torch.autograd.grad(
            self.of_rows(h, y, held).sum(), [h, *learned], allow_unused=True
        )
        is_followed = not result.requires_grad and all(each is not None for each in by_tape)
        if not (is_followed and by_tape[0].allclose(by_function[0], 1e-9, 0, equal_nan=True)):
            raise InputError(f"solve cannot follow the cost's gradient. {PLAINLY}")
        self.originals = []  # and with them their graph


def _first_slopes(family: Family, h: Tensor, y: Tensor, first: Tensor) -> Tensor:
    """Return the slopes by the first output, where that takes these values, (any, rows)."""
    moved = h.repeat(len(first), 1)
    moved[:, 0] = first.flatten()
    return family.derivatives(moved, torch.cat([y] * len(first))).slope[:, 0].view_as(first)


def _has_a_kink(slopes: Callable[[Tensor], Tensor], y: Tensor) -> bool:
    """Zoom in on where each row's slope rises most sharply. At a kink, the rise does not shrink."""
    width = 7.3 * (1 + y.abs().amax().double())
    low = (-0.49 * width).expand(1, len(y))
    steps = torch.linspace(0, 1, GRID + 1, dtype=torch.float64, device=y.device)[:, None]
    rises = []
    for _ in range(ZOOMS):
        grid = low + width * steps
        found = slopes(grid)
        each = found.diff(dim=0)
        beside = torch.cat([each[1:2], each[:-1]]) + torch.cat([each[1:], each[-2:-1]])
        sharpness = each / (beside.abs() + 1e-6 * found[1:].abs() + 1e-300)
        cell = sharpness.nan_to_num(0.0, 0.0, 0.0).argmax(dim=0, keepdim=True)
        rises.append(each.gather(0, cell))
        low = grid.gather(0, cell)
        width = width / GRID
    is_past_rounding = rises[-1] > 1e-5 * found.abs().amax(dim=0)
    return bool((is_past_rounding & rises[-1].isclose(rises[-2], rtol=0.01, atol=0)).any())
