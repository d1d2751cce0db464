"""What `fit` is asked to minimise, checked before any row is read."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np

from .. import costs
from ..costs import Cost, RowCost
from ..errors import InputError, bad_option, require_choice, require_count
from ..rows.units import Schema
from ..solver.tuning.path import Strength
from ..stats.weights import MEANINGS, WeightsAre
from ..support.tensors import Array, as_tensor, column_names, non_negative, select_columns, to_numpy

Asked: TypeAlias = float | Literal["cv"] | Array  # a penalty

MAX_STEPS = 1000


@dataclass(frozen=True)
class Request:
    intercept: bool
    cost: Cost
    l1: Asked
    l2: Asked
    max_steps: int
    allow_unconverged: bool
    standardised: bool = False  # whether the penalties are on columns of unit variance
    weights_are: WeightsAre | None = None  # None for the likeliest meaning
    draws_rows: bool = False  # whether folds or a holdout take rows one by one

    def __post_init__(self) -> None:
        require_choice(self.weights_are, "weights_are", *MEANINGS)
        require_count(self.max_steps, "max_steps")
        for name, value in ("l1", self.l1), ("l2", self.l2):
            if isinstance(value, str) and value != "cv":
                raise bad_option(name, repr(value), "Use a number, or 'cv' to have it chosen")
            if isinstance(value, Real) and value != 0:
                non_negative(value, name)

    @property
    def is_squares(self) -> bool:
        return isinstance(self.cost, costs.Squares)

    @property
    def cross_validates(self) -> bool:
        return isinstance(self.l1, str) or isinstance(self.l2, str)

    def strengths(self, schema: Schema) -> tuple[Strength, Strength]:
        return _strength(self.l1, "l1", schema), _strength(self.l2, "l2", schema)


def as_cost(given: Any) -> Cost:
    if isinstance(given, str):
        return costs.named(given)
    if isinstance(given, type) or not callable(given):
        called = (
            f"Call it, as in costs.{given.__name__.lower()}(...)"
            if given in (costs.Huber, costs.Quantile)
            else "Give a function of (prediction, y), or a name such as 'logistic'"
        )
        raise bad_option("cost", repr(given), called)
    return costs.squares if given is costs.cost else given


def built_in(cost: Cost) -> RowCost | None:
    return cost if isinstance(cost, RowCost) else None


def _strength(given: Asked, name: str, schema: Schema) -> Strength:
    if isinstance(given, str | Real):
        return Strength(None if isinstance(given, str) else float(given), np.ones(schema.columns))
    if schema.names and column_names(labelled := select_columns(given, schema.names)):
        given = as_tensor(labelled, name).flatten()
    values = to_numpy(non_negative(given, name))
    if values.shape not in ((), (schema.columns,)):
        raise InputError(
            f"{name} has shape {values.shape} but X has {schema.columns} columns. "
            "Give one number, or one per column."
        )
    return Strength(1.0, values.copy()) if values.ndim else _strength(float(values), name, schema)
