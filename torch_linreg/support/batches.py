"""A slice of rows, in `train`, `fit` and the tables alike."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from .tensors import Floats

Numbers = TypeVar("Numbers", Tensor, Floats)
Progress: TypeAlias = Callable[[int, int], None]  # called with the work done and the work in all


class Batch(NamedTuple, Generic[Numbers]):
    X: Numbers
    y: Numbers
    weights: Numbers | None = None
