"""A table's training rows in their order, as the statistics take them."""

from collections.abc import Callable, Iterator

import torch

from ...fitting.result import Fit
from ...support.parallel import Add, Value, merged_in_pairs
from ...support.tensors import Batch, Floats
from ..encode.design import Design
from ..encode.matrix import encoded
from ..encode.splits import ValueBatch
from ..read.table import FILE_ROWS


def walk(design: Design, fit: Fit, rows: int | None = None) -> Iterator[tuple[Batch, ValueBatch]]:
    """This rank's, with the values they came from. With `rows`, those among the first so many."""
    splits = design.splits
    for values in (split.training for split in splits) if rows is None else splits.leading(rows):
        for X, part in encoded(design, values):
            yield as_batch(fit, X, part), part


def as_batch(fit: Fit, X: Floats, values: ValueBatch) -> Batch:
    unit = fit.variances.sums.rows.weight_unit
    y, weights = (torch.tensor(v[:, None]) for v in (values.y, values.weights / unit))
    return Batch(torch.from_numpy(X), y, weights)


def total(
    design: Design,
    fit: Fit,
    of: Callable[[Batch, ValueBatch], Value],
    add: Add[Value],
    rows: int | None = None,
) -> Value:
    """Over all ranks."""
    own = merged_in_pairs((of(*each) for each in walk(design, fit, rows)), add)
    return design.splits.total([own], add)


def file_of(values: ValueBatch) -> int:
    return int(values.places[0] // FILE_ROWS)
