"""The range and mean of every column of X and y."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..support.batches import Batch


class Extent(NamedTuple):
    least: Tensor
    most: Tensor
    mean: Tensor
    whole: Tensor  # true for a column of whole numbers
    weight: Tensor  # (), of all the rows

    def merge(self, other: "Extent") -> "Extent":
        weight = self.weight + other.weight
        return Extent(
            self.least.minimum(other.least),
            self.most.maximum(other.most),
            self.mean + (other.mean - self.mean) * (other.weight / weight),
            self.whole & other.whole,
            weight,
        )


def extent_of(batch: Batch[Tensor]) -> Extent:
    values = torch.cat([batch.X.double(), batch.y.double()], dim=1)
    weights = torch.ones_like(values[:, 0]) if batch.weights is None else batch.weights[:, 0]
    whole = values.frac().abs_().amax(dim=0) == 0
    mean = (weights / weights.sum()) @ values
    return Extent(values.amin(dim=0), values.amax(dim=0), mean, whole, weights.sum())
