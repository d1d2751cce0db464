"""Take the sums and counts over a table's rows from which the encoding is learned."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

import numpy as np

from ...errors import InputError, option
from ...support.limits import LIMITS
from ...support.parallel import Value
from ...support.tensors import Floats
from ...support.text import listed
from ..formula.expressions import Expression, back_transform
from ..options import Recipe
from .levels import LevelSums
from .selection import Selection
from .splits import Split, Splits, ValueBatch


@dataclass
class Tally:
    """A tally holds sums over the training rows, and counts of the other rows."""

    used: int = 0
    held_out: int = 0
    dropped: int = 0
    weightless: int = 0
    weight: float = 0.0
    target_sum: float = 0.0  # Σ v y, in the units of the predictions
    log_weights: float = 0.0
    missing: Counter[str] = field(default_factory=Counter)  # among the dropped rows
    filled: Counter[str] = field(default_factory=Counter)  # among the training rows
    sums: dict[str, Floats] = field(default_factory=dict)  # Σ v and Σ v x
    values: dict[str, set[float]] = field(default_factory=dict)  # the ends, and one per power
    spellings: dict[str, dict[str, LevelSums]] = field(default_factory=dict)

    @staticmethod
    def of(splits: Iterable[Split], recipe: Recipe, target: Expression) -> "Tally":
        tally = Tally()
        for split in splits:
            tally._add(split, recipe, target)
        return tally

    def _add(self, split: Split, recipe: Recipe, target: Expression) -> None:
        training = split.training
        self.used += len(training.y)
        self.held_out += len(split.held_out.y)
        self.dropped += split.dropped
        self.weightless += split.weightless
        self.weight += float(training.weights.sum())
        self.target_sum += float((training.weights * back_transform(target, training.y)).sum())
        self.log_weights += float(np.log(training.weights).sum()) if recipe.weights else 0.0
        self.missing += split.missing
        if recipe.missing == "fill" or recipe.degree > 1:
            for name, column in training.numbers.items():
                known = ~np.isnan(column)
                values = column[known]
                weights = training.weights[known]
                self.filled[name] += len(column) - len(values)
                with np.errstate(over="ignore", invalid="ignore"):
                    sums = np.array([weights.sum(), weights @ values])
                self.sums[name] = self.sums.get(name, 0) + sums
                distinct = self.values.setdefault(name, set())
                if len(distinct) <= recipe.degree:
                    distinct.update(np.unique(values)[: recipe.degree + 1].tolist())
                distinct.update([float(values.min()), float(values.max())] if len(values) else [])
        for name in training.labels:
            self._count(name, self._counts(name, split))

    def _counts(self, name: str, split: Split) -> Iterable[tuple[str, LevelSums]]:
        """Count one batch's spellings, less those that `_count` would have no room for."""
        training = split.training
        seen = self.spellings.get(name, {})
        spellings, indices = training.labels[name]
        size = len(spellings)
        rows = np.bincount(split.labels[name].indices, minlength=size)
        with np.errstate(over="ignore"):
            summed = None, training.weights, training.y, training.y**2
        totals = [rows, *(np.bincount(indices, values, size) for values in summed)]
        wanted = np.fromiter(map(seen.__contains__, spellings), bool, size)
        room = LIMITS.counted_spellings + 1 - len(seen)
        wanted[np.flatnonzero(~wanted & (rows > 0))[:room]] = True
        counts = map(LevelSums, *(total[wanted].tolist() for total in totals))
        return zip(compress(spellings, wanted), counts, strict=True)

    def merge(self, other: "Tally") -> "Tally":
        """Add another rank's tally to this one."""
        self.used += other.used
        self.held_out += other.held_out
        self.dropped += other.dropped
        self.weightless += other.weightless
        self.weight += other.weight
        self.target_sum += other.target_sum
        self.log_weights += other.log_weights
        self.missing = self.missing + other.missing
        self.filled = self.filled + other.filled
        for name, sums in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + sums
            self.values[name] = self.values.get(name, set()) | other.values[name]
        for name, spellings in other.spellings.items():
            self._count(name, spellings.items())
        return self

    @property
    def notices(self) -> Iterator[str]:
        reasons = [f"{count:,} missing {name!r}" for name, count in self.missing.most_common()]
        if self.weightless:
            reasons.append(f"{self.weightless:,} of weight zero")
        if reasons:
            yield f"Rows dropped: {self.dropped:,} ({listed(reasons)})."
        filled = [f"{count:,} in {name!r}" for name, count in (+self.filled).most_common()]
        if filled:
            yield f"Missing values filled with the column's mean: {listed(filled)}."

    def _count(self, name: str, counts: Iterable[tuple[str, LevelSums]]) -> None:
        """Add to a column's counts.

        Past the limit, the spellings already met go on being counted, as a sample.
        """
        seen = self.spellings.setdefault(name, {})
        for spelling, count in counts:
            if spelling in seen:
                seen[spelling] = seen[spelling].plus(count)
            elif count.rows and len(seen) <= LIMITS.counted_spellings:
                seen[spelling] = count


class LazyTally:
    """This takes the tally when it is first needed, or during a pass that is made anyway."""

    def __init__(self, splits: Splits) -> None:
        self.splits = splits
        self._own: Tally | None = None

    def each(self, work: Callable[[ValueBatch], Value], threads: bool) -> Iterator[Value]:
        """Apply `work` to each of this rank's training batches, and tally them the first time."""
        own = Tally()
        is_first = self._own is None

        def counted(split: Split) -> tuple[Value, Tally]:
            return work(split.training), self._tally([split] if is_first else [])

        results = self.splits.each(counted) if threads else map(counted, self.splits)
        for found, tally in results:
            own.merge(tally)
            yield found
        self._own = self._own or own

    @cached_property
    def tally(self) -> Tally:
        """Return the tally of all ranks, which must ask together. Refuse too few rows."""
        if self._own is None:
            self._own = self._tally(self.splits)
        tally = self.splits.total([self._own], Tally.merge)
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
    by = selection.roles.holdout_by
    if not tally.used and by:
        raise InputError(
            f"{by!r} is the same in every row used, so no rows are left to fit. Give "
            f"{option('holdout_by')} a column that varies."
        )
    if not tally.used or (recipe.holdout and not tally.held_out):
        raise InputError(
            f"{option('holdout', recipe.holdout)} leaves {tally.used:,} rows to fit and "
            f"{tally.held_out:,} to test on. Choose a share that leaves some for both."
        )
