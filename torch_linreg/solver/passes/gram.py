"""The Gram matrix of the rows in standard units: Σ v z zᵀ / Σ v."""

import math
import threading
from functools import cache, partial, reduce
from operator import iadd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...rows.arrays import Arrays
from ...rows.source import Rows, batch_size
from ...rows.units import Units
from ...support.tensors import Batch, Floats
from ...support.threads import in_parallel

GRAM_ROWS = 2**14  # a sum of n equal terms can be off by n roundings, so sums are kept short
GRAM_TASK = 2500  # rows that a thread takes at a time


def plain_gram(rows: Rows, units: Units) -> Tensor:
    size = min(2 * batch_size(rows), GRAM_ROWS)
    return rows.total(partial(gram_of_batch, units), size=size) / rows.total_weight


def gram_of_batch(units: Units, batch: Batch) -> Tensor:
    Z = batch.weigh(units.features(batch.X), power=0.5)
    return Z.T @ Z


def threaded_gram(rows: Arrays, units: Units) -> Tensor:
    """NumPy knows that ZᵀZ is symmetric and does half the work. Each thread takes whole batches."""
    first, shift = int(units.intercept), units.shift.numpy()
    inverse_scale = units.lead(1 / units.scale, 1.0).numpy()

    @np.errstate(all="ignore")
    def gram(batch: Batch) -> Floats:
        Z = np.empty((len(batch.X), first + len(shift)))
        Z[:, :first] = 1
        np.subtract(batch.X.numpy(), shift, out=Z[:, first:])
        Z *= inverse_scale
        if batch.weights is not None:
            Z *= np.sqrt(batch.weights.numpy())
        return Z.T @ Z

    size = math.ceil(len(rows.X) / (2 * math.ceil(len(rows.X) / GRAM_TASK / 2)))
    with _ONE_AT_A_TIME, _blas().limit(limits=1), np.errstate(all="ignore"):
        total = reduce(iadd, in_parallel(gram, rows.batches(size)))
    return torch.from_numpy(total).div_(rows.total_weight)


_ONE_AT_A_TIME = threading.Lock()  # the limit is global, and must be undone in the order it was set


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
