"""A file as lines of text, and those as records."""

import codecs
import csv
import io
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, TypeAlias

from ...errors import InputError
from ...support.options import option
from .shapes import Record
from .spaces import Spaces
from .table import MAX_FIELD, Opener

BLOCK = 6 * 2**20  # bytes parsed at a time, and so the longest row; wide tables get more
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]  # among all there are, names get misread
SEARCHED = 2**28  # bytes in which one that tells the encoding is looked for
UNIT_SEPARATOR = "\x1f"
TOO_LONG = (
    f"a field is over the limit of {MAX_FIELD:,} characters. Look for an unclosed quote, or "
    "shorten the field."
)

Separator: TypeAlias = str | Spaces


@dataclass(frozen=True)
class Text:
    source: str
    open: Opener
    encoding: str
    separator: Separator

    @property
    def delimiter(self) -> str:
        return self.separator if isinstance(self.separator, str) else " "

    def lines(self) -> Generator[str, None, None]:
        with io.TextIOWrapper(self.open(), self.encoding, newline="") as stream:
            try:
                yield stream.readline(BLOCK).removeprefix("\ufeff")
                yield from iter(lambda: stream.readline(BLOCK), "")
            except UnicodeError:
                raise InputError(
                    f"{self.source} is not {self.encoding} text. Give {option('encoding')}, or "
                    "save it as UTF-8."
                ) from None

    def records(self, skip_lines: int) -> Generator[Record, None, None]:
        with closing(self.lines()) as lines:
            yield from self.split(islice(lines, skip_lines, None), skip_lines + 1)

    def split(self, lines: Iterable[str], line: int) -> Iterator[Record]:
        """Lines of this text as records, numbered from `line`."""
        taken: list[str] = []

        def remembered() -> Iterator[str]:
            for text in lines:
                taken.append(text)
                yield text

        rows: Iterable[list[str]]
        if isinstance(self.separator, Spaces):
            rows = map(self.separator.split, remembered())
        else:
            rows = csv.reader(remembered(), delimiter=self.separator)
        try:
            for cells in rows:
                yield Record(line, cells, taken.copy())
                line += len(taken)
                taken.clear()
        except csv.Error:  # raised for a field over the module's limit, which is above ours
            raise InputError(f"{self.source}, row {line}: {TOO_LONG}") from None

    def rewritten(self, skip_lines: int) -> IO[bytes]:
        """The records in UTF-8, with UNIT_SEPARATOR between their cells and no quotes."""
        lines = (UNIT_SEPARATOR.join(record.cells) + "\n" for record in self.records(skip_lines))
        return io.BufferedReader(_Joined(map(str.encode, lines)))


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces
        self.ready = bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self.ready) < len(buffer) and (piece := next(self.pieces, b"")):
            self.ready += piece
        size = min(len(buffer), len(self.ready))
        buffer[:size] = self.ready[:size]
        self.ready = self.ready[size:]
        return size


def find_encoding(source: str, open_bytes: Opener, given: str | None) -> str:
    import chardet

    if given:
        try:
            "".encode(given)
            return codecs.lookup(given).name
        except LookupError:
            raise InputError(f"Unknown {option('encoding', given)}. Try utf-8 or cp1252.") from None
    with open_bytes() as stream:
        size = BLOCK // 32  # which stays in the processor's cache
        blocks = islice(iter(lambda: stream.read(size), b""), SEARCHED // size)
        sample = next((block for block in blocks if not block.isascii()), b"")
        sample += stream.read(BLOCK if sample else 0)
    found = chardet.detect(
        sample, max_bytes=2 * BLOCK, include_encodings=ENCODINGS, no_match_encoding=None
    )
    if found["encoding"] is None:
        raise InputError(
            f"{source} is not text, or its encoding cannot be told. Give {option('encoding')}, or "
            "save it as CSV, Parquet or an Excel workbook."
        )
    return codecs.lookup(found["encoding"]).name.removesuffix("-sig")
