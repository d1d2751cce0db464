"""Under l1, most columns stay at zero. Newton's steps then need the Hessian of only the others."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..support.tensors import Floats, to_device, to_numpy
from .preconditioners import Diagonal

FIRST_COLUMNS = 64  # that may join at once, or as many as are in use

# A column's pull is its gradient over its l1. One that is at zero stays there up to a pull of 1.
MUST_JOIN = 0.97  # which is a little less, since a kink blurs the pull
WORTH_ADDING = 0.8
WORTH_KEEPING = 0.5


@dataclass(frozen=True)
class WorkingSet(Diagonal):
    """This is a diagonal on some of the columns. A step leaves the others as they are."""

    places: Tensor

    def whiten(self, gradient: Tensor) -> Tensor:
        return gradient[..., self.places] * self.scale[self.places]

    def unwhiten(self, move: Tensor) -> Tensor:
        found = move.new_zeros(*move.shape[:-1], len(self.scale))
        return found.index_copy_(-1, self.places, move * self.scale[self.places])

    @property
    def size(self) -> int:
        return len(self.places)

    def whiten_diagonal(self, diagonal: Tensor) -> Tensor:
        return self.whiten(diagonal * self.scale).diag()

    @property
    def row_basis(self) -> Tensor:
        return self.places

    def whiten_products(self, products: Tensor) -> Tensor:
        scale = self.scale[self.places]
        return super().whiten_products(products * scale.outer(scale))


def renewed_working_set(
    given: Diagonal, theta: Floats, gradient: Tensor, l1: Floats
) -> WorkingSet | None:
    """Add the columns that pull hardest and drop the idlest. Return None if none has to join."""
    pull = np.abs(to_numpy(gradient)).max(axis=0) / l1
    chosen = np.zeros(len(l1), bool)
    if isinstance(given, WorkingSet):
        chosen[given.places.cpu().numpy()] = True
        if not (pull[~chosen] > MUST_JOIN).any():
            return None
    used = theta.any(axis=0) | (l1 == 0)
    outside = np.where(chosen | used, 0.0, pull)
    strongest = np.argsort(-outside)[: max(used.sum(), FIRST_COLUMNS)]
    chosen = used | (chosen & (pull > WORTH_KEEPING))
    chosen[strongest[outside[strongest] >= min(WORTH_ADDING, outside.max())]] = True
    places = to_device(np.flatnonzero(chosen), gradient.device)
    return WorkingSet(given.method, given.spread, given.scale, places)
