"""Which combinations of columns are nothing but rounding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..support.tensors import FLOAT32, Floats, beside, to_numpy
from .linalg import svd
from .problem import Problem
from .rescue import needed_by_a_target
from .triangle import Triangle

ARITHMETIC_NOISE = 1e-13  # of a column's spread: well above what QR of 100 columns leaves
LEAST_NOISE = 1e-16  # the same for each column, with no margin
MAX_NOISE = 1 / 32  # of a column's spread: a coarse column that clearly varies still has its say


class RankDecision(NamedTuple):
    noise: Tensor  # (p,), how much of each column is taken for rounding
    tied: Tensor  # (p,), true for the columns that take part in a dependency with others
    constant: Tensor  # (p,), true for those that vary by no more than their noise
    nullity: int  # how many dependencies the tied columns have
    kept: Tensor  # orthonormal columns that span the predictions which are left
    dropped: Tensor  # (p, any), the combinations of columns that are left out


def find_rank(triangle: Triangle, problem: Problem) -> RankDecision:
    """By the columns' noise, which is lowered for as long as it hides what a target needs."""
    spread = triangle.R.norm(dim=0)
    centred = triangle.below(problem.units.intercept)
    arithmetic = ARITHMETIC_NOISE * max(1.0, len(spread) / 100) * spread
    rank = _at_noise(
        centred.R, beside(input_noise(to_numpy(spread), problem), spread).hypot(arithmetic)
    )
    floor = LEAST_NOISE * max(len(spread), 8)
    while size := needed_by_a_target(centred, rank.kept, rank.dropped, spread, floor, problem):
        lower = rank.noise.minimum(max(size / 10, floor) * spread)
        if torch.equal(lower, rank.noise):
            break
        rank = _at_noise(centred.R, lower)
    return rank


def input_noise(spread: Floats, problem: Problem) -> Floats:
    """How much of each column may be rounding. A penalised column has one answer regardless."""
    units = problem.units
    unpenalised = problem.penalty.l2 == 0
    size_as_given = np.hypot(spread, units.origin)
    # Columns that were computed together, as by a LayerNorm, share a rounding, which adds up.
    shared = np.minimum(units.precision, FLOAT32) * len(units.precision) ** 0.5 / 3
    precision = np.maximum(units.precision, shared)  # about five times one rounding's
    noise = units.lead(precision, 0.0) * size_as_given
    steady = units.lead(units.steady, False)
    noise = np.where(steady, 4 * noise, np.minimum(noise, MAX_NOISE * spread))
    return np.where(unpenalised, noise, 0.0)


def _at_noise(centred: Tensor, noise: Tensor) -> RankDecision:
    """In units of the columns' noise, a combination smaller than 1 is a dependency.

    A column takes part if its share in one is more than noise could have put there.
    """
    deviation = centred.norm(dim=0)
    varies = deviation > noise
    U, sizes, directions = svd(centred[:, varies] / noise[varies], full=True)
    rank = int((sizes > 1).sum())
    share = directions[rank:].norm(dim=0)
    from_noise = (directions[:rank] / sizes[:rank, None]).norm(dim=0)
    tied = torch.zeros_like(varies)
    tied[varies] = share > from_noise.clamp(max=0.1 / max(len(share), 1) ** 0.5)

    faint = (~varies & (deviation > 0)).nonzero()[:, 0]
    dropped = centred.new_zeros(len(noise), len(faint) + len(sizes) - rank)
    dropped[faint, torch.arange(len(faint), device=faint.device)] = 1
    dropped[varies, len(faint) :] = directions[rank : len(sizes)].T / noise[varies, None]
    return RankDecision(noise, tied, ~varies, len(share) - rank, U[:, :rank], dropped)
