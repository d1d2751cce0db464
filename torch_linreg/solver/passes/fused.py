"""The pass for least squares on large arrays: by formula, in as many threads as torch may use."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...rows.arrays import Arrays
from ...rows.units import LONG_INTEGERS
from ...support.double_double import EPSILON
from ...support.tensors import Batch, Floats
from ...support.threads import in_parallel
from ..problem import Problem
from .one_pass import Pass, with_penalty

TASK = 2**23  # numbers that a thread takes at a time, whatever the number of threads


def _read(problem: Problem, theta: Tensor) -> tuple[Tensor, Tensor]:
    from . import kernels

    rows, units = cast(Arrays, problem.rows), problem.units
    first, d = int(units.intercept), len(units.shift)
    W, b = (theta[:, first:] / units.scale).numpy(), theta[:, :first].sum(dim=1).numpy()
    shift, y_shift, y_scale = units.shift.numpy(), units.y_shift.numpy(), units.y_scale.numpy()

    def sums(batch: Batch) -> Floats:
        # NumPy, because a torch operation here would start threads of its own.
        X, totals = batch.X.numpy(), np.zeros((len(theta), 2, d + 2))
        if batch.y.dtype in (*LONG_INTEGERS, torch.bfloat16):
            T = units.targets(batch.y).contiguous().numpy()
        else:
            with np.errstate(all="ignore"):
                T = np.subtract(batch.y.numpy(), y_shift, order="C") / y_scale
        v = np.empty(0) if batch.weights is None else batch.weights.numpy().flatten()
        X = X if X.itemsize in X.strides else np.ascontiguousarray(X)
        down, across = (stride // X.itemsize for stride in X.strides)
        extent = (len(X) - 1) * down + (d - 1) * across + 1
        flat = np.lib.stride_tricks.as_strided(X, (extent,), (X.itemsize,))
        if across == 1:
            kernels.by_rows(flat, down, (shift, W, b, T, v), totals)
        else:
            kernels.by_columns(flat, across, (shift, W, b, T, v), totals)
        return totals

    # An even number keeps two threads level. A row's overhead is that of about 8 more columns.
    tasks = 2 * math.ceil(len(rows.X) * (d + 8) / TASK / 2)
    batches = rows.batches(math.ceil(len(rows.X) / tasks))
    parts = np.stack(list(in_parallel(sums, batches, torch.get_num_threads())))
    total = torch.from_numpy(parts).sum(dim=(0, 2)) / rows.total_weight  # (k, d + 2)
    gradient = torch.cat([total[:, d : d + first], total[:, :d] / units.scale], dim=1)
    return total[:, -1] / 2, gradient


FUSED = Pass(with_penalty(_read), 2 * EPSILON)
