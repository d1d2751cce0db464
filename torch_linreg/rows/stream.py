"""Rows that arrive in parts, perhaps only once, and perhaps on several ranks."""

import copy
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..support.devices import CPU, Device, choose_device
from ..support.limits import LIMITS
from ..support.parallel import Add, Value, added, merged, moved
from ..support.ranks import Ranks
from ..support.tensors import Array, Progress, as_rows, as_tensor
from .arrays import Arrays, device_for, to_arrays
from .condensing import exact_sums
from .copies import marks_of
from .folds import require_few
from .source import OfBatch
from .sums import Sums
from .units import Extent, Schema

MARKED_ROWS = 2**14  # of a batch: enough to fill the marks


class Scan(NamedTuple):
    """A scan is all that one reading of rows keeps: what they are, how many, and their sums."""

    schema: Schema
    rows: int
    weight_unit: float
    sums: Sums  # with the weights in that unit
    marks: NDArray[np.bool_] | None  # if the rows will not be read again
    folds: dict[int, "Scan"] | None = None  # of each fold, on the host

    @staticmethod
    def of(part: Arrays, exact: bool = False, earlier: "Scan | None" = None) -> "Scan":
        if part.schema.columns >= LIMITS.hessian_size:
            raise InputError(
                f"X has {part.schema.columns:,} columns. For Condensed and over ranks the limit is "
                f"{LIMITS.hessian_size - 1:,}. Fit the rows themselves, in one process."
            )
        folds = {number: Scan.of(rows).to(CPU) for number, rows in part.each_fold.items()}
        same_unit = earlier and earlier.weight_unit == part.weight_unit
        sums = exact_sums(part, earlier.sums) if earlier and same_unit else part.sums(exact)
        return Scan(part.schema, part.count, part.weight_unit, sums, None, folds)

    def to(self, device: torch.device) -> "Scan":
        return self._replace(sums=self.sums.to(device))

    def merge(self, later: "Scan") -> "Scan":
        """Add the two, on a GPU if either is on one."""
        schema = self.schema.merge(later.schema)
        unit = max(self.weight_unit, later.weight_unit)
        device = later.sums.device if self.sums.device == CPU else self.sums.device
        a, b = (each.sums.to(device).weighed(each.weight_unit / unit) for each in (self, later))
        marks = None if self.marks is None or later.marks is None else self.marks | later.marks
        ours = self.folds or {}
        theirs = later.folds or {}
        folds = {at: merged([ours.get(at), theirs.get(at)], Scan.merge) for at in ours | theirs}
        require_few(len(folds))
        return Scan(schema, self.rows + later.rows, unit, a.merge(b), marks, folds)


def extended(scan: Scan | None, part: Arrays) -> Scan:
    """Add more rows, which will not be read again."""
    if scan:
        scan.schema.merge(part.schema)  # which raises if they disagree
    marks = marks_of(part.scattered(MARKED_ROWS).X)
    return merged([scan, Scan.of(part, True, scan)._replace(marks=marks)], Scan.merge)


class Source(Protocol):
    """A source gives one rank's rows, in parts."""

    @property
    def once(self) -> bool:
        """Tell whether it can be read only once."""

    @property
    def at_hand(self) -> bool:
        """Tell, after the scan, whether `total` is possible."""

    def scan(self, once: bool, device: Device, progress: Progress | None) -> Scan | None:
        """Make the first reading, which is exact if any rank's is its only one."""

    def total(
        self,
        of: Callable[[Arrays], Value],
        add: Add[Value],
        threaded: bool,
        device: torch.device,
        progress: Progress | None,
    ) -> Value:
        """Make another reading, and refuse rows that have changed."""


class AlreadyRead(NamedTuple):
    """This is a source of which only the scan is left."""

    found: Scan | None
    once: bool = True
    at_hand: bool = False

    def scan(self, *_: Any) -> Scan | None:
        return self.found

    def total(self, *_: Any) -> NoReturn:
        raise InputError(
            "This needs the rows again, but a generator is read only once and Condensed holds no "
            "rows. Fit arrays, or a source that can be read again, such as a list of batches."
        )


@dataclass
class Held:
    """This is a source of arrays, or of none, which are read where they are."""

    given: Arrays | None
    resident: Arrays | None = None  # the same on the device
    once = False
    at_hand = True

    def scan(self, once: bool, device: Device, progress: Progress | None) -> Scan | None:
        if not self.given:
            return None
        given = self.given
        chosen = device_for(device, given.device, given.count, given.schema.columns)
        return self.total(Scan.of, Scan.merge, True, chosen, progress)

    def total(
        self,
        of: Callable[[Arrays], Value],
        add: Add[Value],
        threaded: bool,
        device: torch.device,
        progress: Progress | None,
    ) -> Value:
        if self.given and not (self.resident and self.resident.device == device):
            self.resident = replace(self.given, device=device, progress=progress).uploaded()
        return cast(Value, self.resident and of(self.resident))


class Stream:
    """A stream condenses its source's rows at once. Most fits never read them again."""

    streamed = at_hand = True
    among = 0
    marks: NDArray[np.bool_] | None = None
    _fold: tuple[int, bool] | None = None  # a fold, and whether its rows count or the others

    def __init__(
        self, source: Source, ranks: Ranks, device: Device, progress: Progress | None
    ) -> None:
        self.source = source
        self.ranks = ranks
        self.progress = progress
        self.shared = ranks.size > 1
        may_change = isinstance(source, Held) and bool(source.given and source.given.may_change)
        each = zip(*ranks.gather((source.once, may_change)), strict=True)
        self.once, self.may_change = map(any, each)
        own = source.scan(self.once, device, progress)
        scan = self._of_all_ranks(own)
        if not scan:
            raise InputError("The data is empty. Pass at least one row of positive weight.")
        self.schema = scan.schema._replace(home=own.schema.home if own else CPU)

        # All ranks must do the same arithmetic, so a GPU is used by all or by none.
        self.device = device_for(
            device, own.sums.device if own else CPU, scan.rows, scan.schema.columns
        )
        on_a_gpu, at_hand = zip(*ranks.gather((self.device != CPU, source.at_hand)), strict=True)
        if any(on_a_gpu) and self.device == CPU:
            self.device = choose_device("cuda", CPU, worth_a_gpu=True)
        self._take(scan)
        if not all(at_hand):
            self._let_go()

    def _take(self, scan: Scan) -> None:
        self.scan = scan.to(self.device)
        self.count = scan.rows
        self.weight_unit = scan.weight_unit
        self.total_weight = scan.sums.extent.weight

    def extent(self) -> Extent:
        return self.scan.sums.extent

    def sums(self, exact: bool = False) -> Sums:
        if exact and not self.scan.sums.exact:
            of = partial(Scan.of, exact=True)
            own = self.source.total(of, Scan.merge, True, self.device, self.progress)
            self._take(self._of_all_ranks(own))
        return self.scan.sums

    def total(
        self, of: OfBatch[Value], add: Add[Value] = added, size: int = 0, threaded: bool = False
    ) -> Value:
        def of_part(part: Arrays) -> Value:
            part = part.fold(*self._fold) if self._fold else part
            return part.weighed_in(self.weight_unit).total(of, add, size, threaded)

        own = self.source.total(of_part, add, threaded, self.device, self.progress)
        return moved(self.ranks.merge(own, add), self.device)

    @property
    def fold_weights(self) -> dict[int, float]:
        return {at: sums.extent.weight for at, sums in sorted(self.fold_sums.items())}

    @property
    def fold_sums(self) -> dict[int, Sums]:
        folds = (self.scan.folds or {}).items()
        return {at: scan.sums.weighed(scan.weight_unit / self.weight_unit) for at, scan in folds}

    def fold(self, number: int, inside: bool) -> "Stream":
        scans = (scan for at, scan in (self.scan.folds or {}).items() if (at == number) == inside)
        some = copy.copy(self)
        some._take(merged(scans, Scan.merge))
        some._fold = number, inside
        return some

    def kept(self) -> "Stream":
        """Let go of what was read once, however few its rows."""
        kept = copy.copy(self)
        kept.progress = None
        if self.once:
            kept._let_go()
        elif isinstance(self.source, Held):
            kept.source = Held(self.source.given and self.source.given.kept())
        return kept

    def _let_go(self) -> None:
        self.source = AlreadyRead(None)
        self.at_hand = False
        self.marks = self.scan.marks

    def _of_all_ranks(self, own: Scan | None) -> Scan:
        each = self.ranks.gather(own and own.to(CPU)) if self.shared else [own]
        return merged(each, Scan.merge)


def batch_to_arrays(X: Array, y: Array, weights: Array | None = None) -> Arrays | None:
    """Leave a batch on the GPU if it is on one. It may have no rows, or none of any weight."""
    if all(isinstance(v, Sized) and getattr(v, "ndim", 1) > 0 and not len(v) for v in (X, y)):
        return None
    if weights is not None:
        found = as_tensor(weights, "weights")
        if not found.any() and found.numel() == len(as_rows(X, y)[0]):
            return None
    return to_arrays(X, y, weights, X.device if getattr(X, "is_cuda", False) else "cpu", None)
