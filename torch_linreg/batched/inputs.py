"""Check what a user gave to `solve`, and lay it out as `Problems`."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..costs import RowCost
from ..errors import InputError, bad_option
from ..families import as_cost, family_of
from ..families.function import FunctionFamily
from ..support.devices import has_float64, widest_float
from ..support.tensors import FLOAT32, Array, as_tensor, require_aligned
from .own_cost import KINKED, OwnCost
from .problems import Layout, Problems, in_problems, refuse
from .row_costs import RowCosts
from .transforms import on_plain_tensors


def arranged(
    X: Array, y: Array, cost: Any, l2: Array, weights: Array | None, intercept: bool
) -> tuple[Problems, RowCosts, Layout]:
    """Everything stays on autograd's graph. The host stands in for a device with no float64."""
    family = family_of(as_cost(cost))
    if family.quantile is not None:
        raise InputError(KINKED)
    is_built_in = family.formula and family.formula.of_rows.__module__ == RowCost.__module__
    if not is_built_in:
        family = FunctionFamily(family.cost)
    if isinstance(l2, str):
        raise bad_option("l2", repr(l2), "Give a number or a tensor. To have it chosen, use fit")
    require_aligned({"X": X, "y": y, "weights": weights})
    given = as_tensor(X, "X")
    device = given.device if has_float64(given.device) else torch.device("cpu")
    X = _as_matrices(given.to(device), intercept)
    y, is_flat = _as_columns(as_tensor(y, "y").to(device), X)
    weights = _as_column(weights, X)
    l2 = as_tensor(l2, "l2").to(device).double()
    own = None if is_built_in else OwnCost(family.cost, y, is_flat, given.device)
    held = [_as_one_row(each.to(device)) for each in (own.originals if own else family.held)]

    # Under vmap, only a function on plain tensors can read their values.
    X, y, weights, *held = _with_the_same_axes({"X": X, "y": y, "weights": weights}, held)
    survey = partial(_survey, partial(RowCosts.of, family, own), is_flat)
    costs, has_gaps = on_plain_tensors(survey, l2.reshape(-1), X, y, weights, *held)
    if has_gaps:
        X = X.nan_to_num(0.0, 0.0, 0.0)
    y = costs.targets(y)
    weights = weights / weights.expand(*weights.shape[:-2], X.shape[-2], 1).sum(-2, keepdim=True)
    is_flat = is_flat and not costs.classes
    l2 = _as_rows(l2, X.shape[-1], None if is_flat else costs.outputs)
    named = {"X": X, "y": y, "weights": weights, "l2": l2}
    problems = _by_target(Problems.of(*_with_the_same_axes(named, held)), costs)

    dtype = given.dtype
    if not given.is_floating_point():  # of which long integers, such as times, need float64
        dtype = widest_float(given.device) if given.itemsize >= 4 else torch.get_default_dtype()
    # What 16 bits round off can be as large as real signal, and so is taken as part of the data.
    precision = min(torch.finfo(dtype).eps, FLOAT32) if given.is_floating_point() else 0.0
    return problems, costs, Layout(intercept, is_flat, dtype, given.device, precision)


# Shapes


def _as_matrices(X: Tensor, intercept: bool) -> Tensor:
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim < 2 or not math.prod(X.shape[:-1]):
        raise InputError(
            f"X has shape {tuple(X.shape)}. Give it as (..., rows, columns), with at least one row "
            "and one problem."
        )
    if not X.shape[-1] and not intercept:
        raise InputError("There are no columns and no intercept. Give the model one of them.")
    return X


def _as_columns(y: Tensor, X: Tensor) -> tuple[Tensor, bool]:
    """Return y as (…, m, k), and whether it was flat.

    If its last two axes both have m places, it has an axis of targets unless X has more axes.
    """
    m = X.shape[-2]
    may_have_targets = y.shape[-2:-1] == (m,)
    if y.numel() and y.shape[-1:] == (m,) and (y.ndim < X.ndim or not may_have_targets):
        return y[..., None], True
    if not y.numel() or not may_have_targets:
        raise InputError(
            f"X has shape {tuple(X.shape)}, and so {m} rows, but y has shape {tuple(y.shape)}. "
            f"Give y as (..., {m}) or (..., {m}, targets). X needs an axis of columns even if "
            "there is one, as in X[..., None]."
        )
    return y, False


def _as_column(weights: Array | None, X: Tensor) -> Tensor:
    if weights is None:
        return torch.ones(1, 1, dtype=torch.float64, device=X.device)
    values = as_tensor(weights, "weights").to(X.device).double()
    m = X.shape[-2]
    if values.shape[-1:] != (m,) or not values.numel():
        raise InputError(
            f"weights has shape {tuple(values.shape)} but there are {m} rows. Give one per row, "
            f"as (..., {m})."
        )
    return values[..., None]


def _as_one_row(values: Tensor) -> Tensor:
    row = values.reshape(1, -1)
    return row.double() if row.is_floating_point() else row


def _as_rows(l2: Tensor, d: int, k: int | None) -> Tensor:
    """Return l2 as (…, 1 or k, 1 or d). It was given to broadcast against the coefficients."""
    rows: Tensor = torch.atleast_2d(l2) if k else torch.atleast_1d(l2)[..., None, :]
    if rows.shape[-1] not in (1, d) or rows.shape[-2] not in (1, k) or not rows.numel():
        shape, each = (f"{k}, {d}", "None, None") if k else (d, "None")
        raise InputError(
            f"l2 has shape {tuple(l2.shape)}, which does not broadcast against the coefficients' "
            f"(..., {shape}). For one penalty in each problem, give l2[..., {each}]."
        )
    return rows


def _with_the_same_axes(named: dict[str, Tensor], held: list[Tensor]) -> list[Tensor]:
    leading = {name: tuple(values.shape[:-2]) for name, values in named.items()}
    try:
        axes = len(np.broadcast_shapes(*leading.values())) + 2
    except ValueError:
        shapes = ", ".join(f"{name} has {shape}" for name, shape in leading.items() if shape)
        raise InputError(
            f"The leading axes do not broadcast: {shapes}. Give each axis one length, or 1."
        ) from None
    return [each[(None,) * (axes - each.ndim)] for each in (*named.values(), *held)]


def _by_target(problems: Problems, costs: RowCosts) -> Problems:
    """Add the leading axis of targets. Those of squares stay together if they share a Hessian."""
    has_one_penalty = problems.l2.shape[-2] == 1
    if costs.ties_outputs and not has_one_penalty:
        raise InputError(
            "This cost fits all of y at once. Give one penalty or one per column, and for one in "
            "each problem, give l2[..., None, None]."
        )
    together = Problems.of(*(each[..., None, :, :] for each in problems.tensors))
    if costs.ties_outputs or (costs.family.is_quadratic and has_one_penalty):
        return together
    return together._replace(y=problems.y.mT[..., None], l2=problems.l2[..., None, :])


# Values


def _survey(
    describe: Any, is_flat: bool, l2: Tensor, X: Tensor, y: Tensor, weights: Tensor, *held: Tensor
) -> tuple[RowCosts, bool]:
    """Check the values, and learn what the cost needs. Also tell if absent rows of X have gaps."""
    for value in l2[~(l2.isfinite() & (l2 >= 0))][:1]:
        raise InputError(f"l2 has {float(value):g}. Use a finite number, zero or more.")
    refuse(weights, ~(weights.isfinite() & (weights >= 0)), "weights", "Use zero or more")
    present = weights > 0
    if (empty := ~present.any(dim=(-2, -1))).any():
        raise InputError(
            f"All weights are zero{in_problems(empty)}. Give at least one row a positive weight."
        )
    has_gaps = not X.sum(dtype=torch.promote_types(X.dtype, torch.float32)).isfinite()
    advice = "Fill it in, or give that row a weight of zero"
    if has_gaps:
        refuse(X, ~X.isfinite(), "X", advice, present)
    refuse(y, ~y.isfinite(), "y", advice, present)
    return describe(y, present, is_flat, held), has_gaps
