"""Treat a table's rows as a time series: in the order of a column, or else in their own."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from ...errors import InputError, option
from ...fitting.result import Fit
from ...rows.copies import Keys
from ...stats.covariance import Clusters
from ...stats.residuals import Neighbours, Residuals
from ...support.limits import LIMITS
from ...support.parallel import merged, merged_in_pairs
from ...support.tensors import Batch, Floats
from ..cells.columns import Columns
from ..cells.values import Style, read_values
from ..encode.design import Design, encoded_chunks
from ..encode.groups import GroupCounts
from ..options import Recipe
from ..rows import as_batch

SHUFFLED = 0.25  # the share of a column's steps that go against the others
DISTINCT = 0.9  # values for each row: a series may have a few slips
FIRST_YEAR = 1700
LAST_YEAR = 2199
PART_OF_A_YEAR = re.compile("quarter|qtr|month|mnth", re.IGNORECASE)


def check_index(design: Design, data: Any) -> None:
    """Refuse to count lags in a DataFrame whose index of times is out of order."""
    index: Any = getattr(data, "index", None)
    is_a_time = getattr(index, "inferred_type", None) in ("datetime64", "date", "period")
    if not (_counts_lags_by_row(design.recipe) and is_a_time and index.is_unique):
        return
    if not (index.is_monotonic_increasing or index.is_monotonic_decreasing):
        raise InputError(
            f"The rows are not in the order of their index, so {option('hac', design.recipe.hac)} "
            "would not find their neighbours. Call sort_index() first, or name the column that "
            f"orders them in {option('time')}."
        )


def check_order(design: Design) -> list[str]:
    """Refuse to count lags in rows that a column shows to be out of order, or return any doubt."""
    recipe = design.recipe
    if not _counts_lags_by_row(recipe):
        return []
    columns = design.splits.columns
    found = dict(_times_in(columns, design.target.columns))
    for name, times in found.items():
        if times.in_order and (times.is_distinct or columns.profiles[name].kind == "date"):
            return []

    def cause(name: str) -> str:
        return (
            f"The rows are not in the order of {name!r}, so {option('hac', recipe.hac)} would not "
            f"find their neighbours. Give {option('time', name)}, or whichever column orders them."
        )

    for name, times in found.items():
        if times.is_distinct:
            raise InputError(f"{columns.table.source}: {cause(name)}")
    # A date that repeats may be no time of the rows at all, as a date of birth is not.
    if found and all(times.is_shuffled for times in found.values()):
        name = next(iter(found))
        part = next(filter(PART_OF_A_YEAR.fullmatch, columns.profiles), None)
        if part:
            raise InputError(
                f"{columns.table.source}: The rows are not in the order of {name!r} and {part!r}, "
                f"so {option('hac', recipe.hac)} would not find their neighbours. Sort them, or "
                f"give {option('time')} one column of dates."
            )
        return [cause(name)]
    return []


def needs_ordering(design: Design) -> bool:
    """Return whether the time that the user named differs from the rows' own order."""
    selection = design.splits.selection
    name = selection.roles.time
    if name is None:
        return False
    times = _Monotonicity.of(design.splits.columns, name, selection.styles[name])
    return bool(times.ties) or not times.in_order


def by_period(
    design: Design, fit: Fit, of: Callable[[Batch], Floats], width: int
) -> Iterator[Floats]:
    """Yield the sums of `of` over the rows of each time, in order, and alike on every rank.

    `of` gives `width` numbers for each row. A long series takes a pass for each stretch of it.
    """
    splits = design.splits
    starts = np.empty(0)
    stretches = math.ceil(fit.rows_used * width / LIMITS.ordered_sums)
    if stretches > 1:
        starts = splits.ordered(lambda batch: cast(Floats, batch.time)).block_starts(stretches)

    def sums(stretch: int) -> Iterator[Clusters]:
        for split in splits:
            inside = starts.searchsorted(cast(Floats, split.training.time), "right") == stretch
            for X, part in encoded_chunks(design, split.training.where(inside)):
                yield Clusters.of(cast(Keys, part.time)[:, None], of(as_batch(fit, X, part)))

    for stretch in range(len(starts) + 1):
        yield splits.total([merged_in_pairs(sums(stretch), Clusters.merge)], Clusters.merge).sums


def neighbours_in_time(design: Design, fit: Fit, residuals: Residuals) -> Neighbours:
    """Compare each period's residual with the next one's. A period of several rows counts once."""

    def of(batch: Batch) -> Floats:
        return np.column_stack([residuals.of(batch).residual, np.ones(len(batch.y))])

    periods = (sums[:, 0] / np.sqrt(sums[:, 1]) for sums in by_period(design, fit, of, 2))
    return merged(map(Neighbours.of, periods), Neighbours.merge)


class _Monotonicity(NamedTuple):
    """This counts how often a column rises, falls or ties from each row to the next."""

    rises: int
    falls: int
    ties: int
    counts: GroupCounts  # of its values, by their bits

    @staticmethod
    def of(columns: Columns, name: str, style: Style) -> "_Monotonicity":
        ends = list[tuple[int, float, float]]()  # each batch's start, first value and last
        steps = np.zeros(3, np.int64)

        def counted() -> Iterator[GroupCounts]:
            for start, cells in columns.batches:
                values = read_values(cells, {name: style})[name]
                values = values[np.isfinite(values)]
                if len(values):
                    ends.append((start, float(values[0]), float(values[-1])))
                    steps[:] += _signs(np.diff(values))
                yield GroupCounts.of(values.view(np.int64))

        ranks = columns.table.ranks
        counts = GroupCounts.total(counted(), ranks)
        _, firsts, lasts = np.reshape(sorted(ranks.merge(ends)), (-1, 3)).T
        rises, falls, ties = (ranks.merge(steps) + _signs(firsts[1:] - lasts[:-1])).tolist()
        return _Monotonicity(rises, falls, ties, counts)

    @property
    def in_order(self) -> bool:
        """Return whether the column runs one way. Lags are the same in either direction."""
        return not (self.rises and self.falls)

    @property
    def is_shuffled(self) -> bool:
        return min(self.rises, self.falls) > SHUFFLED * (self.rises + self.falls)

    @property
    def is_distinct(self) -> bool:
        return bool(len(self.counts.keys) >= DISTINCT * self.counts.rows.sum())


def _counts_lags_by_row(recipe: Recipe) -> bool:
    return bool(recipe.hac) and recipe.time is None and not recipe.l1 and not recipe.l2


def _signs(steps: Floats) -> Keys:
    return np.array([(steps > 0).sum(), (steps < 0).sum(), (steps == 0).sum()])


def _times_in(columns: Columns, skipped: list[str]) -> Iterator[tuple[str, _Monotonicity]]:
    """Yield each column of dates that varies, and then each of years."""
    for name, found in sorted(columns.profiles.items(), key=lambda each: each[1].kind != "date"):
        is_named = bool(re.fullmatch(r"(?i)year|yr", name))
        is_plain = found.kind == "number" and not found.unit
        digits = _digits_after_the_year(found.extremes.least, found.extremes.most)
        is_a_time = found.kind == "date" or (found.kind == "number" and is_named)
        if not name or name in skipped or not (is_a_time or (is_plain and digits is not None)):
            continue
        try:
            style = columns.style(name, found.kind)
        except InputError:  # an unused column need not be readable
            continue
        times = _Monotonicity.of(columns, name, style)
        values = times.counts.keys.view(np.float64)
        if len(values) > 1 and (is_a_time or _are_on_a_calendar(values, digits or 0)):
            yield name, times


def _digits_after_the_year(least: float, most: float) -> int | None:
    """Return 0, 2 or 4 for a range like 2024, 202401 or 20240131."""
    fitting = (
        n for n in (0, 2, 4) if FIRST_YEAR * 10**n <= least <= most < (LAST_YEAR + 1) * 10**n
    )
    return next(fitting, None)


def _are_on_a_calendar(values: Floats, digits: int) -> bool:
    """Return whether whole numbers are years, or years followed by valid months and days.

    Years fill most of their range, at some step. Other whole numbers of that size do not.
    """
    whole = np.sort(values).astype(np.int64)
    if (values % 1).any():
        return False
    if not digits:
        steps = np.diff(whole)
        return bool(steps.mean() <= 2 * np.gcd.reduce(steps))
    months, days = np.divmod(whole % 10_000, 100) if digits == 4 else (whole % 100, 1)
    return bool(np.all((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)))
