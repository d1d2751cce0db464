"""A source's batches, checked, and gathered into parts that are large enough to work on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..support.devices import Mode, in_its_own_mode
from ..support.tensors import Batch
from .arrays import Arrays
from .folds import Folding, Folds
from .given import batch_to_arrays
from .schema import Schema
from .source import batch_size

PART = 2**20  # numbers
MAX_ROWS = 8192


def gathered(source: Iterable[Any], mode: Mode, folding: Folding | None) -> Iterator[list[Arrays]]:
    """Runs of like batches. Those that wait are copied, since a source may reuse its arrays."""
    waiting: list[Arrays] = []
    rows = 0
    for batch in _batches(source, mode, folding):
        enough = enough_rows(batch)
        large = len(batch.X) >= enough
        if waiting and (large or _kind(batch) != _kind(waiting[0])):
            yield waiting
            waiting = []
            rows = 0
        waiting.append(batch if large else replace(batch, X=batch.X.clone(), y=batch.y.clone()))
        if (rows := rows + len(batch.X)) >= enough:
            yield waiting
            waiting = []
            rows = 0
    if waiting:
        yield waiting


def enough_rows(batch: Arrays) -> int:
    """Many more than the columns, since each part makes a matrix of those."""
    return max(PART // batch.width, min(8 * batch.width, MAX_ROWS), batch_size(batch))


def joined(run: list[Arrays]) -> Arrays:
    if len(run) == 1:
        return run[0]
    X = torch.cat([batch.X for batch in run])
    y = torch.cat([batch.y for batch in run])
    part = replace(run[0], X=X, y=y, schema=reduce(Schema.merge, (batch.schema for batch in run)))
    if part.folds is not None:
        part.folds = np.concatenate([cast(Folds, batch.folds) for batch in run])
    if part.weights is None:
        return part
    unit = max(batch.weight_unit for batch in run)
    weights = [cast(Tensor, batch.weighed_in(unit).weights) for batch in run]
    return replace(part, weights=torch.cat(weights), weight_unit=unit)


def _kind(batch: Arrays) -> list[Any]:
    tensors = batch.X, batch.y, batch.weights
    return [None if part is None else (part.shape[1:], part.dtype, part.device) for part in tensors]


def _batches(source: Iterable[Any], mode: Mode, folding: Folding | None) -> Iterator[Arrays]:
    read = 0
    for batch in in_its_own_mode(source if isinstance(source, Iterable) else [()], mode):
        shaped = isinstance(batch, tuple | list) and len(batch) in (2, 3)
        if not shaped or not hasattr(batch[0], "__len__"):
            raise InputError(
                "y is missing. Pass X and y, or a source of (X, y) batches such as a DataLoader."
            )
        if arrays := batch_to_arrays(*Batch(*batch)):
            rows = Batch(arrays.X, arrays.y, arrays.weights)
            yield replace(arrays, folds=folding.of(read, rows)) if folding else arrays
        read += len(batch[0])
    if folding:
        folding.require_rows(read)
