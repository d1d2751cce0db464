"""On many rows, most of the way is found on a sample, and a larger one gives the Hessian.

A sample can overstate a curvature by no more than its stride, so short steps are still evidence.
"""

from ...costs import Quantile
from ...errors import InputError
from ...rows.arrays import Arrays
from ...rows.source import Rows
from ..sampling import STRIDES
from .derivatives import totals_of
from .minimum import settle
from .run import TargetRun
from .targets import Target

ROWS_PER_COEFFICIENT = 80, 800  # at which a Hessian is right to about 11% and 3.5%
LEAST_COEFFICIENTS = 25  # to size a sample by
SAMPLE_AIM = 0.1  # a sample's own minimum is further than this from that of all the rows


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
    whole, near = run.reader, False
    for sample in samples:
        run.newton.reader = whole.on(sample)
        try:
            if near:
                run.go(totals_of(run.cost), SAMPLE_AIM, enough=lambda: True)
            else:
                run.start()
                near = settle(run, SAMPLE_AIM) == "converged"
        except InputError:  # which may not be true of all the rows, and if it is they will say so
            near = False
    run.newton.reader, run.primed = whole, near
    if not near:
        run.start()
