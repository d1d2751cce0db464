"""Which fold of a cross-validation each row is in. A fold is known by a whole number."""

import hashlib
from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..support.options import bad_option, option, require_count

Folds: TypeAlias = NDArray[np.int64]

GAPS = "nan", "NaT", "None", "<NA>"  # as they print
MAX_FOLDS = 1000  # each has its own sums and its own path


class Folding:
    """From a count, or from one label per row."""

    def __init__(self, folds: Any) -> None:
        self.count, self.labelled = 0, None
        if isinstance(folds, Integral) or not np.ndim(folds):
            require_count(folds, "folds", least=2)
            self.count = int(folds)
            require_few(self.count)
        else:
            self.labelled = _of_labels(folds.cpu() if isinstance(folds, Tensor) else folds)

    def of(self, start: int, rows: int) -> Folds:
        if self.labelled is None:
            return dealt(start, rows, self.count)
        if start + rows > len(self.labelled):
            self.require_rows(start + rows)
        return self.labelled[start : start + rows]

    def require_rows(self, rows: int) -> None:
        if self.labelled is not None and len(self.labelled) != rows:
            raise InputError(
                f"folds has {len(self.labelled):,} labels, but {rows:,} rows were read. Give one "
                "label per row, or a count such as 5."
            )


def dealt(start: int, rows: int, count: int, seed: int = 0) -> Folds:
    """Every `count` rows in a row go one to each fold, so that sorted rows are shared evenly.

    Each round begins at a fold of its own, so that no cycle in the rows stays in step.
    """
    rounds, places = np.divmod(np.arange(start, start + rows), count)
    mixed = (rounds.astype(np.uint64) + np.uint64(seed % 2**63)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x2545F4914F6CDD1D)
    return np.asarray((places + (mixed >> np.uint64(33)).astype(np.int64)) % count)


def numbered(labels: Iterable[object]) -> Folds:
    """By their text alone, so that batches and ranks agree without meeting."""
    digests = (hashlib.blake2b(str(label).encode(), digest_size=7).digest() for label in labels)
    return np.array([int.from_bytes(digest) for digest in digests], dtype=np.int64)


def require_few(count: int) -> None:
    if count > MAX_FOLDS:
        raise InputError(
            f"There are {count:,} folds, and the limit is {MAX_FOLDS:,}. Give {option('folds')} "
            "fewer, with several groups to a label."
        )


def _of_labels(labels: Any) -> Folds:
    values = np.asarray(labels)
    if values.size != len(values):
        raise bad_option("folds", f"of shape {values.shape}", "Give one label per row")
    values = values.ravel().astype(str) if values.dtype.kind == "O" else values.ravel()
    distinct, at = np.unique(values, return_inverse=True)
    for gap in np.flatnonzero(np.isin(distinct.astype(str), GAPS)):
        raise InputError(f"folds has no label at row {(at == gap).argmax()}. Give every row one.")
    require_few(len(distinct))
    return numbered(distinct)[at]
