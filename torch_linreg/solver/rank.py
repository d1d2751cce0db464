"""Factorise columns that may be dependent, and decide which combinations are only rounding."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ..rows.copies import distinct_rows
from ..rows.operator import Block, Operator
from ..rows.sums import ExactSums
from ..rows.units import Scaling
from ..support.tensors import Batch, Floats, in_torch, to_device, to_numpy
from .preconditioners import Factor, Factorisation, Rank, Triangle, input_noise, triangular_inverse

ARITHMETIC_NOISE = 1e-13  # of a column's spread: well above what QR of 100 columns leaves
LEAST_NOISE = 1e-16  # the same for each column, with no margin
MATERIAL = 1e-4  # of a target's spread: a smaller effect may come from the rounding of the inputs
CHANCE = 1e-5  # how often pure rounding may pass the F test; more often in a 16-bit type
EVIDENCE_ROWS = 10_000  # more rows do not make a slight effect material
NO_CONVERGENCE = torch.linalg.LinAlgError  # type: ignore[attr-defined]


def by_qr(triangle: Triangle, operator: Operator, l2: Floats) -> Factorisation:
    """Confine the steps to what the data determines, so that from 0 they reach the least norm."""
    units = operator.units
    R = triangle.R
    # Without the intercept's row, it is the triangle of the exactly centred columns.
    centred = Triangle(R[units.columns], triangle.targets[units.columns], triangle.rest)
    spread = R.norm(dim=0)
    noise, tied, constant, nullity, *_ = _decide(centred, spread, operator, l2)
    dependent = tied | constant
    dependent[: units.intercept] = False

    free = (~dependent).nonzero()[:, 0]
    forth = R.new_zeros(units.size, int(tied.sum()) - nullity)
    back = torch.zeros_like(forth.T)
    if nullity:
        block = centred.R[:, tied]
        U = _svd(block / noise[tied])[0]
        metric = _metric(block.norm(dim=0), to_device(l2, R.device)[tied].sqrt())
        Q = torch.linalg.qr((block / metric).T @ U[:, : len(back)]).Q
        forth[tied] = Q / metric[:, None]
        back[:, tied] = Q.T * metric
    basis = torch.cat([_axes(free, R), forth], dim=1)
    P = basis @ triangular_inverse(torch.linalg.qr(R @ basis, mode="r").R)
    rank = Rank(P.shape[1], dependent.cpu().numpy(), to_numpy(forth), to_numpy(back))
    return Factor("qr", to_numpy(spread), P), rank, triangle


def _metric(deviation: Tensor, penalty: Tensor) -> Tensor:
    """Return the norm to keep least. A penalty too faint for the factor to show still sets it."""
    if not penalty.any():
        return deviation
    faintest = (penalty / deviation)[penalty > 0].min()
    return torch.where(penalty > 0, penalty, 1e-5 * faintest * deviation)


def _axes(places: Tensor, R: Tensor) -> Tensor:
    """Return those columns of the identity that has R's width."""
    return (torch.arange(R.shape[1], device=R.device)[:, None] == places).to(R.dtype)


# The decision


class _Decision(NamedTuple):
    noise: Tensor  # (p,), how much of each column is taken for rounding
    tied: Tensor  # (p,), true for the columns that take part in a dependency with others
    constant: Tensor  # (p,), true for those that vary by no more than their noise
    nullity: int  # how many dependencies the tied columns have
    kept: Tensor  # orthonormal columns that span the predictions which are left
    dropped: Tensor  # (p, any), the combinations of columns that are left out


def _decide(centred: Triangle, spread: Tensor, operator: Operator, l2: Floats) -> _Decision:
    """Go by the columns' noise, and lower it for as long as it hides what a target needs."""
    given = to_device(input_noise(to_numpy(spread), operator.units, l2), spread.device)
    arithmetic = ARITHMETIC_NOISE * max(1.0, len(spread) / 100) * spread
    decision = _at_noise(centred.R, given.hypot(arithmetic))
    floor = LEAST_NOISE * max(len(spread), 8)
    while size := _needed_by_a_target(centred, decision, spread, floor, operator):
        lower = decision.noise.minimum(max(size / 10, floor) * spread)
        if torch.equal(lower, decision.noise):
            break
        decision = _at_noise(centred.R, lower)
    return decision


def _at_noise(centred: Tensor, noise: Tensor) -> _Decision:
    """In units of the columns' noise, a combination smaller than 1 is a dependency.

    A column takes part if its share in one is more than noise could have put there.
    """
    deviation = centred.norm(dim=0)
    varies = deviation > noise
    U, sizes, directions = _svd(centred[:, varies] / noise[varies], full=True)
    rank = int((sizes > 1).sum())
    share = directions[rank:].norm(dim=0)
    from_noise = (directions[:rank] / sizes[:rank, None]).norm(dim=0)
    tied = torch.zeros_like(varies)
    tied[varies] = share > from_noise.clamp(max=0.1 / max(len(share), 1) ** 0.5)

    faint = (~varies & (deviation > 0)).nonzero()[:, 0]
    combinations = centred.new_zeros(len(noise), len(sizes) - rank)
    combinations[varies] = directions[rank : len(sizes)].T / noise[varies, None]
    dropped = torch.cat([_axes(faint, centred), combinations], dim=1)
    return _Decision(noise, tied, ~varies, len(share) - rank, U[:, :rank], dropped)


def _needed_by_a_target(
    centred: Triangle, decision: _Decision, spread: Tensor, floor: float, operator: Operator
) -> float | None:
    """Return the size, in unit columns, of the largest dropped direction that an F test keeps.

    Directions are tested together from the largest down, since many may each add a little.
    """
    rows, units = operator
    *_, kept, dropped = decision

    def unexplained(values: Tensor) -> Tensor:
        return values - kept @ (kept.T @ values)

    dropped = dropped / (dropped * spread[:, None]).norm(dim=0)
    dropped = dropped[:, unexplained(centred.R @ dropped).norm(dim=0) > 2 * floor]
    if not dropped.numel():
        return None
    basis = torch.linalg.qr(dropped * spread[:, None]).Q
    U, sizes, turn = _svd(unexplained((centred.R / spread).nan_to_num() @ basis))
    residual = unexplained(centred.targets)
    left = residual.square().sum(dim=0) + centred.rest
    gains = (U.T @ residual).square()
    material = MATERIAL**2 * (centred.targets.square().sum(dim=0) + centred.rest)
    precision = float(units.precision.max(initial=0.0))

    def passes(gain: Tensor, directions: int, freedom: float) -> bool:
        from scipy.special import betainc

        if freedom < 1:  # no telling, but in wide 16-bit data rounding is the less likely cause
            return precision > CHANCE and rows.count < len(spread)
        share = to_numpy((1 - gain / left)[gain > material].clamp(min=0))
        p = betainc(min(freedom, EVIDENCE_ROWS) / 2, directions / 2, share)
        return bool((p < max(CHANCE, precision) / len(left)).any())

    first = 0
    spare = rows.count - units.intercept - kept.shape[1]
    for end, size in enumerate(sizes[sizes > 2 * floor].tolist(), 1):
        gain = gains[first:end].sum(dim=0)
        if passes(gain, end - first, spare - end):
            shares = (basis @ turn[end - 1]).abs()
            columns = (shares > shares.max() / 20).nonzero()[:, 0] - int(units.intercept)
            if len(columns) == 1:
                return float(size)
            # Rows that repeat round alike, so where columns cancel they count once.
            distinct = distinct_rows(rows, columns, EVIDENCE_ROWS + len(columns) + 1)
            freedom = distinct - units.intercept - len(columns)
            if passes(gain, end - first, min(spare - end, freedom)):
                return float(size)
            first = end
    return None


# The triangle


def triangle_of_sums(sums: ExactSums, l2: Floats) -> Triangle:
    """Factorise exact sums."""
    R, targets = sums.cholesky(l2).tensor_split([len(l2)], dim=1)
    return Triangle.of(R, targets, sums.squares.high / sums.weight)


def triangle_of_rows(operator: Operator, y: Scaling, l2: Floats) -> Triangle:
    """Use Householder's QR, for fewer rows than columns, whose sums would be larger than they are.

    Where rows repeat, their roundings add up, and can pass for a direction that the data lacks.
    But each column's error is relative to its own size. So the columns are first turned to their
    principal axes, where a dependency is a column of its own, and nearly zero.
    """
    rows, units = operator

    def triangle(transform: Callable[[Tensor], Tensor]) -> Triangle:
        def of(batch: Batch) -> Triangle:
            Z = batch.weigh(Block(batch, units).Z, power=0.5)
            t = batch.weigh(in_torch(y.rounded(batch.y)), power=0.5)
            return Triangle(transform(Z), t, t.new_zeros(y.size))

        R, targets, rest = _reduced(rows.total(of, _reduced, size=units.size))
        weight = rows.total_weight
        return Triangle(R / weight**0.5, targets / weight**0.5, rest / weight)

    rough = triangle(lambda Z: Z).R
    spread = rough.norm(dim=0)
    per_spread = torch.where(spread > 0, 1 / spread, 0.0)
    axes = _svd(rough * per_spread)[2].T
    turn = per_spread[:, None] * axes
    turned = triangle(lambda Z: Z @ turn)
    found = _reduced(turned._replace(R=turned.R @ axes.T * spread))
    if not l2.any():
        return found
    zeros = spread.new_zeros(len(l2), y.size)
    return _reduced(found, Triangle(to_device(l2, rows.device).sqrt().diag(), zeros, zeros[0]))


def _reduced(*parts: Triangle) -> Triangle:
    """Stack the rows of the parts, and make one triangle of them."""
    R, targets, rests = zip(*parts, strict=True)
    reflectors, factors = torch.geqrf(torch.cat(R))
    size = len(factors)
    turned = torch.ormqr(reflectors[:, :size], factors, torch.cat(targets), transpose=True)
    rest = sum(rests, turned[size:].square().sum(dim=0))
    return Triangle(reflectors[:size].triu(), turned[:size], rest)


def _svd(matrix: Tensor, full: bool = False) -> Sequence[Tensor]:
    """Take an SVD, by LAPACK's slow driver if the quick one gives up on a cluster of zeros."""
    driver = "gesvd" if matrix.is_cuda else None  # CUDA's default is loose with small values
    with suppress(NO_CONVERGENCE):
        return list(torch.linalg.svd(matrix, full, driver=driver))
    with suppress(NO_CONVERGENCE):
        V, sizes, Ut = torch.linalg.svd(matrix.T, full, driver=driver)
        return Ut.T, sizes, V.T
    from scipy import linalg

    slow = linalg.svd(to_numpy(matrix), full, lapack_driver="gesvd")
    return [to_device(part, matrix.device) for part in slow]
