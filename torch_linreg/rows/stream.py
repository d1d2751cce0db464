"""Rows that arrive in parts, perhaps only once, and perhaps on several ranks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..support.devices import CPU, Device, choose_device
from ..support.parallel import Add, Value, added, merged, moved
from ..support.ranks import Ranks
from ..support.tensors import Progress
from .arrays import Arrays
from .scan import Scan
from .schema import Extent
from .source import OfBatch, device_for
from .sums import Sums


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
