"""Look at a batch of one column's cells, for its profile."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..read.buffers import parts
from ..read.marks import SYMBOLS
from .dates import NAME, read_dates, two_digit_years
from .extremes import Extremes
from .lookalikes import LOOKALIKE
from .numbers import CURRENCY, read_numbers, signs, undecorated, without_marks
from .plain import LIKE_THOUSANDS, plain_dates, plain_numbers
from .profile import MAX_EXAMPLES, Cell, Profile
from .suffixes import split_suffixes
from .values import as_text, is_numeric, is_temporal, simplest

MAY_BE_A_VALUE = rf"^\W*(?:{CURRENCY}\W*)?\d|(?i)^(?:{NAME})\W\d|^\W*inf"
MAX_DECLARED = 100_000  # levels whose order is kept


def _declared_levels(column: pa.ChunkedArray) -> list[str] | None:
    if not pa.types.is_dictionary(column.type):
        return None
    if pa.types.is_unsigned_integer(column.type.index_type) and not column.type.ordered:
        return []  # Polars' Categorical, whose dictionary is in order of arrival
    levels = column.unify_dictionaries().chunk(0).dictionary[:MAX_DECLARED]
    return list(as_text(simplest(pa.chunked_array([levels]))).to_pylist())


def profile(column: pa.ChunkedArray, start: int) -> tuple[Profile, pa.Array | None]:
    """The column's profile; and its text as numbers or dates, if they can stand in for it."""
    cells = simplest(column)
    result = Profile(declared=_declared_levels(column))
    if is_temporal(cells):
        kind = "duration" if pa.types.is_duration(cells.type) else "date"
        result.add(kind, _mask(cells.is_valid()), cells, start)
    elif is_numeric(cells):
        _add_plain(result, cells.to_numpy(zero_copy_only=False), cells, start)
        if pa.types.is_floating(cells.type):
            result.precision = float(np.finfo(f"f{cells.type.byte_width}").eps)
    elif (values := plain_numbers(cells)) and values.null_count < len(values):
        _add_plain(result, floats := values.to_numpy(zero_copy_only=False), cells, start)
        _note_points(result, cells, values, start)
        if "point" in result.first or "point?" not in result.first:  # else 1.234 may mean 1234
            return result, pa.array(floats)
    elif (values := plain_dates(cells)) and values.null_count < len(values):
        result.add("date", _mask(values.is_valid()), cells, start)
        return result, values
    else:
        _add_written(result, cells, start)
    return result, None


def _add_plain(result: Profile, values: NDArray[Any], cells: pa.Array, start: int) -> None:
    least = values.min()
    most = values.max()
    if np.isfinite(least) and np.isfinite(most):
        result.counts["number"] = len(values)
        result.first["number"] = Cell.at(0, cells, start)
    else:
        result.add("number", np.isfinite(values), cells, start)
        least = np.fmin.reduce(values)
        most = np.fmax.reduce(values)
        if np.isinf(least) or np.isinf(most):
            result.add("infinite", np.isinf(values), cells, start)
    if "number" not in result.first:
        return
    result.largest = max(float(most), -float(least))
    result.extremes = Extremes.of(values, least, most)
    row = result.first["number"].row - start
    some = {*filter(math.isfinite, values[row : row + 256].tolist())}
    result.numbers = set(sorted(some)[:MAX_EXAMPLES])
    if result.largest:
        row = row if values[row] else int((np.abs(values) > 0).argmax())
        result.signs[""] = result.suffixes[""] = Cell.at(row, cells, start)


def _note_points(result: Profile, cells: pa.Array, numbers: pa.Array, start: int) -> None:
    """Note one cell that shows the point to be decimal; failing that, one that leaves it open."""
    first = result.first.get("number")
    if first and "." in first.text and not re.fullmatch(LIKE_THOUSANDS, first.text.strip()):
        result.first["point"] = first
        return
    if not (parts(cells)[1] == ord(".")).any():
        return
    for part in (cells[:64], cells):
        is_a_number = _mask(numbers[: len(part)].is_valid())
        dotted = np.flatnonzero(_mask(pc.match_substring(part, ".")) & is_a_number)
        text = pc.utf8_trim_whitespace(part.take(dotted))
        like_thousands = pc.match_substring_regex(text, LIKE_THOUSANDS)
        for kind, where in (("point", pc.invert(like_thousands)), ("point?", like_thousands)):
            for row in dotted[_mask(where)][:1]:
                result.first[kind] = Cell.at(int(row), cells, start)
        if "point" in result.first:
            return
    # No way of writing decimals gives both 950 and 1.200.
    if len(dotted) < result.counts["number"] and pc.any(pc.ends_with(text, "0")).as_py():
        result.first["grouped"] = result.first["point?"]


def _add_written(result: Profile, cells: pa.Array, start: int) -> None:
    """The slow way, taken once for each distinct text."""
    encoded = cells.dictionary_encode(null_encoding="encode")
    text = without_marks(encoded.dictionary)
    indices = np.asarray(encoded.indices)
    symbols = _mask(pc.match_substring_regex(text, f"^(?:{SYMBOLS})$"))
    result.add("symbol", symbols[indices], cells, start)
    text = pc.if_else(symbols, None, text)
    if not pc.any(pc.match_substring_regex(text, MAY_BE_A_VALUE)).as_py():
        result.add("word", _mask(text.is_valid())[indices], cells, start)
        result.words = set(text.drop_null()[:MAX_EXAMPLES].to_pylist())
        return
    rest, suffix = split_suffixes(text)
    bare = undecorated(rest)
    sign = signs(rest).fill_null("")
    point, comma = (np.asarray(read_numbers(bare, decimal)) for decimal in ("point", "comma"))
    by_point = ~np.isnan(point)
    by_comma = ~np.isnan(comma)
    number = by_point | by_comma
    day_first, month_first = np.full((2, len(text)), np.nan)
    day_first[~number] = read_dates(text.filter(~number), "day-first")
    month_first[~number] = read_dates(text.filter(~number), "month-first")
    by_day = ~np.isnan(day_first)
    by_month = ~np.isnan(month_first)
    has_comma = _mask(pc.match_substring(bare, ","))
    in_dollars = _mask(pc.match_substring_regex(text, r"^[-+(]?[$£]"))  # $1,234 has no decimals

    tests = {
        "missing": _mask(text.is_null()),
        "infinite": np.isinf(point)
        | _mask(pc.match_substring_regex(text, "(?i)^[-+]?inf(inity)?$")),
        "number": point == comma,
        "point": by_point & (~by_comma | (has_comma & in_dollars)),
        "comma": by_comma & ~by_point,
        "comma?": number & has_comma,
        "point?": number,
        "date": day_first == month_first,
        "date?": by_day & by_month,
        "day-first": by_day,
        "month-first": by_month,
        "word": ~number,
    }
    kinds = np.argmax(list(tests.values()), axis=0)  # the first test that each text passes
    for index, kind in enumerate(tests):
        if kind != "missing":
            result.add(kind, (kinds == index)[indices], cells, start)

    def firsts(labels: pa.Array, among: NDArray[np.bool_]) -> dict[str, Cell]:
        """The first cell with each of a few labels."""
        few = labels.filter(among).unique()[:MAX_EXAMPLES].to_pylist()
        having = {label: (among & _mask(pc.equal(labels, label)))[indices] for label in few}
        return {label: Cell.at(int(rows.argmax()), cells, start) for label, rows in having.items()}

    suffixed = number & _mask(pc.not_equal(suffix, ""))
    result.add("suffixed", suffixed[indices], cells, start)
    result.signs = firsts(sign, number & (point != 0))
    result.suffixes = firsts(suffix, suffixed | (number & (point != 0)))
    if number.any():
        values = np.where(by_point, point, comma)
        result.largest = float(np.abs(np.fmax(point, comma)[number]).max())
        result.extremes = Extremes.of(values[indices], np.nanmin(values), np.nanmax(values))
        result.numbers = set(np.unique(values[number])[:MAX_EXAMPLES].tolist())
    result.short_years = two_digit_years(text, np.fmax(day_first, month_first))
    odd = _mask(pc.match_substring_regex(text, LOOKALIKE))
    times = np.bincount(indices, minlength=len(text))[odd].tolist()
    result.lookalikes = Counter(dict(zip(text.filter(odd).to_pylist(), times, strict=True)))
    result.words = set(text.filter(kinds == len(tests) - 1)[:MAX_EXAMPLES].to_pylist())


def _mask(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.fill_null(False))
