"""Which combinations of columns are nothing but rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from .triangle import svd
from .units import Units

ARITHMETIC_NOISE = 1e-13  # of a column's spread: what QR of 100 columns cannot tell from zero
MAX_NOISE = 1 / 32  # of a column's spread: a coarse column that clearly varies still has its say


class Rank(NamedTuple):
    tied: Tensor  # (p,), true for the columns that take part in a dependency with others
    constant: Tensor  # (p,), true for those that vary by no more than their noise
    nullity: int  # how many dependencies the tied columns have


def noise_of(spread: Tensor, units: Units) -> Tensor:
    arithmetic = ARITHMETIC_NOISE * max(1.0, len(spread) / 100) * spread
    return input_noise(spread, units).hypot(arithmetic)


def input_noise(spread: Tensor, units: Units) -> Tensor:
    """How much of each column may be rounding. A penalised column has one answer regardless."""
    size_as_given = torch.hypot(spread, units.origin[0])
    noise = units.lead(units.precision, 0.0) * size_as_given  # about five times one rounding's
    steady = units.lead(units.steady, False)
    return torch.where(steady, 4 * noise, noise.minimum(MAX_NOISE * spread)) * (units.penalty == 0)


def rank_of(centred: Tensor, noise: Tensor) -> Rank:
    """In units of the columns' noise, a combination smaller than 1 is a dependency.

    A column takes part if its share in one is more than noise could have put there.
    """
    varies = centred.norm(dim=0) > noise
    tied = torch.zeros_like(varies)
    if not varies.any():
        return Rank(tied, ~varies, 0)
    _, sizes, directions = svd(centred[:, varies] / noise[varies], full=True)
    rank = int((sizes > 1).sum())
    share = directions[rank:].norm(dim=0)
    from_noise = (directions[:rank] / sizes[:rank, None]).norm(dim=0)
    tied[varies] = share > from_noise.clamp(max=0.1 / len(share) ** 0.5)
    return Rank(tied, ~varies, len(share) - rank)
