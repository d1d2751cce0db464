"""How many distinct rows some columns have. Rows that repeat round alike, and so count once."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..support.tensors import SIGNED, Batch
from .schema import LONG_INTEGERS
from .source import Rows

PLACES = 1024  # enough to tell a few thousand values from more
MARKED = 2**17  # numbers of a batch
ALL = slice(None)


def marks_of(X: Tensor) -> NDArray[np.bool_]:
    """(PLACES, d + 1): where each column's values fall by their hashes, and then whole rows.

    Of many columns, each need show only a few values, since their counts will be multiplied.
    """
    few = X[:: X.numel() // MARKED | 1]
    rows = _hashes(X.view(SIGNED[X.itemsize]).sum(dim=1, keepdim=True))
    places = [hashes >> 32 & (PLACES - 1) for hashes in (_hashes(few), rows)]
    marks = [at.new_zeros(PLACES, at.shape[1]).bool().scatter_(0, at, True) for at in places]
    return torch.cat(marks, dim=1).cpu().numpy()


def distinct_rows(rows: Rows, columns: Tensor, most: int, targets: bool = False) -> float:
    """Count no further than `most`, or estimate from their marks if the rows are gone.

    With `targets`, rows that differ only in those are distinct too. The marks cannot show that.
    """

    def hashed(batch: Batch) -> Tensor:
        hashes = _hashes(batch.X, columns)
        return _of_rows(torch.cat([hashes, _hashes(batch.y)], dim=1) if targets else hashes)

    def union(seen: Tensor, more: Tensor) -> Tensor:
        return torch.cat([seen, more]).unique() if len(seen) < most else seen

    if rows.marks is None:
        return len(rows.total(hashed, union, start=columns[:0]))
    counts = -PLACES * np.log1p(-rows.marks.mean(axis=0))
    # The columns cancel, so some follow from the rest. Half are taken to vary freely.
    free = np.sort(counts[columns.tolist()])[::-1][: len(columns) // 2]
    return float(min(free.prod(), counts[-1], most))


def _hashes(X: Tensor, columns: Tensor | slice = ALL) -> Tensor:
    bits = X.view(torch.int64) if X.dtype in LONG_INTEGERS else X.double().view(torch.int64)
    return _mixed(_mixed(bits[:, columns]))


def _of_rows(hashes: Tensor) -> Tensor:
    odd = torch.arange(1, 2 * hashes.shape[1] + 1, 2, device=hashes.device)
    return _mixed((hashes * odd).sum(dim=1))


def _mixed(bits: Tensor) -> Tensor:
    return (bits ^ (bits >> 29)) * 0x2545F4914F6CDD1D  # an odd number; overflow wraps
