"""Which pass to make. The plain ones serve anywhere, and the others where they win."""

from typing import TypeGuard

import torch
from torch import Tensor

from ...rows.arrays import Arrays
from ...rows.source import Rows
from ...rows.units import Units
from ..problem import SQUARES, RowCost
from .compensated import compensated_pass
from .fused import FUSED
from .gram import plain_gram, threaded_gram
from .one_pass import Pass
from .plain import PLAIN

WORTH_COMPILING = 2**23  # numbers in X: below this, loading the compiler costs more than it saves
WORTH_THREADS = 2**20  # numbers in X
MAX_TARGETS = 8  # beyond this, matrix products win


def quickest_pass(rows: Rows, cost: RowCost) -> Pass:
    suits = cost == SQUARES and rows.schema.outputs <= MAX_TARGETS
    return FUSED if suits and _large_on_cpu(rows, WORTH_COMPILING) else PLAIN


def finest_pass(cost: RowCost, low: Tensor) -> Pass:
    return compensated_pass(low) if cost == SQUARES else PLAIN


def gram_of(rows: Rows, units: Units) -> Tensor:
    if _large_on_cpu(rows, WORTH_THREADS):
        return threaded_gram(rows, units)
    return plain_gram(rows, units)


def _large_on_cpu(rows: Rows, numbers: int) -> TypeGuard[Arrays]:
    floats = rows.schema.dtype in (torch.float32, torch.float64) and rows.device.type == "cpu"
    return isinstance(rows, Arrays) and floats and rows.X.numel() >= numbers
