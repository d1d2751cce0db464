"""The step that needs no learning rate."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..steps import Step
from ..support.double_double import two_sum
from ..support.tensors import native
from .coordinates import Coordinates


@dataclass
class Whitened:
    """Map the gradient through the coordinates, then hand it to an ordinary step."""

    coordinates: Coordinates
    step: Step
    gradient: Tensor = field(init=False)  # the latest, in whitened coordinates: (k, rank)
    direction: Tensor = field(init=False)  # the latest, an estimate of θ's error: (k, p)

    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        self.gradient = gradients[0] @ self.coordinates.P
        self.direction = self.gradient @ self.coordinates.P.T
        self.step(parameters, [self.direction])


def carrying(low: Tensor) -> Step:
    """θ ← θ − direction, keeping in `low` what is too small for float64 to add to θ."""

    def step(parameters: Sequence[Tensor], directions: Sequence[Tensor]) -> None:
        theta = native(parameters[0])
        kept = native(low)
        theta[:], kept[:] = two_sum(theta, kept - native(directions[0]))

    return step
