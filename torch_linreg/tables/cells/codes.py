"""Refuse to fit, or predict from, a number that may be a code for a missing value."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ...errors import InputError
from ...support.options import repeated
from ...support.text import listed
from .columns import Columns
from .declared import numbers_among
from .extremes import Extremes, written
from .numbers import VARIED


def refuse_codes(columns: Columns, used: Mapping[str, Sequence[float]]) -> None:
    """Each column that is `used` comes with bounds within which numbers are real, if any."""
    found = [(name, code) for name in used for code in _suspects(columns, name, used[name])]
    if not found:
        return
    (name, code), *others = found
    codes = list(dict.fromkeys(written(code) for _, code in found))
    more = listed([f"{written(code)} in {name!r}" for name, code in others], 5)
    rows = columns.profiles[name].extremes.codes[code]
    raise InputError(
        f"{columns.table.source}, column {name!r}: {written(code)} is in {rows:,} rows, far "
        f"outside the other values, so it may be a code for a gap.{f' So may {more}.' * bool(more)}"
        f" Give {repeated('na', codes)} to read it as missing, or {repeated('not_na', codes)} if "
        "it is real."
    )


def _suspects(columns: Columns, name: str, bounds: Sequence[float]) -> list[float]:
    found = columns.profiles[name]
    if "" not in found.signs or "" not in found.suffixes:  # $999 is a price
        return []
    rest = found.extremes.without(numbers_among(columns.na.get(name, ())))
    rest = rest.merge(Extremes(Counter(), *bounds))
    real = numbers_among(columns.not_na.get(name, ()))
    return [code for code in rest.suspects(len(found.numbers) >= VARIED) if code not in real]
