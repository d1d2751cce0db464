"""A table of raw cells that knows where each row came from."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, NamedTuple, TypeAlias

import pyarrow as pa

from ...errors import InputError
from ...support.options import option
from ...support.ranks import ALONE, Ranks
from ...support.text import quoted, unknown_column

Opener: TypeAlias = Callable[[], IO[bytes]]

FILE_ROWS = 2**40  # the rows of a folder's nth file are numbered from n times this
MAX_FIELD = 100_000  # characters


class CellBatch(NamedTuple):
    start: int  # the index of its first row in the table
    cells: pa.Table


class Outline(NamedTuple):
    """A file of numbers, as known without reading it."""

    ranges: CellBatch  # each column's least and most, numbered from the end of the file
    rows: int


@dataclass(frozen=True)
class Table:
    source: str  # what messages call it
    columns: list[str]  # "" for an index column
    batches: Iterator[CellBatch]  # read once
    place: Callable[[int], str]  # from a row's index to where a person would find it
    notices: Callable[[], list[str]] = list  # so far: a folder's files are opened as they are read
    delimiter: Callable[[int], str] = lambda _: ""  # of the file that has the row of this index
    below: Callable[[int], int] = lambda _: 0  # the rows left out under the table in that file
    by_place: bool = False  # whether its columns are named so, for want of a header
    typed: bool = False  # a frame or Parquet, and so with no row of totals
    from_pandas: bool = False  # where a null may once have been the text NA or None
    again: Callable[[], Iterator[CellBatch]] | None = None  # where reading anew beats a copy
    outlines: Callable[[], list[Outline]] = list  # of all its files, or of none
    index: list[str] = field(default_factory=list)  # the columns that were a frame's index
    ranks: Ranks = ALONE  # among which its files are shared

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        alike = defaultdict[str, list[str]](list)
        for name in filter(None, self.columns):
            alike[fold(name)].append(name)
        return dict(alike)

    def has(self, name: str) -> bool:
        return fold(name) in self._by_key

    def find_each(self, names: Sequence[str], unused: Sequence[str] = ()) -> list[str]:
        """A column for each name. T stands in for t only if no other name has a claim to it."""
        found = [self.find(name) for name in names]
        claims = Counter([*found, *unused])
        for name, column in zip(names, found, strict=True):
            if column != name and claims[column] > 1:
                raise InputError(
                    f"{self.source} has no column {name!r}, and {column!r} is another column. "
                    "Add it, or correct the header."
                )
        return found

    def find(self, name: str) -> str:
        """The column of this name, whatever its spacing, and its case too if only one fits."""
        alike = self._by_key.get(fold(name), [])
        if len(alike) == 1 or tidy(name) in alike:
            return alike[0] if len(alike) == 1 else tidy(name)
        if alike:
            raise InputError(
                f"{self.source}: {name!r} could be any of {quoted(alike)}. "
                "Match the letter case of one."
            )
        advice = self.notices()
        is_advised = self.typed or self.by_place
        if not is_advised and (name.isdecimal() or any(map(looks_numeric, self.columns))):
            advice.append(
                f"If that is a row of data, give {option('header', False)}; if it is a title, "
                f"{option('skip_rows')}."
            )
        elif len(self.columns) == 1:
            advice.append(f"If those are several columns, give {option('delimiter')}.")
        error = unknown_column(name, list(filter(None, self.columns)), self.source)
        raise InputError(" ".join([str(error), *advice]))

    def error(self, index: int, column: str, message: str) -> InputError:
        return InputError(f"{self.place(index)}, column {column!r}: {message}")

    def errors_from(self, start: int) -> Callable[[int, str, str], InputError]:
        """`error` for the rows of a batch."""
        return lambda row, column, message: self.error(start + row, column, message)


def tidy(text: str) -> str:
    """Text without the differences nobody sees: spacing, padding and how accents are stored."""
    if text.isascii() and text.isalnum():
        return text
    text = " ".join(unicodedata.normalize("NFC", re.sub("[\0\u200b\ufeff]", "", text)).split())
    return re.sub(r'^"([^"]+)"$', r"\1", text)  # quotes survive a space after the separator


def fold(text: str) -> str:
    """What names and levels are matched by."""
    return tidy(text).casefold()


def looks_numeric(text: str) -> bool:
    return bool(re.fullmatch(r"\W*\d[\d\W]*([eE][-+]?\d+)?", text))


def shown(text: str) -> str:
    """A cell, quoted for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "…")
