"""Sums and counts over a table's rows, from which the encoding is learned."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from ...support.tensors import Floats
from .levels import MAX_SPELLINGS, Count
from .selection import Selection, Split


@dataclass
class Tally:
    """Sums over the training rows, and a count of the rest."""

    used: int = 0
    held_out: int = 0
    dropped: int = 0
    weightless: int = 0
    weight: float = 0.0
    target_sum: float = 0.0  # Σ v y
    missing: Counter[str] = field(default_factory=Counter)  # among the dropped rows
    filled: Counter[str] = field(default_factory=Counter)  # among the training rows
    sums: dict[str, Floats] = field(default_factory=dict)  # Σ v and Σ v x
    values: dict[str, set[float]] = field(default_factory=dict)  # the ends, and one per power
    spellings: dict[str, dict[str, Count]] = field(default_factory=dict)

    def add(self, split: Split, selection: Selection) -> None:
        sample, recipe = split.training, selection.recipe
        self.used += len(sample.y)
        self.held_out += len(split.held_out.y)
        self.dropped += split.dropped
        self.weightless += split.weightless
        self.weight += float(sample.weights.sum())
        self.target_sum += float((sample.weights * sample.y).sum())
        self.missing += split.missing
        if recipe.missing == "fill" or recipe.degree > 1:
            for name, column in sample.numbers.items():
                known = ~np.isnan(column)
                values, weights = column[known], sample.weights[known]
                self.filled[name] += len(column) - len(values)
                with np.errstate(over="ignore", invalid="ignore"):
                    sums = np.array([weights.sum(), weights @ values])
                self.sums[name] = self.sums.get(name, 0) + sums
                distinct = self.values.setdefault(name, set())
                if len(distinct) <= recipe.degree:
                    distinct.update(np.unique(values)[: recipe.degree + 1].tolist())
                distinct.update([float(values.min()), float(values.max())] if len(values) else [])
        for name in sample.labels:
            self._count(name, self._counts(name, split))

    def _counts(self, name: str, split: Split) -> Iterable[tuple[str, Count]]:
        """Of one batch, less the spellings that `_count` would have no room for."""
        sample, seen = split.training, self.spellings.get(name, {})
        spellings, indices = sample.labels[name]
        size = len(spellings)
        rows = np.bincount(split.labels[name].indices, minlength=size)
        with np.errstate(over="ignore"):
            summed = None, sample.weights, sample.y, sample.y**2
        totals = [rows, *(np.bincount(indices, values, size) for values in summed)]
        wanted = np.fromiter(map(seen.__contains__, spellings), bool, size)
        wanted[np.flatnonzero(~wanted & (rows > 0))[: MAX_SPELLINGS + 1 - len(seen)]] = True
        counts = map(Count, *(total[wanted].tolist() for total in totals))
        return zip(compress(spellings, wanted), counts, strict=True)

    def merge(self, other: "Tally") -> "Tally":
        """This tally with another rank's."""
        merged = Tally(
            used=self.used + other.used,
            held_out=self.held_out + other.held_out,
            dropped=self.dropped + other.dropped,
            weightless=self.weightless + other.weightless,
            weight=self.weight + other.weight,
            target_sum=self.target_sum + other.target_sum,
            missing=self.missing + other.missing,
            filled=self.filled + other.filled,
        )
        for tally in (self, other):
            for name, sums in tally.sums.items():
                merged.sums[name] = merged.sums.get(name, 0) + sums
                merged.values[name] = merged.values.get(name, set()) | tally.values[name]
            for name, spellings in tally.spellings.items():
                merged._count(name, spellings.items())
        return merged

    def _count(self, name: str, counts: Iterable[tuple[str, Count]]) -> None:
        """Past the limit, the spellings already met go on being counted, as a sample."""
        seen = self.spellings.setdefault(name, {})
        for spelling, count in counts:
            if spelling in seen:
                seen[spelling] = seen[spelling].plus(count)
            elif count.rows and len(seen) <= MAX_SPELLINGS:
                seen[spelling] = count
