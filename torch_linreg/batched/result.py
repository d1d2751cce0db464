"""What `solve` returns."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..costs import RowCost
from ..errors import InputError
from ..support.compat import register_pytree_node
from ..support.devices import without_autocast
from ..support.tensors import Array, as_tensor
from .problems import Layout, uncentred
from .row_costs import RowCosts


@dataclass(frozen=True, eq=False)
class Solved:
    """This is the minimum of each problem, as differentiable tensors in X's type and on its device.

    After the leading axes, `coef` is (d,) and `intercept` has no axis. For k targets or classes,
    they are (k, d) and (k,).
    """

    coef: Tensor
    intercept: Tensor
    cost: RowCost | None  # None for the user's own function
    classes: tuple[int, ...] | None  # the values of y that the outputs stand for, if they do
    is_flat: bool = field(repr=False)  # whether there is no axis of targets or classes

    @staticmethod
    def of(theta: Tensor, centre: Tensor, l2: Tensor, costs: RowCosts, layout: Layout) -> "Solved":
        """Take θ, which is about the centre, to the user's coefficients."""
        line = uncentred(theta, centre)
        if costs.free is not None:
            line = costs.free.T @ line
        if costs.family.has_output_per_class:  # with no penalty, the first class is the reference
            line = line - line[..., :1, :] * (l2 == 0).all(dim=-1, keepdim=True)
        line = line.flatten(-3, -2).to(layout.dtype).to(layout.device)
        if layout.is_flat:
            line = line[..., 0, :]
        coef = line[..., 1:].contiguous()
        intercept = line[..., 0].contiguous()
        classes = tuple(costs.classes) or None
        return Solved(coef, intercept, costs.family.formula, classes, layout.is_flat)

    def linear(self, X: Array) -> Tensor:
        """Return h = w·x + b, such as the logits, for rows X of shape (…, rows, columns)."""
        coef = self.coef[..., None, :] if self.is_flat else self.coef
        intercept = self.intercept[..., None] if self.is_flat else self.intercept
        rows = as_tensor(X, "X").to(coef.dtype).to(coef.device)
        rows = rows[:, None] if rows.ndim == 1 and coef.shape[-1] == 1 else rows
        axes = zip(rows.shape[-3::-1], coef.shape[-3::-1], strict=False)
        broadcasts = all(a == b or 1 in (a, b) for a, b in axes)
        if rows.ndim < 2 or rows.shape[-1] != coef.shape[-1] or not broadcasts:
            raise InputError(
                f"X has shape {tuple(rows.shape)}. Give it as (..., rows, {coef.shape[-1]}), with "
                f"leading axes that broadcast against {tuple(coef.shape[:-2])}."
            )
        with without_autocast(coef):
            h = torch.einsum("...md,...kd->...mk", rows, coef) + intercept[..., None, :]
        return h[..., 0] if self.is_flat else h

    def predict(self, X: Array) -> Tensor:
        """Return h, or what the cost makes of it: probabilities or rates."""
        h = self.linear(X)
        if self.cost is None:
            return h
        outputs = 1 if self.is_flat else h.shape[-1]
        with without_autocast(h):
            return self.cost.expected(h.reshape(-1, outputs)).view_as(h)


# So that a function under `torch.vmap` can return one.
register_pytree_node(
    Solved,
    lambda found: ([found.coef, found.intercept], (found.cost, found.classes, found.is_flat)),
    lambda tensors, rest: Solved(*tensors, *rest),
)
