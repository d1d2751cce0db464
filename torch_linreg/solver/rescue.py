"""Whether a target depends on a combination of columns that is as small as their rounding."""

import torch
from torch import Tensor

from ..rows.copies import distinct_rows
from .linalg import svd
from .problem import Problem
from .triangle import Triangle

MATERIAL = 1e-4  # of a target's spread: a smaller effect may come from the rounding of the inputs
CHANCE = 1e-5  # how often pure rounding may pass the test; more often in a 16-bit type
EVIDENCE_ROWS = 10_000  # more rows do not make a slight effect material


def needed_by_a_target(
    centred: Triangle, kept: Tensor, dropped: Tensor, spread: Tensor, floor: float, problem: Problem
) -> float | None:
    """The size, in unit columns, of the largest dropped direction that an F test would keep.

    Directions are tested together from the largest down, since many may each add a little.
    """
    rows = problem.rows
    units = problem.units

    def unexplained(values: Tensor) -> Tensor:
        return values - kept @ (kept.T @ values)

    dropped = dropped / (dropped * spread[:, None]).norm(dim=0)
    dropped = dropped[:, unexplained(centred.R @ dropped).norm(dim=0) > 2 * floor]
    if not dropped.numel():
        return None
    basis = torch.linalg.qr(dropped * spread[:, None]).Q
    unit_columns = (centred.R / spread).nan_to_num()
    U, sizes, turn = svd(unexplained(unit_columns @ basis))
    residual = unexplained(centred.targets)
    left = residual.square().sum(dim=0) + centred.rest
    gains = (U.T @ residual).square()
    material = MATERIAL**2 * (centred.targets.square().sum(dim=0) + centred.rest)
    precision = max([0.0, *units.precision.tolist()])
    chance = max(CHANCE, precision) / len(left)

    def passes(gain: Tensor, directions: int, freedom: float) -> bool:
        from scipy.special import betainc

        if freedom < 1:  # no telling, but in wide 16-bit data rounding is the less likely cause
            return precision > CHANCE and rows.count < len(spread)
        share = (1 - gain / left)[gain > material].clamp(min=0).cpu().numpy()
        p = betainc(min(freedom, EVIDENCE_ROWS) / 2, directions / 2, share)
        return bool((p < chance).any())

    first = 0
    spare = rows.count - units.intercept - kept.shape[1]
    for end, size in enumerate(sizes[sizes > 2 * floor].tolist(), 1):
        gain = gains[first:end].sum(dim=0)
        if passes(gain, end - first, spare - end):
            shares = (basis @ turn[end - 1]).abs()
            columns = (shares > shares.max() / 20).nonzero()[:, 0]
            if len(columns) == 1:
                return float(size)
            # Rows that repeat round alike, so where columns cancel they count once.
            distinct = distinct_rows(
                rows, columns - int(units.intercept), EVIDENCE_ROWS + len(columns) + 1
            )
            freedom = distinct - units.intercept - len(columns)
            if passes(gain, end - first, min(spare - end, freedom)):
                return float(size)
            first = end
    return None
