"""Take a run to the minimum of its cost, by whatever that cost needs on the way."""

import math
from functools import cache
from typing import cast

from ...costs import HUBER_WIDTH, Huber, Quantile
from ...errors import InputError
from ...rows.order import median
from ..derivatives import totals_of
from .kinks import NARROWEST, through_the_kinks
from .run import TargetRun
from .stopping import Outcome, Settling


class Unsettled(Exception):
    """Ends the search for Huber's δ."""


def settle(run: TargetRun, aim: float) -> Outcome:
    if run.target.finds_its_scale:
        return _with_its_own_scale(run, aim)
    return _at_fixed_cost(run, aim)


def _at_fixed_cost(run: TargetRun, aim: float) -> Outcome:
    known_kink = isinstance(run.cost, Quantile)
    outcome = "kinked" if known_kink else Settling(run, aim).of(totals_of(run.cost))
    if outcome != "kinked":
        return outcome
    theta = run.theta
    try:
        return through_the_kinks(run, aim)
    except InputError:
        if known_kink:
            raise
    # A cost that overflows far away cannot be rounded off. Its setbacks came from its steepness.
    run.may_round = False
    run.newton.forget()
    run.move_to(theta)
    return Settling(run, aim).of(totals_of(run.cost))


def _with_its_own_scale(run: TargetRun, aim: float) -> Outcome:
    """Finds the δ whose fit has residuals that ask for that same δ."""
    from scipy.optimize import brentq

    def least() -> float:
        return math.log(100 * NARROWEST * max(run.target.spread, run.size))

    def wanted() -> float:
        theta = run.theta
        size = median(run.reader.rows, lambda batch: run.reader.residuals(theta, batch).abs())
        return max(math.log(HUBER_WIDTH * size), least()) if size else least()

    def fit_at(log_delta: float) -> None:
        run.cost = Huber(math.exp(log_delta))
        if (outcome := _at_fixed_cost(run, aim)) != "converged":
            raise Unsettled(outcome)

    @cache
    def shortfall(log_delta: float) -> float:
        fit_at(log_delta)
        return wanted() - log_delta

    at = wanted() if run.theta.any() else math.log(HUBER_WIDTH * run.target.spread)
    boldness = 1.0
    try:
        while abs(gap := shortfall(at)) > aim / 100:
            further = max(at + gap + math.copysign(min(boldness * abs(gap), 0.5), gap), least())
            if shortfall(further) * gap < 0:
                fit_at(brentq(shortfall, at, further, xtol=aim / 100))
                break
            at = further
            boldness = 2 * boldness
    except Unsettled as stopped:
        return cast(Outcome, stopped.args[0])
    return "converged"
