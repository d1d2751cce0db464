"""What a formula asks for, before any cell has been read."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from .expressions import COMPARISONS, Expression, columns_of


class Basis(NamedTuple):
    """Of a spline."""

    degree: int
    knots: tuple[float, ...] | int  # the inner ones, or how many to put at quantiles


@dataclass(frozen=True)
class Variable:
    name: str = field(compare=False)
    expression: Expression
    as_levels: bool = False
    basis: Basis | None = None

    @staticmethod
    def of(column: str, as_levels: bool = False) -> "Variable":
        return Variable(column, column, as_levels)

    @property
    def columns(self) -> list[str]:
        return columns_of(self.expression)

    @property
    def has_levels(self) -> bool:
        """A comparison has two, of which false is the reference."""
        is_a_comparison = isinstance(self.expression, tuple) and self.expression[0] in COMPARISONS
        return self.as_levels or (is_a_comparison and not self.basis)

    @property
    def is_a_column(self) -> bool:
        return isinstance(self.expression, str) and not self.basis


Interaction: TypeAlias = tuple[Variable, ...]  # of one variable, for its own effect


@dataclass(frozen=True)
class Formula:
    target: Variable
    interactions: list[Interaction]
    named: set[Variable]  # the others are there as "every other column"
    intercept: bool = True
    references: dict[str, str] = field(default_factory=dict)  # the levels chosen, by column

    @cached_property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(variable for each in self.interactions for variable in each))
