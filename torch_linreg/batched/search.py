"""Take a batch of problems to their minima, a few at a time, or name those that have none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import ConvergenceError, InputError, NoMinimumError
from ..support.limits import LIMITS
from .coordinates import InverseHessian, Whitened, centred, whitened
from .parts import a_few_at_a_time
from .problems import Layout, Problems, in_problems
from .row_costs import RowCosts, huber_delta
from .transforms import on_plain_tensors

Minimise: TypeAlias = Callable[[Whitened, Tensor, int], tuple[Tensor, Tensor]]

MAX_STEPS = 500
MAX_LEVELLING_STEPS = 100  # for a cost that levels off: each adds about 1 to a separated row's h
MAX_SCALES = 100  # values of Huber's δ that are tried
SCALE_TOLERANCE = 1e-12
SINGULAR = 1e12  # a condition number of the Hessian at which it is flat in some direction


class Minima(NamedTuple):
    theta: Tensor  # (…, k, 1 + d): each output's level at the centre, and then its coefficients
    centre: Tensor  # (…, 1, d)
    inverse: InverseHessian
    is_dependent: Tensor  # (…, 1, 1), whether some columns are
    has_converged: Tensor  # (…, 1, 1)


def find_minima(
    minimise: Minimise, problems: Problems, costs: RowCosts, layout: Layout, with_inverse: bool
) -> tuple[Minima, bool]:
    """Run `minimise` outside any graph or transform. Also tell if any columns are dependent."""

    def of_all(*tensors: Tensor) -> tuple[Minima, bool]:
        problems = Problems.of(*tensors)
        m, d = problems.X.shape[-2:]
        is_penalised = bool(problems.l2.any())
        find = partial(_minima, minimise, costs, layout, is_penalised)
        is_all_penalised = bool(problems.l2.all())
        if m < d and is_all_penalised:
            find = partial(_in_the_span, find, layout.intercept)
        terms = 1 + (d if is_penalised and not is_all_penalised else min(m, d))
        size = terms * (costs.outputs if costs.ties_outputs else 1)
        if size > LIMITS.hessian_size:
            raise InputError(
                f"Each problem has {size:,} coefficients to find together, and the limit is "
                f"{LIMITS.hessian_size:,}. Use fewer columns or classes, or use fit."
            )

        def of_some(some: Problems) -> Minima:
            found = find(some)
            empty = InverseHessian(*[found.centre[..., :0]] * 3)
            return found if with_inverse else found._replace(inverse=empty)

        numbers = m * max(d, size, problems.y.shape[-1]) + size**2
        found = a_few_at_a_time(of_some, problems, numbers)
        if not found.has_converged.all():
            raise _no_minimum(~found.has_converged.all(dim=(-3, -2, -1)), costs)
        return found, bool(found.is_dependent.any())

    return on_plain_tensors(of_all, *problems.tensors)


def _minima(
    minimise: Minimise, costs: RowCosts, layout: Layout, is_penalised: bool, problems: Problems
) -> Minima:
    rows, (centre, basis, shift, is_dependent) = whitened(problems, costs, layout, is_penalised)
    family = costs.family
    start = _start(rows, problems.shape, layout.intercept)
    if family.needs_scale:
        rows, theta, has_converged = _with_its_own_scale(minimise, rows, start)
    else:
        max_steps = MAX_LEVELLING_STEPS if costs.levels_off else MAX_STEPS
        theta, has_converged = minimise(rows, start, max_steps)

    middle = torch.eye(theta.shape[-1], dtype=theta.dtype, device=theta.device)
    if not family.is_quadratic:
        middle, is_curved = _inverse_hessian(rows, theta)
        has_converged = has_converged & is_curved
    if family.needs_scale:
        middle = _with_a_moving_scale(middle, rows, theta)
    theta = theta @ basis.mT
    theta[..., :1] += shift.mT
    inverse = InverseHessian(basis, middle, theta.new_zeros(1, 1))
    return Minima(theta, centre, inverse, is_dependent, has_converged)


def _inverse_hessian(rows: Whitened, theta: Tensor) -> tuple[Tensor, Tensor]:
    """Also tell whether the cost is curved in every direction, as it is at a single minimum."""
    H, _ = rows.hessian(theta)
    factor, failed = torch.linalg.cholesky_ex(H)
    inverse = torch.cholesky_solve(torch.eye(H.shape[-1], dtype=H.dtype, device=H.device), factor)
    # A user's slope may round to zero where it levels off, and so pass for a minimum.
    sizes = H.clamp(min=1) if rows.costs.own and rows.costs.levels_off else H
    is_curved = (failed == 0) & ((sizes * inverse).diagonal(0, -2, -1) < SINGULAR).all(dim=-1)
    return inverse, is_curved[..., None, None]


def _in_the_span(find: Callable[[Problems], Minima], intercept: bool, problems: Problems) -> Minima:
    """Under a ridge, w lies in the span of the rows. So fit m columns that span them, not all d."""
    centre, columns = centred(problems.X, problems.weights, intercept)
    unit = problems.l2.sqrt()  # in which the penalty is 1 on every column, and so along every axis
    Q, R = torch.linalg.qr((columns * ((problems.weights > 0) / unit)).mT)
    found = find(problems._replace(X=R.mT, l2=torch.ones_like(unit[..., :1])))
    span = pad(Q / unit.mT, (1, 0, 1, 0))
    span[..., 0, 0] = 1
    found.theta[..., :1] -= found.theta[..., 1:] @ found.centre.mT

    # Inside the span, this problem's inverse takes the place of the ridge's own.
    basis, middle, _ = found.inverse
    p = basis.shape[-1]
    blocks = middle.unflatten(-1, (-1, p)).unflatten(-3, (-1, p))
    blocks = torch.einsum("...ip,...apbq,...jq->...aibj", basis, blocks, basis)
    middle = blocks.flatten(-4, -3).flatten(-2)
    middle = middle - (torch.arange(middle.shape[-1], device=middle.device) % p > 0).diag().double()
    outside = pad((1 / problems.l2).expand(*problems.l2.shape[:-1], centre.shape[-1]), (1, 0))
    inverse = InverseHessian(span, middle, outside)
    return found._replace(theta=found.theta @ span.mT, centre=centre, inverse=inverse)


def _start(rows: Whitened, shape: tuple[int, ...], intercept: bool) -> Tensor:
    """Start at the best of a few constants, one of which is likely to be in the cost's domain."""
    costs = rows.costs
    k = costs.outputs if costs.ties_outputs else rows.y.shape[-1]
    k = k if costs.free is None else len(costs.free)
    theta = rows.Z.new_zeros(*shape, k, rows.Z.shape[-1])
    if (
        not intercept
        or costs.ties_outputs
        or costs.family.of_residuals
        or costs.family.is_classifier
    ):
        return theta
    mean = rows.mean(rows.y).expand(*shape, 1, 1)
    levels = torch.stack([0 * mean, mean, mean.log(), 1 / mean]).nan_to_num(0.0, 0.0, 0.0)
    found = [rows.mean_cost(level.expand(*shape, rows.Z.shape[-2], 1)) for level in levels]
    best = torch.stack(found).nan_to_num(torch.inf, torch.inf, torch.inf).argmin(0, keepdim=True)
    theta[..., :1] = levels.gather(0, best)[0]
    return theta


def _no_minimum(failed: Tensor, costs: RowCosts) -> ConvergenceError:
    where = in_problems(failed)
    if costs.levels_off:
        return NoMinimumError(
            f"The cost has no minimum{where}: it goes on falling as the coefficients grow, as "
            "when classes are separated. Give l2 a small penalty, such as 0.001, and see that "
            "every class or outcome has a row in every problem."
        )
    return ConvergenceError(
        f"The cost has no single smooth minimum{where}: it may be flat there, have a kink, or fall "
        "for ever. Give l2 a small penalty, such as 0.001, or use fit."
    )


# Huber's δ, which by default depends on the residuals of the fit that it gives


def _with_its_own_scale(
    minimise: Minimise, rows: Whitened, theta: Tensor
) -> tuple[Whitened, Tensor, Tensor]:
    """Find the δ whose fit asks for that δ, by secant steps that stay within a bracket."""
    delta = huber_delta(rows.h(theta), rows.y, rows.weights)
    low = torch.zeros_like(delta)
    high = low + torch.inf
    last = last_gap = low + torch.nan
    for _ in range(MAX_SCALES):
        rows = replace(rows, held=(delta,))
        theta, has_converged = minimise(rows, theta, MAX_STEPS)
        gap = huber_delta(rows.h(theta), rows.y, rows.weights) - delta
        rounding = 1e-15 * theta.norm(dim=-1, keepdim=True)
        is_settled = gap.abs() <= SCALE_TOLERANCE * delta + rounding
        if is_settled.all():
            break
        low = torch.where(gap > 0, delta, low)
        high = torch.where(gap < 0, delta, high)
        following = (low + high) / 2
        for better in delta + gap, delta - gap * (delta - last) / (gap - last_gap):
            following = torch.where((low < better) & (better < high), better, following)
        last = delta
        last_gap = gap
        delta = torch.where(is_settled, delta, following)
    return rows, theta, has_converged & is_settled


def _with_a_moving_scale(inverse: Tensor, rows: Whitened, theta: Tensor) -> Tensor:
    """The gradient's derivative is H + ∂g/∂δ ∂δ/∂θ. Invert it by Sherman and Morrison's formula."""
    theta = theta.clone().requires_grad_()
    h = rows.h(theta)
    delta = huber_delta(h, rows.y, rows.weights)
    (by_theta,) = torch.autograd.grad(delta.sum(), theta)  # (…, 1, p)
    residuals = h.detach() - rows.y
    pulls = rows.weights * residuals.sign() * (residuals.abs() > delta)
    moves = inverse @ rows.Z.mT @ pulls  # H⁻¹ ∂g/∂δ, (…, p, 1)
    return inverse - moves @ (by_theta @ inverse) / (1 + by_theta @ moves)
