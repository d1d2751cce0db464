"""Whitened coordinates, in which the Hessian of squares is the identity, and the way back.

Offsets, units and correlation among the columns then make no difference to the steps. Directions
that the data does not determine are left out, so the steps reach the answer of least norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..solver.preconditioners import MAX_NOISE
from ..solver.rank import ARITHMETIC_NOISE
from .problems import Layout, Problems, stand_in
from .row_costs import RowCosts

MAX_CONDITION = 1e4  # of standardised columns, for their products to show how to whiten them
EXACT_CONDITION = 1e2  # and for those products alone to give the answer of squares in float64
MEAN_ROUNDING = 1e-10  # of a column's mean: a smaller spread may be mostly the rounding of that
LEAST_SPREAD = 1e-140  # whose square keeps its digits


@dataclass(frozen=True)
class Whitened:
    """These are some problems' rows z = (1, x − centre)·basis, and all that their cost takes."""

    Z: Tensor  # (…, m, p)
    y: Tensor
    weights: Tensor
    penalty: Tensor  # (…, p, p), its Hessian. A direction that is left out has 1 here, and no rows.
    costs: RowCosts
    held: tuple[Tensor, ...]

    def mean(self, values: Tensor) -> Tensor:
        """Return the weighted mean over the rows of the sum over the outputs, (…, 1, 1)."""
        return (self.weights * values).sum(dim=(-2, -1), keepdim=True)

    def mean_cost(self, h: Tensor) -> Tensor:
        return self.mean(self.costs(h, self.y, self.held))

    def h(self, theta: Tensor) -> Tensor:
        """Return the predictions θ·z, (…, m, k)."""
        return (theta @ self.Z.mT).mT


class InverseHessian(NamedTuple):
    """H⁻¹ = basis·middle·basisᵀ + diag(outside), for θ = (level at the centre, w)."""

    basis: Tensor  # (…, 1 + d, p)
    middle: Tensor  # (…, k p, k p), or (…, p, p) if the k outputs have the same and do not meet
    outside: Tensor  # (…, 1, 1 + d): only the ridge acts outside the span of wide rows

    def times(self, v: Tensor) -> Tensor:
        """Return H⁻¹v, for v (…, k, 1 + d)."""
        whitened = v @ self.basis
        joined = whitened.reshape(*whitened.shape[:-2], -1, self.middle.shape[-1])
        return (joined @ self.middle.mT).view_as(whitened) @ self.basis.mT + v * self.outside

    def transposed(self) -> "InverseHessian":
        return self._replace(middle=self.middle.mT)


class Axes(NamedTuple):
    """These lead back from whitened coordinates."""

    centre: Tensor  # (…, 1, d)
    basis: Tensor  # (…, 1 + d, p), with zeros for a direction that is left out
    shift: Tensor  # (…, 1, k), which was taken from y so that an offset there costs no digits
    is_dependent: Tensor  # (…, 1, 1), whether the data leaves some coefficients undetermined


def whitened(
    problems: Problems, costs: RowCosts, layout: Layout, is_penalised: bool
) -> tuple[Whitened, Axes]:
    """`is_penalised` speaks for the whole batch, so that all its parts get bases of one shape."""
    X, y, weights, l2, held = problems
    if costs.has_absent_rows:  # whose values may be anything
        y = stand_in(y, weights == 0, weights)
    shift = weights.new_zeros(1, 1)
    if costs.family.of_residuals:
        shift, y = centred(y, weights, layout.intercept)
    elif not costs.classes:
        y = y.double()
    centre, columns = centred(X, weights, layout.intercept)
    P, condition, is_dependent = _whitening(columns, centre, weights, l2, layout, is_penalised)
    basis = pad(P, (1, 0, 1, 0))
    basis[..., 0, 0] = layout.intercept
    axes = Axes(centre, basis, shift, is_dependent)
    to_z = basis[..., 1:, :].mT

    most = EXACT_CONDITION if layout.dtype == torch.float64 else MAX_CONDITION
    if costs.family.is_quadratic and (condition < most).all():
        # As in `fit`, a few rows have the same cost as all: here the identity's, ridge included.
        targets = to_z @ ((weights * y).mT @ columns).mT
        identity = identity_like(basis)
        return Whitened(identity, targets, identity[:1, :1], 0 * identity, costs, held), axes

    Z = (to_z @ columns.mT).mT  # each column is then contiguous
    Z[..., 0] = layout.intercept
    if costs.has_absent_rows:
        Z = stand_in(Z, weights == 0, weights)
    rooted = to_z * l2.sqrt()
    is_left_out = (basis == 0).all(dim=-2)
    penalty = rooted @ rooted.mT + is_left_out.diag_embed()
    # These are copied since autograd cannot save what was made in inference mode.
    y, weights, *copies = map(torch.clone, (y, weights, *held))
    return Whitened(Z, y, weights, penalty, costs, tuple(copies)), axes


def centred(values: Tensor, weights: Tensor, intercept: bool) -> tuple[Tensor, Tensor]:
    """Return each column's mean, or zero if there is no intercept, and the values less that."""
    shape = torch.broadcast_tensors(values, weights)[0].shape
    values = weights.new_empty(shape).copy_(values)  # the one copy, which is then changed in place
    mean = weights.mT @ values if weights.shape[-2] > 1 else values.mean(dim=-2, keepdim=True)
    mean = mean * intercept
    return mean, values.sub_(mean)


def identity_like(values: Tensor) -> Tensor:
    """Return the identity that these rows can be multiplied by."""
    return torch.eye(values.shape[-1], dtype=values.dtype, device=values.device)


def _whitening(
    columns: Tensor, centre: Tensor, weights: Tensor, l2: Tensor, layout: Layout, is_penalised: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return P with PᵀHP = I, about the condition number, and whether columns are dependent.

    Cholesky's factor is quick. The problems for which it cannot be trusted take an SVD.
    """
    m, d = columns.shape[-2:]
    if m < d and not is_penalised:
        P, is_dependent = _by_svd(layout, is_penalised, columns, centre, weights, l2)
        return P, P.new_tensor(torch.inf), is_dependent
    if weights.shape[-2] == 1:
        gram = columns.mT @ columns * weights
    else:
        gram = (columns * weights).mT @ columns
    identity = identity_like(gram)
    H = gram + l2 * identity
    factor, failed = torch.linalg.cholesky_ex(H, upper=True)
    P = torch.linalg.solve_triangular(factor, identity, upper=True)

    spread = H.diagonal(0, -2, -1)[..., None, :].sqrt()
    reach = P.square().sum(dim=-1)[..., None, :].sqrt()
    noise = _noise(centre, spread, l2, layout) + MEAN_ROUNDING * centre.abs() + LEAST_SPREAD
    is_sure = (failed == 0) & ((noise * reach).square().sum(dim=(-2, -1)) < 1)
    condition = (spread * reach).square().sum(dim=(-2, -1)).sqrt().masked_fill(~is_sure, torch.inf)
    is_doubtful = ~(condition < MAX_CONDITION)
    is_dependent = torch.zeros_like(is_doubtful)[..., None, None]
    if is_doubtful.any():
        parts = columns, centre, weights, l2
        some = (each.expand(*P.shape[:-2], -1, -1)[is_doubtful] for each in parts)
        P[is_doubtful], is_dependent[is_doubtful] = _by_svd(layout, is_penalised, *some)
    return P, condition, is_dependent


# Columns that may be dependent


def _noise(centre: Tensor, spread: Tensor, l2: Tensor, layout: Layout) -> Tensor:
    """Return how much of each column may be rounding. A penalised one has an answer regardless."""
    noise = layout.precision * centre.hypot(spread) * (l2 == 0)
    is_constant = noise > 2 * spread
    return torch.where(is_constant, noise, noise.minimum(MAX_NOISE * spread))


def _by_svd(
    layout: Layout, is_penalised: bool, columns: Tensor, centre: Tensor, weights: Tensor, l2: Tensor
) -> tuple[Tensor, Tensor]:
    """Return P by the principal axes that are not rounding, and whether there are any others."""
    A, spread = _standardised(columns, weights, l2, layout.intercept)
    if is_penalised:
        A = torch.cat([A, (l2.sqrt() / spread)[..., 0, :].diag_embed()], dim=-2)
    _, sizes, V, is_kept = _principal_axes(A, _noise(centre, spread, l2, layout) / spread)
    P = torch.where(is_kept, V / spread.mT / sizes, 0.0)
    return P, is_kept.sum(dim=-1, keepdim=True) < A.shape[-1]


def _standardised(
    columns: Tensor, weights: Tensor, l2: Tensor, intercept: bool
) -> tuple[Tensor, Tensor]:
    """Weigh the rows, and divide each column by the root of its curvature. Return those too."""
    _, columns = centred(columns, weights, intercept)  # which now leaves nothing of a constant
    A = columns * weights.sqrt()
    largest = A.abs().amax(dim=-2, keepdim=True).clamp(min=1e-300)  # so that no square overflows
    deviation = (A / largest).square().sum(dim=-2, keepdim=True).sqrt() * largest
    spread = deviation.hypot(l2.sqrt())
    spread = spread.masked_fill(spread == 0, 1.0)
    return A / spread, spread


def _is_constant(A: Tensor, noise: Tensor) -> Tensor:
    return (noise > 2) | (A == 0).all(dim=-2, keepdim=True)


def _principal_axes(A: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return U, σ and V, and whether each σ is beyond the noise of the columns that make it."""
    is_constant = _is_constant(A, noise)
    A = A.masked_fill(is_constant, 0)
    if A.shape[-2] < A.shape[-1]:  # LAPACK takes half the time over a tall matrix
        V, sizes, Ut = torch.linalg.svd(A.mT, full_matrices=False)
        U = Ut.mT
    else:
        U, sizes, Vt = torch.linalg.svd(A, full_matrices=False)
        V = Vt.mT
    V = V.masked_fill(is_constant.mT, 0)
    floor = ARITHMETIC_NOISE * max(1.0, A.shape[-1] / 100)
    is_kept = sizes > (V * noise.mT).square().sum(dim=-2).sqrt() + floor
    return U, sizes[..., None, :], V, is_kept[..., None, :]


def least_norm(theta: Tensor, centre: Tensor, problems: Problems, layout: Layout) -> Tensor:
    """Give θ the derivative of the least-norm answer, whose row space turns as the data moves.

    `Implicit` moves θ only within the row space as it is now. This projects that on the new one.
    """
    X, _, weights, l2, _ = problems
    is_free = l2 == 0  # a penalised column is never dependent
    X = X * is_free
    mean = (weights * X).sum(dim=-2, keepdim=True) * layout.intercept
    columns = X - mean
    fixed = weights.detach()
    A, spread = _standardised(columns.detach(), fixed, 0 * l2.detach(), layout.intercept)
    noise = _noise(centre, spread, l2, layout) / spread
    U, sizes, _, is_kept = _principal_axes(A, noise)

    # The norm is that of the effects, in standard deviations, which move too.
    varies = ~_is_constant(A, noise)
    variance = (weights * (columns / spread * (fixed > 0)) ** 2).sum(dim=-2, keepdim=True)
    unit = spread * variance.masked_fill(~varies, 1.0).sqrt()
    mixes = torch.where(is_kept, fixed.sqrt() * U / sizes, 0.0)
    span = (columns * varies / unit).mT @ mixes  # (…, d, rank), which is orthonormal just here
    gram = span.mT @ span + (~is_kept[..., 0, :]).diag_embed()
    w = theta[..., 1:] * is_free
    change = (w * unit) @ span @ torch.linalg.inv(gram) @ span.mT / unit - w
    # The prediction at the mean row stays as it was.
    change = torch.cat([(change * (centre - mean)).sum(dim=-1, keepdim=True), change], dim=-1)
    return theta + (change - change.detach())
