"""Sums in float64 on any device: one batched matrix product for each batch of rows."""

from ...support.double_double import Wide, each_plus, widen
from ...support.native import native
from ...support.tensors import SHORT_SUM, Batch, in_blocks
from ..source import Rows
from ..sums import ROUGH, Sums
from ..units import Scaling


def plain_sums(rows: Rows) -> Sums:
    extent = rows.extent()
    shift = extent.centre
    scale = extent.scale(extent.centre)
    scaling = Scaling.of(shift, scale, rows.schema.columns)

    # Each block has a matrix of its own. Together these should not be much larger than the rows.
    short_sums = 1 + scaling.size // (2 * SHORT_SUM)

    def sums(batch: Batch) -> tuple[Wide, Wide]:
        values = batch.weigh(scaling.rounded(batch), power=0.5)
        p = scaling.size
        blocks = in_blocks(values, short_sums * SHORT_SUM)
        products = blocks[..., :p].mT @ blocks
        squares = blocks[..., p:].square().sum(dim=1)
        return widen(products.sum(dim=0)), widen(squares.sum(dim=0))

    products, squares = rows.total(sums, each_plus)
    rough = Wide(native(products.high), None)
    return Sums.fresh(extent, shift, scale, rough, squares, short_sums * ROUGH)
