"""A table is a stream of batches of raw cells that knows where each row came from.

This module also has what every reader of those cells shares: a cache for later passes, the rules
for matching names, the marks for a missing number, and quick scans of Arrow's text.
"""

import re
import tempfile
import threading
import unicodedata
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import InputError, option
from ..support.files import spilling
from ..support.limits import LIMITS
from ..support.ranks import SINGLE_PROCESS, Ranks
from ..support.text import quoted, unknown_column

Opener: TypeAlias = Callable[[], IO[bytes]]

FILE_ROWS = 2**40  # the rows of a folder's nth file are numbered from n times this
MAX_FIELD = 100_000  # characters

# What people write for a missing number, or after one: patterns for both Python and Arrow.
SPREADSHEET_ERRORS = r"#[^\s#]+[!?]|#n/[ad]|#nv|err:\d{3}"  # in any language
FLAGS = " b?c?d?e?f?n?p?r?s?u?z?|[*#]"  # Eurostat's, such as p for provisional, or a star
NA_WORDS = r"na|n/a|n\.a\.|<na>|nan|nat|null|none"
NA_MARKS = rf"(?i:{NA_WORDS}|{SPREADSHEET_ERRORS}|[-–—.?]|: ?[a-z]{{0,3}})"
SYMBOLS = r"\*+|[-.]{2,}|…"  # marks among numbers; with no numbers, levels such as a rating


class CellBatch(NamedTuple):
    start: int  # the index of its first row in the table
    cells: pa.Table


class FileStatistics(NamedTuple):
    """This is what a file of numbers says of itself, without being read."""

    ranges: CellBatch  # each column's least and most, numbered from the end of the file
    rows: int


@dataclass(frozen=True)
class Table:
    """A table has named columns, batches of cells, and the means to locate a row in a message."""

    source: str  # what messages call it
    columns: list[str]  # "" for an index column
    batches: Iterator[CellBatch]  # read once
    place: Callable[[int], str]  # from a row's index to where a person would find it
    notices: Callable[[], list[str]] = list  # so far: a folder's files are opened as they are read
    delimiter: Callable[[int], str] = lambda _: ""  # of the file that has the row of this index
    below: Callable[[int], int] = lambda _: 0  # the rows left out under the table in that file
    headerless: bool = False  # whether its columns are named so, for want of a header
    typed: bool = False  # a frame or Parquet, and so with no row of totals
    from_pandas: bool = False  # where a null may once have been the text NA or None
    reread: Callable[[], Iterator[CellBatch]] | None = None  # where reading anew beats a copy
    statistics: Callable[[], list[FileStatistics]] = list  # of all its files, or of none
    index: list[str] = field(default_factory=list)  # the columns that were a frame's index
    ranks: Ranks = SINGLE_PROCESS  # among which its files are shared

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        alike = defaultdict[str, list[str]](list)
        for name in filter(None, self.columns):
            alike[match_key(name)].append(name)
        return dict(alike)

    def has(self, name: str) -> bool:
        return match_key(name) in self._by_key

    def find_each(self, names: Sequence[str], unused: Sequence[str] = ()) -> list[str]:
        """Return a column for each name. T stands in for t only if no other name claims it."""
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
        """Return the column of this name, whatever its spacing, or its case if only one fits."""
        alike = self._by_key.get(match_key(name), [])
        if len(alike) == 1 or tidy(name) in alike:
            return alike[0] if len(alike) == 1 else tidy(name)
        if alike:
            raise InputError(
                f"{self.source}: {name!r} could be any of {quoted(alike)}. "
                "Match the letter case of one."
            )
        advice = self.notices()
        is_advised = self.typed or self.headerless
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
        """Return `error` for the rows of a batch, counted from the batch's start."""
        return lambda row, column, message: self.error(start + row, column, message)


@dataclass(frozen=True)
class WantedColumns:
    """These are the columns that a table is read for, which help to find it."""

    names: Sequence[str]  # of columns that it should have, the surest first
    predicting: bool = False  # then every row counts, and no other column does
    headerless: bool = False  # whether the model's table had no header

    @cached_property
    def keys(self) -> set[str]:
        return set(map(match_key, self.names))

    def among(self, cells: Sequence[str]) -> set[str]:
        """Return the keys of the wanted names that are among the cells."""
        return self.keys.intersection(map(match_key, cells))


class BatchCache:
    """This keeps a table's batches for later passes, in memory while they are small.

    A larger Parquet table is read again. Text is parsed once, and spilled in Arrow's format.
    """

    def __init__(self, reread: Callable[[], Iterator[CellBatch]] | None) -> None:
        self.reread = reread
        self.free_bytes = LIMITS.stored_cells // 3 if reread else LIMITS.stored_cells
        self.held: list[CellBatch] = []
        self.spilled: list[tuple[int, int, int]] = []  # first row, offset and length
        self.file: IO[bytes] | None = None
        self.lock = threading.Lock()

    @property
    def overflowed(self) -> bool:
        return self.free_bytes < 0

    def add(self, batch: CellBatch) -> None:
        self.held.append(batch)
        self.free_bytes -= batch.cells.nbytes
        while self.held and self.overflowed:
            oldest = self.held.pop(0)
            if not self.reread:
                self._spill(oldest)

    def forgo(self, size: int) -> bool:
        """Return whether so many bytes would be evicted anyway. If so, none need be added."""
        if self.reread and size > self.free_bytes:
            self.free_bytes -= size
        return self.overflowed

    def __iter__(self) -> Iterator[CellBatch]:
        if not self.overflowed:
            yield from self.held
        elif self.reread:
            yield from self.reread()
        elif self.file:
            for start, offset, length in self.spilled:
                with self.lock:
                    self.file.seek(offset)
                    content = self.file.read(length)
                yield CellBatch(start, pa.ipc.open_stream(content).read_all())

    def _spill(self, batch: CellBatch) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.cells.schema) as writer:
            writer.write_table(batch.cells)
        with spilling():
            if self.file is None:
                # It has no name, so the system reclaims it however the process ends.
                self.file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self.file.close)
            self.spilled.append((batch.start, self.file.tell(), self.file.write(sink.getvalue())))
            self.file.flush()


def tidy(text: str) -> str:
    """Remove the differences that nobody sees: spacing, padding and how accents are stored."""
    if text.isascii() and text.isalnum():
        return text
    text = " ".join(unicodedata.normalize("NFC", re.sub("[\0\u200b\ufeff]", "", text)).split())
    return re.sub(r'^"([^"]+)"$', r"\1", text)  # quotes survive a space after the separator


def match_key(text: str) -> str:
    """Return the key by which names and levels are matched."""
    return tidy(text).casefold()


def looks_numeric(text: str) -> bool:
    return bool(re.fullmatch(r"\W*\d[\d\W]*([eE][-+]?\d+)?", text))


def quote_cell(text: str) -> str:
    """Quote a cell for a message, cutting it short if it is long."""
    return repr(text if len(text) <= 40 else text[:40] + "…")


def string_buffers(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Return the cells' offsets, ending with where the last one ends, and the bytes.

    The scans below use them to spare most cells a regular expression.
    """
    _, offsets, data = text.buffers()
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return ends, np.frombuffer(data or b" ", np.uint8)


def ending_in_no_digit(text: pa.Array) -> NDArray[np.intp]:
    """Return the indices of the cells that end in no digit, among them the empty ones."""
    offsets, data = string_buffers(text)
    last = data.take(offsets[1:] - 1, mode="clip")
    return np.flatnonzero((last - np.uint8(ord("0")) > 9) | (offsets[1:] == offsets[:-1]))


def starting_as_no_number(text: pa.Array) -> NDArray[np.intp]:
    """Return the indices of the cells whose first byte is outside "+" to "9" in ASCII.

    That range has the digits, the signs and the point.
    """
    offsets, data = string_buffers(text)
    first = data.take(offsets[:-1], mode="clip")
    return np.flatnonzero(first - np.uint8(ord("+")) > ord("9") - ord("+"))


def is_printable_ascii(text: pa.Array) -> bool:
    offsets, data = string_buffers(text)
    return bool(data[offsets[0] : offsets[-1]].view(np.int8).min(initial=32) >= 32)
