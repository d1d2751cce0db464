"""Fit each target of a cost other than squares, and put the runs together."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...costs import Softmax
from ...rows.arrays import Arrays
from ...rows.source import Rows
from ...rows.units import Units
from ...support.tensors import Floats, to_numpy
from ..coordinates import Coordinates, factorise, unrotated
from ..derivatives import totals_of
from ..gauge import Gauge
from ..moments import Moments, moments_of
from ..problem import Penalty, Problem, in_standard_units
from ..sampling import factor_of_sample
from ..solution import Solution, Trail, solution_of
from ..stopping import Evidence
from ..targets import Target
from .minimum import settle
from .reading import Reader
from .run import TargetRun
from .start import samples_of, start_on
from .stopping import AIM, PASSABLE


class Frame(NamedTuple):
    """The units and coordinates of the features, which every target shares."""

    problem: Problem
    coordinates: Coordinates
    moments: Moments | None

    def run(self, target: Target, penalty: Penalty, max_steps: int) -> TargetRun:
        rows, units, _ = self.problem
        gauge = Gauge(Problem(rows, _for_targets(units, [target]), penalty), self.coordinates)
        return TargetRun(Reader(rows, units, self.coordinates, target), penalty, gauge, max_steps)


def minimise_any(
    rows: Rows, intercept: bool, targets: list[Target], penalty: Penalty, max_steps: int
) -> tuple[Solution, list[Target]]:
    """Also gives the targets as they ended, which is with a δ for Huber's cost."""
    samples = samples_of(rows, targets[0])
    frame = frame_of(rows, intercept, penalty, samples)
    runs, evidence = [], []
    for at, target in enumerate(targets):
        run = frame.run(target, frame.problem.penalty.of_target(at), max_steps)
        start_on(run, samples)
        outcome = settle(run, AIM)
        gradient, method = run.newton.aim.gradient, frame.coordinates.method
        evidence.append(Evidence(outcome, run.error, PASSABLE, gradient, method, False))
        runs.append(run)

    steps = max(len(run.history) for run in runs)
    paths, costs = zip(*(_padded(run, steps) for run in runs), strict=True)
    worst = max(evidence, key=lambda found: (found.status != "converged", found.error))
    theta = np.concatenate(paths, axis=1)
    if isinstance(targets[0].cost, Softmax) and not penalty:
        theta = theta - theta[:, :1]  # only differences matter, so the first class is the reference
    trail = Trail(theta, np.stack(costs, axis=1), np.zeros_like(theta[0]), worst)
    problem = frame.problem._replace(units=_for_targets(frame.problem.units, targets))
    fitted = [replace(run.target, cost=run.cost) for run in runs]
    return solution_of(trail, problem, frame.coordinates, frame.moments), fitted


def frame_of(rows: Rows, intercept: bool, penalty: Penalty, samples: list[Arrays]) -> Frame:
    """That of squares, which also decides which columns are dependent."""
    if not penalty.is_one_ridge:
        return unrotated_frame(rows, intercept, penalty)
    for sample in samples:
        if factor := factor_of_sample(sample, intercept, penalty):
            return Frame(factor.problem._replace(rows=rows), factor.coordinates, None)
    factor = factorise(rows, intercept, penalty)
    return Frame(factor.problem, factor.coordinates, factor.moments)


def unrotated_frame(rows: Rows, intercept: bool, penalty: Penalty) -> Frame:
    units = in_standard_units(rows, rows.sums().extent, intercept, penalty).units
    moments = moments_of(rows.sums(), units)
    units = replace(units, y_scale=np.ones(len(units.y_scale)))  # h stays in the cost's own
    coordinates = unrotated(np.sqrt(to_numpy(moments.gram.diagonal())), rows.device)
    return Frame(Problem(rows, units, penalty.in_units(units)), coordinates, moments)


def _for_targets(units: Units, targets: list[Target]) -> Units:
    """h stays in the cost's own units."""
    shift = np.array([target.shift for target in targets for _ in range(target.outputs)])
    return replace(units, y_shift=shift, y_scale=np.ones(len(shift)))


def _padded(run: TargetRun, steps: int) -> tuple[Floats, Floats]:
    """Its path and its costs. A run that ended sooner than others stays where it is."""
    final = run.newton.base.cost
    if run.width:  # that was of the cost with its kinks rounded off
        final = run.reader.read(totals_of(run.cost), run.theta, curved=False).cost
        final += run.newton.penalty(run.theta).sum()
    run.history.mark()
    path, costs = run.history.parameters["theta"], np.append(run.history.cost, final)
    at = np.minimum(np.arange(steps + 1), len(costs) - 1)
    return path[at], costs[at]
