"""Condense a table's rows without writing out its indicator columns.

A level's sums are those of the other terms over its rows, and with another level, a count.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ...rows.given import to_arrays
from ...rows.scan import Scan
from ...rows.schema import Extent
from ...rows.sums import EXACT, Sums
from ...rows.units import Scaling
from ...support.double_double import Wide, added_up, cut
from ...support.native import Native, native
from ...support.tensors import Floats
from .design import Design
from .features import Categorical, encode
from .splits import ValueBatch


def scan_by_level(design: Design, batch: ValueBatch, precision: Floats) -> Scan:
    numeric = [f for f in design.features if not isinstance(f, Categorical)]
    is_number = np.array([not isinstance(f, Categorical) for f in design.features for _ in f.terms])
    X = np.zeros((len(batch.y), is_number.sum()), order="F")
    encode(numeric, batch.numbers, batch.labels, X)
    part = to_arrays(X, batch.y, batch.weights if design.weights else None, "cpu", None)
    dense = part.sums(exact=True)
    (rows,) = part.batches(part.count)
    levels = _indicators(design, batch)

    values = Scaling.of(dense.shift, dense.scale, X.shape[1]).unrounded(rows)
    values = values if rows.weights is None else values.times(native(rows.weights))
    slices = cut(values, 0)  # each of which adds up without rounding
    totals = added_up([levels @ piece for piece in slices])
    together = added_up([(levels.multiply(piece[:, 0]) @ levels.T).toarray() for piece in slices])

    # The columns are now 1, the numbers, the target and the levels. Put them as the terms are.
    p = 1 + X.shape[1]
    d = len(is_number)
    order = np.r_[0, np.where(is_number, is_number.cumsum(), p + (~is_number).cumsum()), p]

    def arranged(own: Floats, totals: Floats, together: Floats) -> Native:
        whole = np.block([[np.pad(own, ((0, 1), (0, 0))), totals.T], [totals, together]])
        return whole.take(order[:-1], axis=0).take(order, axis=1)

    def with_levels(own: NDArray[Any], of_levels: Any) -> Native:
        return np.append(own, np.broadcast_to(of_levels, len(totals.high))).take(order[1:] - 1)

    sizes = levels.sum(axis=1)
    weight = dense.extent.weight
    found = sizes == len(X), sizes > 0, totals.high[:, 0] / weight, True
    extent = Extent._make([*map(with_levels, dense.extent[:4], found), weight])
    products = Wide(*map(arranged, dense.products, totals, together))
    units = with_levels(dense.shift, 0.0), with_levels(dense.scale, 1.0)
    sums = Sums.fresh(extent, *units, products, dense.squares, EXACT)
    schema = part.schema._replace(columns=d, precision=precision, names=design.terms)
    return Scan(schema, part.count, part.weight_unit, sums, None)


def _indicators(design: Design, batch: ValueBatch) -> Any:
    """Sparse, with a row for each term of the text columns and a column for each of their rows."""
    blocks = []
    for feature in design.features:
        if isinstance(feature, Categorical):
            positions = feature.positions(batch.labels[feature.name])
            entries = np.ones(len(positions)), positions, np.arange(len(positions) + 1)
            block = sparse.csc_array(entries, shape=(len(feature.levels), len(positions)))
            blocks.append(block.tocsr()[int(feature.reference) :])
    return sparse.vstack(blocks, format="csr")
