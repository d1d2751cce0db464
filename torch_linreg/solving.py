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

from .batched.coordinates import InverseHessian, Whitened, least_norm
from .batched.inputs import arranged
from .batched.parts import gradients
from .batched.problems import predictions
from .batched.result import Solved
from .batched.row_costs import RowCosts
from .batched.search import find_minima
from .batched.transforms import OverLeadingAxes, as_a_layer, is_tracked
from .costs import Cost
from .costs import cost as half_mse
from .history import Unrecorded
from .loop import descend
from .steps import sgd
from .support.compat import differentiable_jvp
from .support.devices import without_autocast
from .support.tensors import Array

Slope: TypeAlias = Callable[..., Tensor]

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
    >>> torch.autograd.grad(slopes[0], y)[0][0].round(decimals=6).abs()
    tensor([0.5000, 0.0000, 0.5000])
    """
    problems, costs, layout = arranged(X, y, cost, l2, weights, bool(intercept))
    tracked = any(map(is_tracked, problems.tensors))
    found, has_dependent_columns = find_minima(minimise, problems, costs, layout, tracked)
    theta = found.theta
    if tracked:
        slope = partial(slope_along, costs)
        theta = Implicit.apply(slope, theta, *found.inverse, found.centre, *problems.tensors)
        if has_dependent_columns:
            theta = least_norm(theta, found.centre, problems, layout)
    return Solved.of(theta, found.centre, problems.l2, costs, layout)


# The minimum


class Lines(nn.Module):
    """This is a linear model for each problem: h = θ·z."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.theta = nn.Parameter(start.clone())  # (…, k, p)

    def forward(self, Z: Tensor) -> Tensor:
        return (self.theta @ Z.mT).mT  # (…, m, k)


def objective(model: Lines, rows: Whitened) -> Tensor:
    """Return each problem's mean cost plus its penalty, (…, 1, 1)."""
    penalty = dot(model.theta @ rows.penalty, model.theta) / 2
    return rows.mean_cost(model(rows.Z)) + penalty


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=(-2, -1), keepdim=True)


def minimise(rows: Whitened, start: Tensor, max_steps: int) -> tuple[Tensor, Tensor]:
    """Run the loop on all the problems at once. Return θ, and whether each has converged.

    No problem's cost depends on another's θ, so the gradient of the sum has each one's own.
    """
    model = Lines(start)
    if rows.costs.family.is_quadratic:
        # In whitened coordinates the Hessian of squares is the identity, so Newton's step is
        # plain SGD at the rate 1. One step arrives, and a second clears its rounding.
        descend(model, lambda *both: objective(*both).sum(), [rows, rows], sgd(1.0), Unrecorded())
        return model.theta.detach(), model.theta.isfinite().all(dim=(-2, -1), keepdim=True)
    newton = Newton(rows)
    descend(model, newton.loss, newton.batches(max_steps), newton.step, Unrecorded())
    return model.theta.detach(), newton.has_converged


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
        self.cost = objective(model, rows)
        return self.cost.sum()

    def step(self, parameters: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        (theta,) = parameters
        (g,) = grads
        H, row_slope = self.rows.hessian(theta)

        # Adding μ to the Hessian's diagonal keeps the move within the radius, and fades with g.
        mu = length(g) / self.radius
        identity = torch.eye(H.shape[-1], dtype=H.dtype, device=H.device)
        factor, _ = torch.linalg.cholesky_ex(H + mu * identity)
        newton = torch.cholesky_solve(g.flatten(-2)[..., None], factor).view_as(g)

        # Keep this point if the cost fell enough, or if the move has not passed the lowest point
        # on its line. The second test still works where rounding hides the fall.
        has_fallen = self.cost < self.base_cost - self.promised / 10
        is_short_of_it = dot(g, self.move) > -self.promised / 1000
        is_kept = (has_fallen | is_short_of_it) & (self.cost + length(newton)).isfinite()

        last = length(self.move)
        self.radius = torch.where(is_kept, self.radius.maximum(4 * last), last / 4)
        self.base = torch.where(is_kept, theta, self.base)
        self.base_cost = torch.where(is_kept, self.cost, self.base_cost)
        self.move = torch.where(is_kept, newton, self.move / 4)
        self.promised = torch.where(is_kept, dot(g, newton), self.promised / 4)

        # It has converged when the rows' slopes cancel, and the step that is left is tiny.
        curvature = H.amax(dim=(-2, -1), keepdim=True)
        is_level = length(g) <= TOLERANCE * row_slope + ROUNDING * curvature * length(theta)
        is_near = length(newton) <= TOLERANCE * (length(theta) + row_slope / curvature)
        arrives = is_level & is_near & self.cost.isfinite()
        ahead = torch.where(arrives, theta - newton, self.base - self.move)
        theta.copy_(torch.where(self.has_converged, theta, ahead))
        self.has_converged = self.has_converged | arrives


def length(a: Tensor) -> Tensor:
    return dot(a, a).sqrt()


# Its derivative


def slope_along(costs: RowCosts, theta: Tensor, u: Tensor, centre: Tensor, *data: Tensor) -> Tensor:
    """Return u·g for the objective's gradient g at θ, as a function of the user's own tensors."""
    X, y, weights, l2, *held = data
    both = predictions(X, torch.cat([theta, u], dim=-2), centre)
    h, change = both.chunk(2, dim=-1)  # along u, h changes by z·u
    slopes = costs.weighted_slopes(h, y, weights, held)
    return (slopes * change).sum() + (l2 * theta[..., 1:] * u[..., 1:]).sum()


class Implicit(OverLeadingAxes):
    """This gives a known solution θ of g(θ, p) = 0 its derivative by the data p.

    However p moves, g stays zero at the minimum. So H dθ + ∂g/∂p dp = 0, for H = ∂g/∂θ, and

        dθ = −H⁻¹ ∂g/∂p dp        in forward mode, and
        ∂L/∂p = −∂(u·g)/∂p        in backward mode, for uᵀ = ∂L/∂θ H⁻¹.

    The arguments are the function `slope(θ, u, *p)` = u·g, θ, the three tensors of H⁻¹, and then p.
    """

    @staticmethod
    def forward(slope: Slope, theta: Tensor, *tensors: Tensor) -> Tensor:
        return theta.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.slope, _, *tensors = inputs
        ctx.save_for_backward(output, *tensors)
        ctx.save_for_forward(output, *tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, by_theta: Tensor | None) -> tuple[Tensor | None, ...]:
        if by_theta is None:
            return (None,) * len(ctx.needs_input_grad)
        theta, inverse, p = _unpacked(ctx.saved_tensors)
        with without_autocast(theta):
            u = divided_by_hessian(by_theta, ctx.slope, theta, inverse, p)
            by_p = gradients(ctx.slope, theta, -u, p, ctx.needs_input_grad[-len(p) :])
        return None, None, None, None, None, *by_p

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        with differentiable_jvp(ctx.saved_tensors) as saved, without_autocast(saved[0]):
            theta, inverse, p = _unpacked(saved)
            dp = tangents[-len(p) :]

            def change_along(u: Tensor) -> Tensor:
                by_p = gradients(ctx.slope, theta, u, p, [t is not None for t in dp])
                changes = [(a * t).sum() for a, t in zip(by_p, dp, strict=True) if t is not None]
                return torch.stack(changes).sum()

            dg = grad(change_along)(torch.zeros_like(theta))  # ∂g/∂p dp
            return divided_by_hessian(-dg, ctx.slope, theta, inverse, p, forward_mode=True)


def _unpacked(saved: Sequence[Tensor]) -> tuple[Tensor, InverseHessian, Sequence[Tensor]]:
    return saved[0], InverseHessian(*saved[1:4]), saved[4:]


def divided_by_hessian(
    v: Tensor,
    slope: Slope,
    theta: Tensor,
    inverse: InverseHessian,
    p: Sequence[Tensor],
    forward_mode: bool = False,
) -> Tensor:
    """Return the u that solves Hᵀu − v = 0, or H u − v = 0 in forward mode.

    That is one more equation for `Implicit` to differentiate, and so there are derivatives of
    every order. H is symmetric, except where Huber's δ follows the residuals.
    """

    def residual_along(u: Tensor, w: Tensor, v: Tensor, theta: Tensor, *p: Tensor) -> Tensor:
        left, right = (w, u) if forward_mode else (u, w)
        left_times_hessian: Tensor = grad(slope)(theta.expand_as(u), left, *p)
        return (left_times_hessian * right - v * w).sum()

    inverse = inverse if forward_mode else inverse.transposed()
    return cast(
        Tensor, Implicit.apply(residual_along, inverse.times(v.detach()), *inverse, v, theta, *p)
    )
