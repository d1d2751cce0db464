"""A file as lines of text, and those as records."""

import codecs
import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import chardet

from ...errors import InputError
from ...support.options import option
from .table import MAX_FIELD, Opener

BLOCK = 2**22  # bytes parsed at a time, and so the longest row; wide tables get more
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]  # among all there are, names get misread
ENCODING_BLOCKS = 64  # how many are searched for a byte that tells the encoding


class Record(NamedTuple):
    line: int  # where it starts, counting from 1
    cells: list[str]
    lines: list[str]

    @property
    def blank(self) -> bool:
        return not "".join(self.cells).strip()


@dataclass(frozen=True)
class Text:
    """Arrow reads the cells. Python's slower reader finds the header, and locates any fault."""

    source: str
    open: Opener
    encoding: str
    delimiter: str

    def lines(self) -> Iterator[str]:
        with io.TextIOWrapper(self.open(), self.encoding, newline="") as stream:
            try:
                yield stream.readline(BLOCK).removeprefix("\ufeff")
                yield from iter(lambda: stream.readline(BLOCK), "")
            except UnicodeError:
                raise InputError(
                    f"{self.source} is not {self.encoding} text. Give {option('encoding')}, or "
                    "save it as UTF-8."
                ) from None

    def records(self, skip_lines: int) -> Iterator[Record]:
        taken: list[str] = []

        def remembered() -> Iterator[str]:
            for text in islice(self.lines(), skip_lines, None):
                taken.append(text)
                yield text

        line = skip_lines + 1
        try:
            for cells in csv.reader(remembered(), delimiter=self.delimiter):
                yield Record(line, cells, taken.copy())
                line += len(taken)
                taken.clear()
        except csv.Error:  # raised for a field over the module's limit, which is above ours
            raise InputError(f"{self.source}, row {line}: {TOO_LONG}") from None


TOO_LONG = (
    f"a field is over the limit of {MAX_FIELD:,} characters. Look for an unclosed quote, or "
    "shorten the field."
)


def find_encoding(source: str, open_bytes: Opener, given: str | None) -> str:
    if given:
        try:
            "".encode(given)
            return codecs.lookup(given).name
        except LookupError:
            raise InputError(f"Unknown {option('encoding', given)}. Try utf-8 or cp1252.") from None
    with open_bytes() as stream:
        blocks = islice(iter(lambda: stream.read(BLOCK), b""), ENCODING_BLOCKS)
        sample = next((block for block in blocks if not block.isascii()), b"")
        sample += stream.read(3)  # so that its first character past ASCII is whole
    found = chardet.detect(
        sample, max_bytes=2 * BLOCK, include_encodings=ENCODINGS, no_match_encoding=None
    )
    if found["encoding"] is None:
        raise InputError(
            f"{source} is not text, or its encoding cannot be told. Give {option('encoding')}, or "
            "save it as CSV, Parquet or an Excel workbook."
        )
    return codecs.lookup(found["encoding"]).name.removesuffix("-sig")
