"""What the columns are, and how far their values reach."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..support.double_double import power_of_two
from ..support.tensors import Floats

LONG_INTEGERS = (torch.int64, torch.uint64)  # such as nanosecond timestamps: float64 rounds them


class Schema(NamedTuple):
    columns: int  # d, of X
    outputs: int  # k, of y
    dtype: torch.dtype  # of X
    precision: Floats  # (d,), the relative rounding error that each column arrived with
    names: list[str] | None  # of X's columns, if it named them
    targets: list[str] | None  # of y's columns; None if y was flat
    home: torch.device  # where X was given
    y_precision: float = 0.0  # the coarsest of y's columns
    weighted: bool = False  # whether any rows were given weights

    def merge(self, later: "Schema") -> "Schema":
        if (self.columns, self.names, self.targets) != (later.columns, later.names, later.targets):
            raise InputError(
                f"The batches disagree on their columns: {self.names or self.columns} with targets "
                f"{self.targets or 1}, then {later.names or later.columns} with "
                f"{later.targets or 1}. Give every batch and rank the same ones, in the same order."
            )
        dtypes = {self.dtype, later.dtype}
        dtype = self.dtype
        if all(kind.is_floating_point for kind in dtypes):
            dtype = torch.promote_types(self.dtype, later.dtype)
        elif len(dtypes) > 1:
            dtype = torch.int64 if dtypes.intersection(LONG_INTEGERS) else torch.float64
        return self._replace(
            dtype=dtype,
            precision=np.maximum(self.precision, later.precision),
            home=later.home if self.home.type == "cpu" else self.home,
            y_precision=max(self.y_precision, later.y_precision),
            weighted=self.weighted or later.weighted,
        )


class Extent(NamedTuple):
    """Of every column of X and then y."""

    least: Floats
    most: Floats
    mean: Floats
    whole: NDArray[np.bool_]  # true for a column of whole numbers
    weight: float  # of all the rows

    def merge(self, other: "Extent") -> "Extent":
        weight = self.weight + other.weight
        least = np.minimum(self.least, other.least)
        most = np.maximum(self.most, other.most)
        mean = self.mean + (other.mean - self.mean) * (other.weight / weight)
        return Extent(least, most, mean, self.whole & other.whole, weight)

    @property
    def largest(self) -> Floats:
        return np.maximum(-self.least, self.most)

    @property
    def centre(self) -> Floats:
        """The mean, made exact for a constant column."""
        return np.minimum(np.maximum(self.mean, self.least), self.most)

    def scale(self, shift: Floats, least: Floats | float = 0.0) -> Floats:
        """For each column less its shift, the power of two that takes it to at most 1."""
        reach = np.maximum(self.most - shift, shift - self.least)
        return np.asarray(power_of_two(np.maximum(np.where(reach > 0, reach, self.largest), least)))
