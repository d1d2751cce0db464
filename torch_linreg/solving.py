"""`solve`: a fit as a layer. Read this after loop.py.

It shows two ideas. Newton's step takes the loop to the minimum in a few moves. The implicit
function theorem then differentiates that minimum, with no need to remember the moves.

Every tensor may have leading axes, written …, with one problem at each place. A problem has m rows,
d columns and k outputs. The folder batched/ lines up the inputs and chooses the coordinates.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.func import grad

from .batched.coordinates import InverseHessian, Whitened, identity_like, least_norm
from .batched.inputs import arranged
from .batched.parts import gradients
from .batched.problems import along_a_move
from .batched.result import Solved
from .batched.row_costs import RowCosts
from .batched.search import Descent, find_minima
from .batched.transforms import OverLeadingAxes, as_a_layer, is_tracked
from .costs import Cost
from .costs import cost as half_mse
from .history import Unrecorded
from .loop import descend
from .steps import sgd
from .support.compat import differentiable_jvp
from .support.devices import without_autocast
from .support.tensors import Array

Along: TypeAlias = Callable[..., Tensor]  # of θ, u and the data: u·g

TOLERANCE = 1e-8  # of the last step, which leaves an error of about the square of this
ROUNDING = 1e-14


@as_a_layer
def solve(
    X: Array,
    y: Array,
    *,
    cost: Cost | str = half_mse,
    l2: Array = 0.0,
    weights: Array | None = None,
    intercept: bool = True,
) -> Solved:
    """Minimise the weighted mean of a smooth convex `cost` + (l2 / 2) ‖w‖², differentiably.

    X is (…, rows, columns), y is (…, rows) or (…, rows, targets), `weights` is (…, rows), and `l2`
    broadcasts against the coefficients. Each place along the leading axes is a problem of its own.
    Gradients reach all four, and any tensor that the cost closes over.

    >>> y = torch.tensor([[3.0, 5.0, 7.0], [1.0, 0.0, -1.0]], requires_grad=True)
    >>> slopes = solve(torch.tensor([[1.0], [2.0], [3.0]]), y).coef
    >>> slopes.detach()
    tensor([[ 2.],
            [-1.]])
    >>> torch.autograd.grad(slopes[0], y)[0][0, ::2]  # by the first and the last target
    tensor([-0.5000,  0.5000])
    """
    problems, costs, layout = arranged(X, y, cost, l2, weights, bool(intercept))
    tracked = any(map(is_tracked, problems.tensors))  # whether a derivative may be wanted
    found, has_dependent_columns = find_minima(minimise, problems, costs, layout, tracked)
    theta = found.theta
    if tracked:
        along = partial(gradient_along, costs)
        theta = Implicit.apply(along, theta, *found.inverse, found.centre, *problems.tensors)
        if has_dependent_columns:
            theta = least_norm(theta, found.centre, problems, layout)
    return Solved.of(theta, found.centre, problems.l2, costs, layout)


# The minimum


class Lines(nn.Module):
    """This is a linear model for each problem, on its whitened rows z of p terms."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.theta = nn.Parameter(start.clone())  # (…, k, p)

    def forward(self, rows: Whitened) -> Tensor:
        return rows.h(self.theta)  # θ·z: (…, m, k)


def objective(model: Lines, rows: Whitened) -> Tensor:
    """Return each problem's mean cost plus its penalty, (…, 1, 1)."""
    penalty = dot(model.theta @ rows.penalty, model.theta) / 2
    return rows.mean_cost(model(rows)) + penalty


def hessian(theta: Tensor, rows: Whitened) -> tuple[Tensor, Tensor]:
    """Return the objective's Hessian H, (…, k p, k p), and the mean size of a row's slope.

    H is the mean of c z zᵀ, for each row's curvature c = ∂²cost/∂h², plus the penalty's own. With
    several outputs, c is a matrix, and H has a block for each pair of them.
    """
    slope, curvature = rows.costs.derivatives(rows.h(theta), rows.y, rows.held)
    weighted = (curvature * rows.weights[..., None]).movedim(-3, -1)  # (…, k, k, m)
    p = theta.shape[-1]
    blocks = []
    for output, c in enumerate(weighted.unbind(dim=-3)):
        block = (c[..., None, :] * rows.Z.mT[..., None, :, :]).flatten(-3, -2) @ rows.Z
        block[..., output * p : (output + 1) * p, :] += rows.penalty
        blocks.append(block)  # (…, k p, p)
    return torch.cat(blocks, dim=-1), rows.mean(slope.abs())


class Newton:
    """Newton's step θ ← θ − H⁻¹g goes to the bottom of the cost's quadratic approximation.

    Far from the minimum that approximation can be poor. So a move is held within a radius, and one
    that gains too little is taken back and shortened. Each problem decides this for itself.
    """

    def __init__(self, rows: Whitened) -> None:
        self.rows = rows
        self.radius = 100 * (1 + rows.mean(rows.y.abs()))
        zeros = torch.zeros_like(self.radius)
        self.has_converged = zeros.bool()
        # The last point that was kept, its cost, the move from it, and the fall that this promised.
        self.base = self.move = self.promised = zeros
        self.base_cost = zeros + torch.inf

    def batches(self, max_steps: int) -> Iterator[Whitened]:
        for _ in range(max_steps):
            yield self.rows
            if self.has_converged.all():
                return

    def loss(self, model: Lines, rows: Whitened) -> Tensor:
        """No problem's cost depends on another's θ, so the sum's gradient has each one's own."""
        self.cost = objective(model, rows)
        return self.cost.sum()

    def step(self, parameters: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        (theta,) = parameters
        (g,) = grads
        H, row_slope = hessian(theta, self.rows)
        move = self._damped_move(H, g)
        destination = self._backtracked(theta, g, move)

        # It has converged when the rows' slopes cancel, and the move that is left is tiny.
        curvature = H.amax(dim=(-2, -1), keepdim=True)
        rounding = ROUNDING * (row_slope + curvature * length(theta))
        is_level = (length(g) <= TOLERANCE * row_slope + rounding) & self.cost.isfinite()
        is_near = length(move) <= TOLERANCE * (length(theta) + row_slope / curvature)
        # Where the cost is flat, the move is only rounding, and need not be tiny.
        is_flat = (length(g) <= rounding) & ~is_near & (not self.rows.costs.levels_off)
        destination = torch.where(is_level & is_near, theta - move, destination)
        theta.copy_(torch.where(self.has_converged | is_flat, theta, destination))
        self.has_converged = self.has_converged | is_level & (is_near | is_flat)

    def _damped_move(self, H: Tensor, g: Tensor) -> Tensor:
        """Return (H + μI)⁻¹g. This μ keeps the move within the radius, and fades as g does."""
        mu = length(g) / self.radius
        diagonal = H.diagonal(0, -2, -1) * (1 + ROUNDING) + mu[..., 0]
        factor, _ = torch.linalg.cholesky_ex(H.diagonal_scatter(diagonal, 0, -2, -1))
        return torch.cholesky_solve(g.flatten(-2)[..., None], factor).view_as(g)

    def _backtracked(self, theta: Tensor, g: Tensor, move: Tensor) -> Tensor:
        """Return θ − move if θ is worth keeping, or else go a quarter as far from the base."""
        has_fallen = self.cost < self.base_cost - self.promised / 10
        is_still_falling = dot(g, self.move) > -self.promised / 1000  # which rounding cannot hide
        is_kept = (has_fallen | is_still_falling) & (self.cost + length(move)).isfinite()
        last = length(self.move)
        self.radius = torch.where(is_kept, self.radius.maximum(4 * last), last / 4)
        self.base = torch.where(is_kept, theta, self.base)
        self.base_cost = torch.where(is_kept, self.cost, self.base_cost)
        self.move = torch.where(is_kept, move, self.move / 4)
        self.promised = torch.where(is_kept, dot(g, move), self.promised / 4)
        return self.base - self.move


def minimise(rows: Whitened, start: Tensor, max_steps: int) -> Descent:
    """Run the loop on all the problems at once."""
    model = Lines(start)
    theta = model.theta.detach()
    if not rows.costs.family.is_quadratic:
        newton = Newton(rows)
        descend(model, newton.loss, newton.batches(max_steps), newton.step, Unrecorded())
        return Descent(theta, newton.has_converged, hessian(theta, rows)[0])
    # In whitened coordinates the Hessian of squares is the identity, so Newton's step is plain SGD
    # at the rate 1. One step arrives, and a second clears its rounding.
    descend(model, lambda *both: objective(*both).sum(), [rows, rows], sgd(1.0), Unrecorded())
    return Descent(theta, length(theta).isfinite(), identity_like(theta))


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=(-2, -1), keepdim=True)


def length(a: Tensor) -> Tensor:
    return dot(a, a).sqrt()


# Its derivative


def gradient_along(
    costs: RowCosts, theta: Tensor, u: Tensor, centre: Tensor, *data: Tensor
) -> Tensor:
    """Return u·g for the objective's gradient g at θ, as a function of the user's own tensors."""
    X, y, weights, l2, *held = data
    h, change = along_a_move(X, theta, u, centre)  # x·θ and x·u
    slopes = costs.weighted_slopes(h, y, weights, held)
    if costs.has_absent_rows:  # whose padding may be large enough to overflow
        change = change.nan_to_num(0.0, 0.0, 0.0)
    return (slopes * change).sum() + (l2 * theta[..., 1:] * u[..., 1:]).sum()


class Implicit(OverLeadingAxes):
    """This gives a known solution θ of g(θ, data) = 0 its derivative by the data.

    However any input x moves, g stays zero. So H dθ + ∂g/∂x dx = 0, for H = ∂g/∂θ, and

        ∂L/∂x = −∂(u·g)/∂x        in backward mode, for a loss L and uᵀ = ∂L/∂θ H⁻¹;
        dθ = −H⁻¹ ∂g/∂x dx        in forward mode.

    Its arguments are a function along(θ, u, *data) = u·g, θ, the tensors of H⁻¹, and the data.
    """

    @staticmethod
    def forward(along: Along, theta: Tensor, *tensors: Tensor) -> Tensor:
        return theta.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.along, _, *tensors = inputs
        ctx.save_for_backward(output, *tensors)
        ctx.save_for_forward(output, *tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, by_theta: Tensor | None) -> tuple[Tensor | None, ...]:
        if by_theta is None:
            return (None,) * len(ctx.needs_input_grad)
        theta, inverse, data = _unpacked(ctx.saved_tensors)
        with without_autocast(theta):
            u = divided_by_hessian(by_theta, ctx.along, theta, inverse, data)
            by_data = gradients(ctx.along, theta, -u, data, ctx.needs_input_grad[-len(data) :])
        return (None,) * (len(ctx.needs_input_grad) - len(data)) + tuple(by_data)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        with differentiable_jvp(ctx.saved_tensors) as saved, without_autocast(saved[0]):
            theta, inverse, data = _unpacked(saved)
            moves = tangents[-len(data) :]

            def change_along(u: Tensor) -> Tensor:
                by_data = gradients(ctx.along, theta, u, data, [dx is not None for dx in moves])
                pairs = zip(by_data, moves, strict=True)
                return torch.stack([(a * dx).sum() for a, dx in pairs if dx is not None]).sum()

            dg = grad(change_along)(torch.zeros_like(theta))  # ∂g/∂x dx
            return divided_by_hessian(-dg, ctx.along, theta, inverse, data, forward_mode=True)


def _unpacked(saved: Sequence[Tensor]) -> tuple[Tensor, InverseHessian, Sequence[Tensor]]:
    return saved[0], InverseHessian(*saved[1:4]), saved[4:]


def divided_by_hessian(
    v: Tensor,
    along: Along,
    theta: Tensor,
    inverse: InverseHessian,
    data: Sequence[Tensor],
    forward_mode: bool = False,
) -> Tensor:
    """Return the u that solves Hᵀu − v = 0, or H u − v = 0 in forward mode.

    That is one more equation for `Implicit` to differentiate, and so there are derivatives of
    every order. H is symmetric, except where Huber's δ follows the residuals.
    """

    def residual_along(u: Tensor, w: Tensor, v: Tensor, theta: Tensor, *data: Tensor) -> Tensor:
        left, right = (w, u) if forward_mode else (u, w)
        left_times_hessian: Tensor = grad(along)(theta.expand_as(u), left, *data)
        return (left_times_hessian * right - v * w).sum()

    inverse = inverse if forward_mode else inverse.transposed()
    return cast(Tensor, Implicit.apply(residual_along, inverse.times(v), *inverse, v, theta, *data))
