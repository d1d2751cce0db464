"""Where a run starts: at a constant, or on many rows, at the minimum of a sample.

A larger sample gives the Hessian. It can overstate a curvature by no more than its stride, so short
steps are still evidence.
"""

import numpy as np
import torch
from torch import Tensor

from ...costs import Quantile, squares
from ...errors import InputError
from ...rows.arrays import Arrays
from ...rows.source import Rows
from ...support.tensors import Batch, beside, to_numpy
from ..derivatives import totals_of
from ..sampling import STRIDES
from ..targets import Target
from .minimum import settle
from .run import TargetRun
from .stopping import PASSABLE, Settling

ROWS_PER_COEFFICIENT = 80, 800  # at which a Hessian is right to about 11% and 3.5%
LEAST_COEFFICIENTS = 25  # to size a sample by
SAMPLE_AIM = 0.1  # a sample's own minimum is further than this from that of all the rows
STEEPER = 10  # times a row's slope: a whitened gradient is at most 1 if the sample is typical


def samples_of(rows: Rows, target: Target) -> list[Arrays]:
    """The smaller first. None where they would not pay."""
    if not isinstance(rows, Arrays) or isinstance(target.cost, Quantile):
        return []
    size = max((rows.schema.columns + 1) * target.outputs, LEAST_COEFFICIENTS)
    strides = {
        max((stride for stride in STRIDES if rows.count // stride >= each * size), default=0)
        for each in ROWS_PER_COEFFICIENT
    }
    found = (rows.every(stride) for stride in sorted(strides - {0}, reverse=True))
    return [sample for sample in found if sample.count >= ROWS_PER_COEFFICIENT[0] * size / 2]


def start_on(run: TargetRun, samples: list[Arrays]) -> None:
    """The run will stall at once if a row that the samples lack is far from all that they have."""
    rows = run.reader.rows
    near = False
    for sample in samples:
        run.turn_to(sample)
        try:
            if near:
                run.go(totals_of(run.cost), [True])
            else:
                start_level(run)
                near = settle(run, SAMPLE_AIM) == "converged"
        except InputError:  # which may not be true of all the rows, and if it is they will say so
            near = False
    run.turn_to(rows)
    if near:
        run.gradient_limit = STEEPER * run.newton.slope
    else:
        start_level(run)


def start_level(run: TargetRun) -> None:
    """At the best of a few constant predictions, so that nothing overflows on the way there."""
    target = run.target
    theta = np.zeros_like(run.theta)
    mean = run.target.mean
    run.newton.forget()
    run.width = 0.0
    run.move_to(theta)
    if not run.reader.units.intercept or target.of_residuals:
        return
    levels = np.array([0 * mean, mean, np.log(mean), np.log(mean / (1 - mean)), 1 / mean])
    levels = levels[np.isfinite(levels).all(axis=1)]
    levels -= levels @ target.flat @ target.flat.T

    def costs(batch: Batch) -> Tensor:
        y = target.of(batch)
        totals = totals_of(target.cost)
        each = (totals(h.expand(len(y), -1), y, batch.weights)[0] for h in beside(levels, y))
        return torch.stack(list(each))

    found = to_numpy(run.reader.rows.total(costs))
    theta[:, 0] = levels[np.where(np.isfinite(found), found, np.inf).argmin()]
    run.move_to(theta)
    if not np.isfinite(found).any() and target.classes is None:
        Settling(run, PASSABLE).of(totals_of(squares))  # small residuals may not overflow
        run.newton.forget()
