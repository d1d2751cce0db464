"""Sums and counts over a table's rows, from which the encoding is learned."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from ...support.tensors import Floats
from ...support.text import listed
from ..formula.expressions import Expression, undone
from ..options import Recipe
from .levels import MAX_SPELLINGS, Count
from .splits import Split


@dataclass
class Tally:
    """Sums over the training rows, and a count of the rest."""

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
    spellings: dict[str, dict[str, Count]] = field(default_factory=dict)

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
        self.target_sum += float((training.weights * undone(target, training.y)).sum())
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

    def _counts(self, name: str, split: Split) -> Iterable[tuple[str, Count]]:
        """Of one batch, less the spellings that `_count` would have no room for."""
        training = split.training
        seen = self.spellings.get(name, {})
        spellings, indices = training.labels[name]
        size = len(spellings)
        rows = np.bincount(split.labels[name].indices, minlength=size)
        with np.errstate(over="ignore"):
            summed = None, training.weights, training.y, training.y**2
        totals = [rows, *(np.bincount(indices, values, size) for values in summed)]
        wanted = np.fromiter(map(seen.__contains__, spellings), bool, size)
        wanted[np.flatnonzero(~wanted & (rows > 0))[: MAX_SPELLINGS + 1 - len(seen)]] = True
        counts = map(Count, *(total[wanted].tolist() for total in totals))
        return zip(compress(spellings, wanted), counts, strict=True)

    def merge(self, other: "Tally") -> "Tally":
        """Add another rank's tally to this one."""
        for name in (
            "used",
            "held_out",
            "dropped",
            "weightless",
            "weight",
            "target_sum",
            "log_weights",
        ):
            setattr(self, name, getattr(self, name) + getattr(other, name))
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
        if reasons := reasons + [f"{self.weightless:,} of weight zero"] * bool(self.weightless):
            yield f"Rows dropped: {self.dropped:,} ({listed(reasons)})."
        if filled := [f"{count:,} in {name!r}" for name, count in (+self.filled).most_common()]:
            yield f"Missing values filled with the column's mean: {listed(filled)}."

    def _count(self, name: str, counts: Iterable[tuple[str, Count]]) -> None:
        """Past the limit, the spellings already met go on being counted, as a sample."""
        seen = self.spellings.setdefault(name, {})
        for spelling, count in counts:
            if spelling in seen:
                seen[spelling] = seen[spelling].plus(count)
            elif count.rows and len(seen) <= MAX_SPELLINGS:
                seen[spelling] = count
