"""The Gram matrix of the rows in standard units."""

import math
import threading
from collections.abc import Iterable
from functools import cache, reduce
from operator import iadd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...rows.arrays import Chunk, Rows
from ...support.tensors import Floats
from ...support.threads import in_parallel
from ..units import Units
from .fused import is_large_on_cpu

GRAM_ROWS = 2**14  # a sum of n equal terms can be off by n roundings, so sums are kept short
GRAM_TASK = 2500  # rows that a thread takes at a time
WORTH_THREADS = 2**20  # numbers


def gram_of(rows: Rows, units: Units) -> Tensor:
    """Σ v z zᵀ / Σ v."""
    if is_large_on_cpu(rows, WORTH_THREADS):
        return threaded_gram(rows, units)
    chunks = rows.chunks(min(2 * rows.chunk_size, GRAM_ROWS))
    return rows.ranks.sum(gram_matrix(chunks, units)) / rows.total_weight


def gram_matrix(chunks: Iterable[Chunk], units: Units) -> Tensor:
    gram = units.penalty.new_zeros(len(units.penalty), len(units.penalty))
    for chunk in chunks:
        Z = chunk.weigh(units.features(chunk.X), power=0.5)
        gram += Z.T @ Z
    return gram


def threaded_gram(rows: Rows, units: Units) -> Tensor:
    """NumPy knows that ZᵀZ is symmetric and does half the work. Each thread takes whole chunks."""
    first, shift = int(units.intercept), units.shift.numpy()
    inverse_scale = units.lead(1 / units.scale, 1.0).numpy()

    @np.errstate(all="ignore")
    def gram(chunk: Chunk) -> Floats:
        Z = np.empty((len(chunk.X), first + len(shift)))
        Z[:, :first] = 1
        np.subtract(chunk.X.numpy(), shift, out=Z[:, first:])
        Z *= inverse_scale
        if chunk.weights is not None:
            Z *= np.sqrt(chunk.weights.numpy())
        return Z.T @ Z

    size = math.ceil(len(rows.X) / (2 * math.ceil(len(rows.X) / GRAM_TASK / 2)))
    with _ONE_AT_A_TIME, _blas().limit(limits=1), np.errstate(all="ignore"):
        total = reduce(iadd, in_parallel(gram, rows.chunks(size)))
    return torch.from_numpy(total).div_(rows.total_weight)


_ONE_AT_A_TIME = threading.Lock()  # the limit is global, and must be undone in the order it was set


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
