"""Fit each target of a cost other than squares, and put the runs together."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...costs import Softmax
from ...errors import InputError
from ...rows.arrays import Arrays
from ...rows.source import Rows
from ...support.tensors import Floats
from ..derivatives import totals_of
from ..problem import Penalty
from ..solution import Solution, Trail, solution_of
from ..stopping import Evidence
from ..targets import Target
from .frame import for_targets, frame_of
from .minimum import settle
from .run import TargetRun
from .start import samples_of, start_on
from .stopping import AIM, PASSABLE


def minimise_any(
    rows: Rows, intercept: bool, targets: list[Target], penalty: Penalty, max_steps: int
) -> tuple[Solution, list[Target]]:
    """Also gives the targets as they ended, which is with a δ for Huber's cost.

    Samples are only a short cut to the minimum. Any other verdict comes from a fit without them.
    """
    if samples := samples_of(rows, targets[0]):
        with suppress(InputError):
            solution, fitted = _minimise(rows, intercept, targets, penalty, max_steps, samples)
            if solution.evidence.status == "converged":
                return solution, fitted
    return _minimise(rows, intercept, targets, penalty, max_steps, [])


def _minimise(
    rows: Rows,
    intercept: bool,
    targets: list[Target],
    penalty: Penalty,
    max_steps: int,
    samples: list[Arrays],
) -> tuple[Solution, list[Target]]:
    frame = frame_of(rows, intercept, penalty, samples)
    runs = []
    evidence = []
    for at, target in enumerate(targets):
        run = frame.run(target, frame.problem.penalty.of_target(at), max_steps)
        start_on(run, samples)
        outcome = settle(run, AIM)
        gradient = run.newton.aim.gradient
        method = frame.coordinates.method
        evidence.append(Evidence(outcome, run.error, PASSABLE, gradient, method, False))
        runs.append(run)

    steps = max(len(run.history) for run in runs)
    paths, costs = zip(*(_padded(run, steps) for run in runs), strict=True)
    worst = max(evidence, key=lambda found: (found.status != "converged", found.error))
    theta = np.concatenate(paths, axis=1)
    if isinstance(targets[0].cost, Softmax) and not penalty:
        theta = theta - theta[:, :1]  # only differences matter, so the first class is the reference
    trail = Trail(theta, np.stack(costs, axis=1), np.zeros_like(theta[0]), worst)
    problem = frame.problem._replace(units=for_targets(frame.problem.units, targets))
    fitted = [replace(run.target, cost=run.cost) for run in runs]
    return solution_of(trail, problem, frame.coordinates, frame.moments), fitted


def _padded(run: TargetRun, steps: int) -> tuple[Floats, Floats]:
    """Its path and its costs. A run that ended sooner than others stays where it is."""
    final = run.newton.base.cost
    if run.width:  # that was of the cost with its kinks rounded off
        final = run.reader.read(totals_of(run.cost), run.theta, curved=False).cost
        final += run.newton.penalty(run.theta).sum()
    run.history.mark()
    path = run.history.parameters["theta"]
    costs = np.append(run.history.cost, final)
    at = np.minimum(np.arange(steps + 1), len(costs) - 1)
    return path[at], costs[at]
