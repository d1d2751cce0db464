"""What a table is read for, which helps to find it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .table import fold


@dataclass(frozen=True)
class Wanted:
    names: Sequence[str]  # of columns that it should have, the surest first
    predicting: bool = False  # then every row counts, and no other column does
    by_place: bool = False  # whether the model's table had no header

    @cached_property
    def keys(self) -> set[str]:
        return set(map(fold, self.names))

    def among(self, cells: Sequence[str]) -> set[str]:
        return self.keys.intersection(map(fold, cells))
