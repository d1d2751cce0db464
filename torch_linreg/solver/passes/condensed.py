"""The pass over the condensed rows: the model, the cost and autograd, as a learner writes them."""

from torch import Tensor

from ...costs import half_square
from ...model import LinearModel
from ...rows.sums import LEAST_ROUGH
from ..problem import Problem
from ..triangle import Triangle
from .one_pass import Pass


def condensed_pass(triangle: Triangle, roundoff: float) -> Pass:
    def costs(model: LinearModel, _: Problem) -> Tensor:
        return half_square(model(triangle.R), triangle.targets).sum(dim=0) + triangle.rest / 2

    return Pass(costs, max(roundoff, LEAST_ROUGH), condensed=True)
