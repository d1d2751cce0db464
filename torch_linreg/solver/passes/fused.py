"""The pass for least squares on a CPU: by formula, in as many threads as torch may use."""

import numpy as np
import torch
from torch import Tensor

from ...rows.units import LONG_INTEGERS, Scaling
from ...support.double_double import EPSILON
from ...support.tensors import Batch, Floats, flattened, readable
from ..problem import Problem
from .one_pass import Pass, with_penalty

TASK = 2**23  # numbers that a thread takes at a time, whatever the number of threads
MIN_ROW = 10  # columns: shorter rows do not fill the vector units


def _read(problem: Problem, theta: Tensor) -> tuple[Tensor, Tensor]:
    from . import kernels

    rows = problem.rows
    units = problem.units
    first = int(units.intercept)
    d = len(units.shift)
    W = theta.numpy()[:, first:] / units.scale
    b = theta.numpy()[:, :first].sum(axis=1)
    shift = units.shift
    targets = Scaling(False, np.empty(0), np.empty(0), units.y_shift, units.y_scale)

    def sums(batch: Batch) -> list[Floats]:
        # NumPy, because a torch operation here would start threads of its own.
        X = batch.X if batch.X.dtype == torch.float32 else batch.X.double()
        totals = np.zeros((len(theta), 2, d + 2))
        if batch.y.dtype in LONG_INTEGERS:
            T = np.ascontiguousarray(targets.unrounded(batch._replace(X=X[:, :0])).high)
        else:
            T = np.subtract(readable(batch.y), units.y_shift, order="C")
            T *= 1 / units.y_scale
        v = np.empty(0) if batch.weights is None else batch.weights.numpy().flatten()
        flat, down, across = flattened(X.numpy())
        if across == 1 and d >= MIN_ROW:
            kernels.by_rows(flat, down, (shift, W, b, T, v), totals)
        else:
            kernels.by_columns(flat, down, across, (shift, W, b, T, v), totals)
        return [totals]

    size = TASK // (d + 8)  # a row's overhead is that of about 8 more columns
    parts = np.stack(rows.total(sums, size=size, threaded=True))
    total = torch.from_numpy(parts).sum(dim=(0, 2)) / rows.total_weight  # (k, d + 2)
    gradient = torch.cat(
        [total[:, d : d + first], total[:, :d] / torch.from_numpy(units.scale)], dim=1
    )
    return total[:, -1] / 2, gradient


FUSED = Pass(with_penalty(_read), 2 * EPSILON)
