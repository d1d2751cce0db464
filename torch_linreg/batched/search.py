"""Take a batch of problems to their minima, a few at a time, or name those that have none."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import ConvergenceError, InputError, NoMinimumError
from ..support.compat import tree_map
from ..support.limits import LIMITS
from .coordinates import InverseHessian, Whitened, centred, identity_like, whitened
from .parts import a_few_at_a_time
from .problems import Layout, Problems, in_problems, leading_shape, uncentred
from .row_costs import RowCosts, huber_delta, weighted_median
from .transforms import on_plain_tensors

MAX_STEPS = 500
SEPARATED_STEPS = 100  # with no penalty, after which a cost that levels off has no minimum
MAX_SCALES = 200  # values of Huber's δ that are tried
SCALE_TOLERANCE = 1e-12
SINGULAR = 1e12  # a condition number of the Hessian at which it is flat in some direction


class Descent(NamedTuple):
    """This is where the loop ended, in whitened coordinates."""

    theta: Tensor  # (…, k, p)
    has_converged: Tensor  # (…, 1, 1)
    hessian: Tensor


class Minima(NamedTuple):
    theta: Tensor  # (…, k, 1 + d): each output's level at the centre, and then its coefficients
    has_converged: Tensor  # (…, 1, 1)
    centre: Tensor  # (…, 1, d)
    inverse: InverseHessian
    is_dependent: Tensor  # (…, 1, 1), whether some columns are
    is_too_faint: Tensor  # (…, 1, 1), whether a wide problem's ridge is, for a derivative


Minimise: TypeAlias = Callable[[Whitened, Tensor, int], Descent]
Find: TypeAlias = Callable[[Problems], Minima]


def find_minima(
    minimise: Minimise, problems: Problems, costs: RowCosts, layout: Layout, tracked: bool
) -> tuple[Minima, bool]:
    """Run `minimise` outside any graph or transform. Also tell if any columns are dependent.

    The inverse Hessians are empty unless a derivative is `tracked`.
    """

    def of_all(*tensors: Tensor) -> tuple[Minima, bool]:
        problems = Problems.of(*tensors)
        find = partial(_in_parts, minimise, costs, layout, tracked)
        found = _as_targets(find, problems) if costs.family.is_quadratic else find(problems)
        _require_answers(found, problems, costs, layout, tracked)
        return found, bool(found.is_dependent.any())

    return on_plain_tensors(of_all, *problems.tensors)


def _as_targets(find: Find, problems: Problems) -> Minima:
    """Problems of squares that differ only in y are more targets of one, and share its factor."""
    X, y, weights, l2, _ = problems
    shared = leading_shape([X, weights, l2])
    axes = [at for at, size in enumerate(shared) if size < y.shape[at]]
    if not axes:
        return find(problems)
    sizes = [y.shape[at] for at in axes]
    last = list(range(-1 - len(axes), -1))
    rest = [1 if at in axes else size for at, size in enumerate(y.shape[:-1])]
    found = find(problems._replace(y=y.movedim(axes, last).reshape(*rest, -1)))
    theta = found.theta.squeeze(axes).unflatten(-2, (*sizes, -1))
    theta = theta.movedim([at - 1 for at in last], axes)
    return found._replace(theta=theta, has_converged=theta.isfinite().all((-2, -1), keepdim=True))


def _in_parts(
    minimise: Minimise, costs: RowCosts, layout: Layout, tracked: bool, problems: Problems
) -> Minima:
    """Choose one method for the whole batch, so that its parts' results have one shape."""
    m, d = problems.X.shape[-2:]
    is_penalised = bool(problems.l2.any())
    is_all_penalised = bool(problems.l2.all())
    find: Find = partial(_minima, minimise, costs, layout, is_penalised)
    if m < d and is_all_penalised:
        find = partial(_in_the_span, find, layout.intercept)
    terms = 1 + (d if is_penalised and not is_all_penalised else min(m, d))
    size = terms * (costs.outputs if costs.ties_outputs else 1)
    if size > LIMITS.hessian_size:
        raise InputError(
            f"Each problem has {size:,} coefficients to find together, and the limit is "
            f"{LIMITS.hessian_size:,}. Use fewer columns or classes, or use fit."
        )

    def of_part(part: Problems) -> Minima:
        found = find(part)
        if tracked:
            return found
        return found._replace(inverse=tree_map(lambda each: each[..., :0], found.inverse))

    numbers = m * max(d, size, problems.y.shape[-1]) + size**2
    return a_few_at_a_time(of_part, problems, numbers)


def _minima(
    minimise: Minimise, costs: RowCosts, layout: Layout, is_penalised: bool, problems: Problems
) -> Minima:
    rows, (centre, basis, shift, is_dependent) = whitened(problems, costs, layout, is_penalised)
    family = costs.family
    start = _start(rows, problems.shape, layout.intercept)
    if family.needs_scale:
        rows, descent = _with_its_own_scale(minimise, rows, start, layout.intercept)
    else:
        max_steps = SEPARATED_STEPS if costs.levels_off and not is_penalised else MAX_STEPS
        descent = minimise(rows, start, max_steps)

    theta, has_converged, H = descent
    factor, failed = torch.linalg.cholesky_ex(H)
    inverse = torch.cholesky_solve(identity_like(H), factor)
    # A user's slope may round to zero where it levels off, and so pass for a minimum.
    sizes = H.clamp(min=1) if costs.own and costs.levels_off else H
    is_curved = (failed == 0) & ((sizes * inverse).diagonal(0, -2, -1) < SINGULAR).all(dim=-1)
    if family.needs_scale:
        inverse = _with_a_moving_scale(inverse, rows, theta)
    theta = theta @ basis.mT
    theta[..., :1] += shift.mT
    return Minima(
        theta=theta,
        has_converged=has_converged & is_curved[..., None, None],
        centre=centre,
        inverse=InverseHessian(basis, inverse, theta.new_zeros(1, 1)),
        is_dependent=is_dependent,
        is_too_faint=torch.zeros_like(is_dependent),
    )


def _in_the_span(find: Find, intercept: bool, problems: Problems) -> Minima:
    """Under a ridge, w lies in the span of the rows. So fit m columns that span them, not all d."""
    centre, columns = centred(problems.X, problems.weights, intercept)
    unit = problems.l2.sqrt()  # in which the penalty is 1 on every column, and so along every axis
    Q, R = torch.linalg.qr(columns.mul_(problems.weights > 0).div(unit).mT)
    found = find(problems._replace(X=R.mT, l2=torch.ones_like(unit[..., :1])))
    span = pad(Q.div_(unit.mT), (1, 0, 1, 0))
    span[..., 0, 0] = 1
    found.theta[..., :1] -= found.theta[..., 1:] @ found.centre.mT

    # Inside the span, this problem's inverse takes the place of the ridge's own.
    basis, middle, _ = found.inverse
    p = basis.shape[-1]
    blocks = middle.unflatten(-1, (-1, p)).unflatten(-3, (-1, p))
    blocks = torch.einsum("...ip,...apbq,...jq->...aibj", basis, blocks, basis)
    middle = blocks.flatten(-4, -3).flatten(-2)
    is_penalised = torch.arange(middle.shape[-1], device=middle.device) % p > 0
    # What the ridge magnifies outside the span includes the rounding of the residuals.
    is_too_faint = (middle.diagonal(0, -2, -1) < 1 / SINGULAR) & is_penalised
    outside = pad((1 / problems.l2).expand(*problems.l2.shape[:-1], centre.shape[-1]), (1, 0))
    return found._replace(
        theta=found.theta @ span.mT,
        centre=centre,
        inverse=InverseHessian(span, middle - is_penalised.diag().double(), outside),
        is_too_faint=is_too_faint.any(dim=-1)[..., None, None],
    )


def _start(rows: Whitened, shape: tuple[int, ...], intercept: bool) -> Tensor:
    """Start at the best of a few constants, one of which is likely to be in the cost's domain."""
    costs = rows.costs
    k = costs.outputs if costs.ties_outputs else rows.y.shape[-1]
    k = k if costs.free is None else len(costs.free)
    theta = rows.Z.new_zeros(*shape, k, rows.Z.shape[-1])
    family = costs.family
    if not intercept or k > 1 or costs.classes or family.of_residuals or family.is_classifier:
        return theta
    mean = rows.mean(rows.y).expand(*shape, 1, 1)
    levels = torch.stack([0 * mean, mean, mean.log(), 1 / mean]).nan_to_num(0.0, 0.0, 0.0)
    found = [rows.mean_cost(level.expand(*shape, rows.Z.shape[-2], 1)) for level in levels]
    best = torch.stack(found).nan_to_num(math.inf, math.inf, math.inf).argmin(0, keepdim=True)
    theta[..., :1] = levels.gather(0, best)[0]
    return theta


def _require_answers(
    found: Minima, problems: Problems, costs: RowCosts, layout: Layout, tracked: bool
) -> None:
    def by_problem(flags: Tensor) -> Tensor:
        return flags.expand(*problems.shape, -1, -1).any(dim=(-3, -2, -1))

    if not found.has_converged.all():
        raise _no_minimum(by_problem(~found.has_converged), costs, bool(problems.l2.all()))
    if tracked and found.is_too_faint.any():
        raise InputError(
            f"l2 is under {1 / SINGULAR:g} of the rows' curvature"
            f"{in_problems(by_problem(found.is_too_faint))}. With more columns than rows, its "
            "gradients would be mostly rounding. Give a larger l2, or 0 for the least-norm answer."
        )
    overflows = uncentred(found.theta, found.centre).abs() > torch.finfo(layout.dtype).max
    if overflows.any():
        raise InputError(
            f"The coefficients are too large for {layout.dtype}"
            f"{in_problems(by_problem(overflows))}. Give X in a wider type."
        )


def _no_minimum(failed: Tensor, costs: RowCosts, is_penalised: bool) -> ConvergenceError:
    where = in_problems(failed)
    penalise = "Give l2 a small penalty, such as 0.001"
    error: ConvergenceError
    if costs.levels_off:
        advice = "Give every class or outcome a row there, or give intercept=False"
        error = NoMinimumError(
            f"The cost has no minimum{where}: it goes on falling as the coefficients grow, as "
            f"when classes are separated or one is missing. {advice if is_penalised else penalise}."
        )
    else:
        advice = "Use fit" if is_penalised else f"{penalise}, or use fit"
        error = ConvergenceError(
            f"The cost has no single smooth minimum{where}: it may be flat there, have a kink, or "
            f"fall for ever. {advice}."
        )
    error.problems = failed
    return error


# Huber's δ, which by default depends on the residuals of the fit that it gives


def _with_its_own_scale(
    minimise: Minimise, rows: Whitened, theta: Tensor, intercept: bool
) -> tuple[Whitened, Descent]:
    """Find, by its logarithm, the δ whose fit asks for that δ.

    A few rows may have several. So its steps start, and grow bolder until they pass one, just as
    those of `fit` do. The Illinois method then closes in.
    """
    level = weighted_median(rows.y, rows.weights) * intercept
    at = huber_delta(level, rows.y, rows.weights).log().expand_as(theta[..., :1])
    # `other` is the far end of the bracket, once there is one.
    last = last_gap = other = other_gap = torch.full_like(at, math.nan)
    for turn in range(MAX_SCALES):
        rows = replace(rows, held=(at.exp(),))
        found = minimise(rows, theta, MAX_STEPS)
        theta = found.theta
        gap = huber_delta(rows.h(theta), rows.y, rows.weights).log() - at
        rounding = 1e-15 * theta.norm(dim=-1, keepdim=True) / at.exp()
        is_settled = (gap.abs() <= SCALE_TOLERANCE + rounding) | ((at - other).abs() < 1e-13)
        if is_settled.all():
            break
        has_passed = gap * last_gap < 0
        other = torch.where(has_passed, last, other)
        other_gap = torch.where(has_passed, last_gap, other_gap / 2)
        bolder = at + gap + (gap * 2.0**turn).clamp(-0.5, 0.5)
        secant = at - gap * (at - other) / (gap - other_gap)
        last = at
        last_gap = gap
        at = torch.where(is_settled, at, torch.where(other.isnan(), bolder, secant))
    return rows, found._replace(has_converged=found.has_converged & is_settled)


def _with_a_moving_scale(inverse: Tensor, rows: Whitened, theta: Tensor) -> Tensor:
    """The gradient's derivative is H + ∂g/∂δ ∂δ/∂θ. Sherman and Morrison's formula inverts it."""
    theta = theta.clone().requires_grad_()
    h = rows.h(theta)
    delta = huber_delta(h, rows.y, rows.weights)
    (by_theta,) = torch.autograd.grad(delta.sum(), theta)  # (…, 1, p)
    residuals = h.detach() - rows.y
    pulls = rows.weights * residuals.sign() * (residuals.abs() > delta)
    moves = inverse @ rows.Z.mT @ pulls  # H⁻¹ ∂g/∂δ, (…, p, 1)
    return inverse - moves @ (by_theta @ inverse) / (1 + by_theta @ moves)
