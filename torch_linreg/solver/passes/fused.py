"""The pass for large arrays on a CPU, in as many threads as torch is allowed."""

import math

import numpy as np
import torch
from torch import Tensor

from ...rows.arrays import Chunk, Rows
from ...support.tensors import Floats
from ...support.threads import in_parallel
from ..double_double import EPSILON
from ..units import LONG_INTEGERS, Units
from .objective import Pass, plain_pass

LARGE = 2**23  # numbers in X: below this, loading the compiler costs more than it saves
MAX_TARGETS = 8  # beyond this, matrix products win
TASK = 2**23  # numbers that a thread takes at a time, whatever the number of threads


def is_large_on_cpu(rows: Rows, numbers: int) -> bool:
    floats = rows.X.dtype in (torch.float32, torch.float64)
    return rows.in_memory and rows.device.type == "cpu" and floats and rows.X.numel() >= numbers


def quickest_pass(rows: Rows) -> Pass:
    if is_large_on_cpu(rows, LARGE) and rows.Y.shape[1] <= MAX_TARGETS:
        return Pass(fused_pass, 2 * EPSILON)
    return Pass(plain_pass, 32 * EPSILON)  # a chunk's rows may be added one after another


def fused_pass(theta: Tensor, rows: Rows, units: Units) -> tuple[Tensor, Tensor]:
    from . import kernels

    first, d = int(units.intercept), len(units.shift)
    W, b = (theta[:, first:] / units.scale).numpy(), theta[:, :first].sum(dim=1).numpy()
    shift, y_shift, y_scale = units.shift.numpy(), units.y_shift.numpy(), units.y_scale.numpy()

    def sums(chunk: Chunk) -> Floats:
        # NumPy, because a torch operation here would start threads of its own.
        X, totals = chunk.X.numpy(), np.zeros((len(theta), 2, d + 2))
        if chunk.Y.dtype in (*LONG_INTEGERS, torch.bfloat16):
            T = units.targets(chunk.Y).contiguous().numpy()
        else:
            with np.errstate(all="ignore"):
                T = np.subtract(chunk.Y.numpy(), y_shift, order="C") / y_scale
        v = np.empty(0) if chunk.weights is None else chunk.weights.numpy().flatten()
        X = X if X.itemsize in X.strides else np.ascontiguousarray(X)
        down, across = (stride // X.itemsize for stride in X.strides)
        extent = (len(X) - 1) * down + (d - 1) * across + 1
        flat = np.lib.stride_tricks.as_strided(X, (extent,), (X.itemsize,))
        if across == 1:
            kernels.by_rows(flat, down, shift, W, b, T, v, totals)
        else:
            kernels.by_columns(flat, across, shift, W, b, T, v, totals)
        return totals

    # An even number keeps two threads level. A row's overhead is that of about 8 more columns.
    tasks = 2 * math.ceil(len(rows.X) * (d + 8) / TASK / 2)
    chunks = rows.chunks(math.ceil(len(rows.X) / tasks))
    parts = np.stack(list(in_parallel(sums, chunks, torch.get_num_threads())))
    total = torch.from_numpy(parts).sum(dim=(0, 2)) / rows.total_weight  # (k, d + 2)
    gradient = torch.cat([total[:, d : d + first], total[:, :d] / units.scale], dim=1)
    costs = (total[:, -1] + (units.penalty * theta.square()).sum(dim=1)) / 2
    return costs, gradient + units.penalty * theta
