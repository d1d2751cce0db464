"""A slice of rows, in `train`, `fit` and the tables alike."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias, TypeVar, cast

from torch import Tensor

Numbers = TypeVar("Numbers")  # Tensor, or NumPy's Floats
Progress: TypeAlias = Callable[[int, int], None]  # called with the work done and the work in all


class Batch(NamedTuple, Generic[Numbers]):
    X: Numbers
    y: Numbers
    weights: Numbers | None = None

    def weigh(self, values: Tensor, power: float = 1.0) -> Tensor:
        return values if self.weights is None else values * cast(Tensor, self.weights) ** power
