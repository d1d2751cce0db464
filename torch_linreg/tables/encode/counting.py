"""The tally of a table's rows: taken when it is first needed, or on the way through them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from ...errors import InputError
from ...support.options import option
from ...support.parallel import Value
from ...support.text import listed
from ..options import Recipe
from .selection import Selection
from .splits import Split, Splits, ValueBatch
from .tally import Tally


class Counting:
    def __init__(self, splits: Splits) -> None:
        self.splits = splits
        self._own: Tally | None = None

    def each(self, work: Callable[[ValueBatch], Value], threads: bool) -> Iterator[Value]:
        """`work` on this rank's training rows, a batch at a time."""
        own = Tally()
        wanted = self._own is None

        def counted(split: Split) -> tuple[Value, Tally]:
            return work(split.training), self._tally([split] * wanted)

        for found, tally in self.splits.each(counted) if threads else map(counted, self.splits):
            own.merge(tally)
            yield found
        self._own = self._own or own

    @cached_property
    def tally(self) -> Tally:
        """Of all ranks, which must ask together. It refuses too few rows."""
        own = self._own = self._own or self._tally(self.splits)
        tally = self.splits.total([own], Tally.merge)
        _require_rows(tally, self.splits.selection, self.splits.recipe)
        return tally

    def _tally(self, splits: Iterable[Split]) -> Tally:
        return Tally.of(splits, self.splits.recipe, self.splits.selection.formula.target.expression)


def _require_rows(tally: Tally, selection: Selection, recipe: Recipe) -> None:
    lost = tally.dropped - tally.weightless
    present = tally.used + tally.held_out + lost
    if lost and (lost == present or (lost > present / 2 and recipe.missing is None)):
        counts = listed([f"{name!r} ({count:,})" for name, count in tally.missing.most_common()])
        raise InputError(
            f"{selection.source}: {lost:,} of {present:,} rows would be dropped for missing "
            f"values, in {counts}. Give {option('missing', 'fill')} to fill features with their "
            f"means, leave those columns out with {option('drop')}, or give "
            f"{option('missing', 'drop')} to accept the loss."
        )
    if not present:
        raise InputError(
            f"All weights in {selection.roles.weights!r} are zero. Make some positive."
        )
    if not tally.used and (by := selection.roles.holdout_by):
        raise InputError(
            f"{by!r} is the same in every row used, so no rows are left to fit. Give "
            f"{option('holdout_by')} a column that varies."
        )
    if not tally.used or (recipe.holdout and not tally.held_out):
        raise InputError(
            f"{option('holdout', recipe.holdout)} leaves {tally.used:,} rows to fit and "
            f"{tally.held_out:,} to test on. Choose a share that leaves some for both."
        )
