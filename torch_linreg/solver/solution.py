"""Where a run starts, and where it ended in the user's units."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from ..history import History
from ..model import LinearModel
from ..rows.units import Units
from ..support.double_double import Wide
from ..support.tensors import Floats
from .coordinates import Coordinates
from .moments import Moments
from .problem import Penalty, Problem
from .stopping import Evidence


class Trail(NamedTuple):
    """Before each step, and then after the last. In standard units, on the host."""

    theta: Floats  # (steps + 1, k, p)
    costs: Floats  # (steps + 1, targets), with the penalty
    low: Floats  # (k, p), what float64 could not add to the last θ
    evidence: Evidence


@dataclass(frozen=True)
class Solution:
    units: Units
    penalty: Penalty  # in standard units
    coordinates: Coordinates
    moments: Moments | None  # of all the rows, if the run condensed them
    weight: Floats  # (k, d), in the user's units
    bias: Floats  # (k,)
    theta: Wide  # (k, p), in standard units, on the host
    cost: Floats  # of each target, in standard units
    history: History
    evidence: Evidence


def model_at_zero(outputs: int, coordinates: Coordinates) -> tuple[LinearModel, History]:
    """Its weight is θ, in standard units. The history keeps every step of it."""
    size = len(coordinates.P)
    model = LinearModel(size, outputs, bias=False)
    model.weight = nn.Parameter(coordinates.P.new_zeros(outputs, size))
    return model, History({"theta": model.weight}, whole=True)


def solution_of(
    trail: Trail, problem: Problem, coordinates: Coordinates, moments: Moments | None
) -> Solution:
    (_, units, penalty) = problem
    history = History({})
    each = trail.costs * units.y_scale * units.y_scale
    costs = each.sum(axis=1) / each.shape[1]
    theta = Wide(trail.theta[-1], trail.low)
    (weights, biases) = units.coefficients(trail.theta)
    history.cost = costs[:-1]
    history.final_cost = float(costs[-1])
    history.parameters = {"weight": weights}
    if units.intercept:
        biases[-1], history.parameters["bias"] = units.exact_bias(theta), biases
    weight = weights[-1].copy()
    bias = biases[-1].copy()
    cost = trail.costs[-1]
    return Solution(
        units, penalty, coordinates, moments, weight, bias, theta, cost, history, trail.evidence
    )
