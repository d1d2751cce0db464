"""Rows reduced to a fixed size, a batch at a time. Pickles name this module, so it cannot move."""

from typing import Any, Self

import torch

from ..errors import InputError, plain_memory_errors
from ..support.devices import CPU, autograd_on
from ..support.double_double import Wide
from ..support.parallel import merged
from ..support.tensors import Array, quietly
from .stream import Scan, batch_to_arrays, extended
from .sums import Sums
from .units import Extent, Schema

STATE_VERSION = 1


class Condensed:
    """This holds any number of rows, in a size set by the columns. `fit` takes it as its data.

    >>> from torch_linreg import fit
    >>> monday = Condensed().add([1.0, 2.0], [3.0, 5.0])
    >>> tuesday = Condensed().add([3.0], [7.0])
    >>> fit(monday + tuesday).coef
    array([2.])
    """

    def __init__(self) -> None:
        self.scan: Scan | None = None

    @property
    def rows(self) -> int:
        """Count the rows that have been added, less those of weight zero."""
        return self.scan.rows if self.scan else 0

    @autograd_on()
    @plain_memory_errors()
    @quietly
    def add(self, X: Array, y: Array, weights: Array | None = None) -> Self:
        """Take in a batch, on the device where it is. One that is refused changes nothing."""
        part = batch_to_arrays(X, y, weights)
        if part:
            self.scan = extended(self.scan, part)
        return self

    @autograd_on()
    @plain_memory_errors()
    @quietly
    def __add__(self, other: "Condensed") -> "Condensed":
        if not isinstance(other, Condensed):
            return NotImplemented
        both = Condensed()
        both.scan = merged([self.scan, other.scan], Scan.merge)
        return both

    def __radd__(self, zero: int) -> "Condensed":
        """Allow `sum`, which starts from 0."""
        return self + Condensed() if isinstance(zero, int) and zero == 0 else NotImplemented

    def __repr__(self) -> str:
        if not self.scan:
            return "Condensed(no rows)"
        d, k = self.scan.schema[:2]
        return f"Condensed(rows={self.rows}, columns={d}, targets={k})"

    def __getstate__(self) -> dict[str, Any]:
        """Keep only arrays and plain values, so that it loads with no GPU and in later versions."""
        if not self.scan:
            return {"version": STATE_VERSION}
        schema, rows, unit, sums, marks, _ = self.scan.to(CPU)
        extent, shift, scale, products, squares, rounding = sums
        return {
            "version": STATE_VERSION,
            "schema": (str(schema.dtype), schema.precision, schema.names, schema.targets),
            "rows": (rows, unit, marks, tuple(extent)),
            "sums": (shift, scale, tuple(products), tuple(squares), rounding),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise InputError("These condensed rows are from a later version. Upgrade torch_linreg.")
        self.scan = None
        if "sums" in state:
            kind, precision, names, targets = state["schema"]
            rows, unit, marks, extent = state["rows"]
            shift, scale, products, squares, rounding = state["sums"]
            sums = Sums(Extent(*extent), shift, scale, Wide(*products), Wide(*squares), rounding)
            dtype = getattr(torch, kind.removeprefix("torch."))
            d = len(precision)
            weighted = sums.extent.weight * unit != rows
            schema = Schema(d, len(shift) - d, dtype, precision, names, targets, CPU, 0.0, weighted)
            self.scan = Scan(schema, rows, unit, sums, marks)
