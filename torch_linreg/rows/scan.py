"""All that one reading of some rows keeps: what they are, how many, and their sums."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..support.devices import CPU
from ..support.parallel import merged
from .arrays import Arrays
from .condensing.exact import exact_sums
from .distinct import marks_of
from .folds import require_few
from .schema import Schema
from .sums import Sums

MARKED_ROWS = 2**14  # of a batch: enough to fill the marks


class Scan(NamedTuple):
    schema: Schema
    rows: int
    weight_unit: float
    sums: Sums  # with the weights in that unit
    marks: NDArray[np.bool_] | None  # if the rows will not be read again
    folds: dict[int, "Scan"] | None = None  # of each fold, on the host

    @staticmethod
    def of(part: Arrays, exact: bool) -> "Scan":
        return Scan(part.schema, part.count, part.weight_unit, part.sums(exact), None, _folds(part))

    @property
    def device(self) -> torch.device:
        return self.sums.device

    def to(self, device: torch.device) -> "Scan":
        return self._replace(sums=self.sums.to(device))

    def merge(self, later: "Scan") -> "Scan":
        """On a GPU, if either is."""
        schema = self.schema.merge(later.schema)
        unit = max(self.weight_unit, later.weight_unit)
        device = later.device if self.device.type == "cpu" else self.device
        a = self.to(device)
        b = later.to(device)
        sums = a.sums.weighed(a.weight_unit / unit).merge(b.sums.weighed(b.weight_unit / unit))
        marks = None if a.marks is None or b.marks is None else a.marks | b.marks
        ours = a.folds or {}
        theirs = b.folds or {}
        folds = {at: merged([ours.get(at), theirs.get(at)], Scan.merge) for at in ours | theirs}
        require_few(len(folds))
        return Scan(schema, a.rows + b.rows, unit, sums, marks, folds)


def extended(scan: Scan | None, part: Arrays) -> Scan:
    """With more rows, which will not be read again."""
    if scan:
        scan.schema.merge(part.schema)  # or an error
    earlier = scan.sums if scan and scan.weight_unit == part.weight_unit else None
    sums = exact_sums(part, earlier)
    marks = marks_of(part.spread(MARKED_ROWS).X)
    own = Scan(part.schema, part.count, part.weight_unit, sums, marks, _folds(part))
    return merged([scan, own], Scan.merge)


def _folds(part: Arrays) -> dict[int, Scan]:
    return {fold: Scan.of(rows, exact=False).to(CPU) for fold, rows in part.each_fold.items()}
