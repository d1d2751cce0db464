"""All that one reading of some rows keeps: what they are, how many, and their sums.

Rows that arrive in parts, perhaps only once, and perhaps on several ranks.

Rows reduced to a fixed size, a batch at a time.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError, plain_memory_errors
from ..support.devices import CPU, Device, autograd_on, choose_device
from ..support.double_double import Wide
from ..support.parallel import Add, Value, added, merged, moved
from ..support.ranks import Ranks
from ..support.tensors import Array, Progress, quietly
from .arrays import Arrays, batch_to_arrays
from .condensing import exact_sums
from .copies import marks_of
from .folds import require_few
from .source import OfBatch, device_for
from .sums import Sums
from .units import Extent, Schema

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


class Source(Protocol):
    """One rank's parts."""

    @property
    def once(self) -> bool:
        """Whether it can be read only once."""

    @property
    def at_hand(self) -> bool:
        """After the scan, whether `total` is possible."""

    def scan(self, once: bool, device: Device, progress: Progress | None) -> Scan | None:
        """The first reading, which is exact if any rank's is its only one. None for no rows."""

    def total(
        self,
        of: Callable[[Arrays], Value],
        add: Add[Value],
        threaded: bool,
        device: torch.device,
        progress: Progress | None,
    ) -> Value:
        """Another reading, which refuses rows that have changed."""


@dataclass(frozen=True)
class AlreadyRead:
    """A source of which only the scan is left."""

    found: Scan | None
    once = True
    at_hand = False

    def scan(self, *_: Any) -> Scan | None:
        return self.found

    def total(self, *_: Any) -> NoReturn:
        raise InputError(
            "This needs the rows again, but a generator is read only once and Condensed holds no "
            "rows. Fit arrays, or a source that can be read again, such as a list of batches."
        )


class Stream:
    """Condenses its source at once. Most fits never read it again."""

    streamed = True
    _chosen: tuple[int, bool] | None = None  # a fold, and whether its rows count or the others

    def __init__(
        self, source: Source, ranks: Ranks, device: Device, progress: Progress | None
    ) -> None:
        choose_device(device, CPU, worth_a_gpu=False)  # so that an absent one costs no rows
        self.source = source
        self.ranks = ranks
        self.progress = progress
        self.once = any(ranks.gather(source.once))
        own = source.scan(self.once, device, progress)
        if not (scan := self._of_all_ranks(own)):
            raise InputError("The data is empty. Pass at least one row of positive weight.")
        self.schema = scan.schema._replace(home=own.schema.home if own else CPU)

        # All ranks must do the same arithmetic, so a GPU is used by all or by none.
        chosen = device_for(device, own.device if own else CPU, scan.rows, scan.schema.columns)
        kinds, at_hand = zip(*ranks.gather((chosen.type, source.at_hand)), strict=True)
        self.device = (
            choose_device("cuda", CPU, True) if len(set(kinds)) > 1 and chosen == CPU else chosen
        )
        self.scan = scan.to(self.device)
        self.marks = cast(NDArray[np.bool_] | None, None)
        if not all(at_hand):
            self._let_go()

    @property
    def shared(self) -> bool:
        return self.ranks.size > 1

    @property
    def count(self) -> int:
        return self.scan.rows

    @property
    def weight_unit(self) -> float:
        return self.scan.weight_unit

    @property
    def total_weight(self) -> float:
        return self.extent().weight

    def extent(self) -> Extent:
        return self.scan.sums.extent

    def sums(self, exact: bool = False) -> Sums:
        if exact and not self.scan.sums.exact:
            own = self.source.total(
                partial(Scan.of, exact=True), Scan.merge, True, self.device, self.progress
            )
            self.scan = cast(Scan, self._of_all_ranks(own)).to(self.device)
        return self.scan.sums

    def total(
        self,
        of: OfBatch[Value],
        add: Add[Value] = added,
        start: Any = None,
        size: int = 0,
        threaded: bool = False,
    ) -> Value:
        def of_part(part: Arrays) -> Value:
            part = part.beside_fold(*self._chosen) if self._chosen else part
            return part.weighed_in(self.weight_unit).total(of, add, None, size, threaded)

        own = self.source.total(of_part, add, threaded, self.device, self.progress)
        return moved(self.ranks.merge(merged([start, own], add), add), self.device)

    @property
    def fold_sums(self) -> dict[int, Sums]:
        folds = self.scan.folds or {}
        unit = self.weight_unit
        return {at: scan.sums.weighed(scan.weight_unit / unit) for at, scan in folds.items()}

    def beside_fold(self, fold: int, inside: bool) -> "Stream":
        scans = (scan for at, scan in (self.scan.folds or {}).items() if (at == fold) == inside)
        some = copy.copy(self)
        some.scan = merged(scans, Scan.merge).to(self.device)
        some._chosen = (fold, inside)
        return some

    def kept(self) -> "Stream":
        """What was read once is let go, however few its rows."""
        kept = copy.copy(self)
        kept.progress = None
        if self.once:
            kept._let_go()
        return kept

    def _let_go(self) -> None:
        self.source = AlreadyRead(None)
        self.marks = self.scan.marks

    def _of_all_ranks(self, own: Scan | None) -> Scan | None:
        if not self.shared:
            return own
        return merged(self.ranks.gather(own and own.to(CPU)), Scan.merge)


STATE_VERSION = 1


class Condensed:
    """Any number of rows, in a size that depends only on the columns. `fit` takes it as its data.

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
        """How many have been added, less those of weight zero."""
        return self.scan.rows if self.scan else 0

    @autograd_on()
    @plain_memory_errors()
    @quietly
    def add(self, X: Array, y: Array, weights: Array | None = None) -> Self:
        """Take in a batch, on the device where it is. One that is refused changes nothing."""
        if part := batch_to_arrays(X, y, weights):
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
        """For `sum`, which starts from 0."""
        return self + Condensed() if isinstance(zero, int) and zero == 0 else NotImplemented

    def __repr__(self) -> str:
        if not self.scan:
            return "Condensed(no rows)"
        d, k = self.scan.schema[:2]
        return f"Condensed(rows={self.rows}, columns={d}, targets={k})"

    def __getstate__(self) -> dict[str, Any]:
        """Only arrays and plain values, so that it loads with no GPU and in later versions."""
        if not self.scan:
            return {"version": STATE_VERSION}
        schema, rows, unit, sums, marks, _ = self.scan.to(CPU)
        return {
            "version": STATE_VERSION,
            "schema": (str(schema.dtype), schema.precision, schema.names, schema.targets),
            "rows": (rows, unit, marks, tuple(sums.extent)),
            "sums": (
                sums.shift,
                sums.scale,
                tuple(sums.products),
                tuple(sums.squares),
                sums.rounding,
            ),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise InputError("These condensed rows are from a later version. Upgrade torch_linreg.")
        self.scan = None
        if "sums" in state:
            (kind, precision, *names) = state["schema"]
            (rows, unit, marks, extent) = state["rows"]
            shift, scale, products, squares, rounding = state["sums"]
            dtype = getattr(torch, kind.removeprefix("torch."))
            d = len(precision)
            schema = Schema(d, len(shift) - d, dtype, precision, names[0], names[1], CPU)
            sums = Sums(Extent(*extent), shift, scale, Wide(*products), Wide(*squares), rounding)
            schema = schema._replace(weighted=sums.extent.weight * unit != rows)
            self.scan = Scan(schema, rows, unit, sums, marks)
