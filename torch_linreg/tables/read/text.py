"""Split a text file into records, working out its encoding and its separator.

The separator is whatever makes the best table of the first lines: a character, runs of spaces, or
columns that are lined up.
"""

import codecs
import csv
import io
import re
from bisect import bisect, bisect_left
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import IO, Any, NamedTuple, TypeAlias

from ...errors import InputError, bad_option, option
from ...support.limits import LIMITS
from ..find.layout import HEAD_ROWS, Layout, find_layout, positional_names
from ..find.shapes import FIGURES, NUMBER, Record, cell_kind
from ..options import ReadOptions
from ..table import MAX_FIELD, Opener, WantedColumns

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]  # among all there are, names get misread
SEARCHED = 2**28  # bytes in which one that tells the encoding is looked for
UNIT_SEPARATOR = "\x1f"
TOO_LONG = (
    f"a field is over the limit of {MAX_FIELD:,} characters. Look for an unclosed quote, or "
    "shorten the field."
)

FIELD = re.compile(r'"((?:[^"\\]|\\.|"")*)"(?!\S)|(?:^ *#+ *)?\S+', re.ASCII)
IS_PLAIN = re.compile(r"[\t\n\r !$-~]*")  # with no quote or hash, nor any space past ASCII

DELIMITERS = "\t;|,"  # the rarer first, as they are less often there by chance
NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
MAX_COMMENTS = 10_000  # lines above the table
LINED_UP = 5000  # rows from which columns that are lined up are measured
ENOUGH = 2**18  # characters of the first rows, past which FEW_ROWS will do
FEW_ROWS = 10


@dataclass(frozen=True)
class Spaces:
    """This separates cells at any run of spaces and tabs, or else by fixed-width `columns`."""

    columns: tuple[range, ...] = ()

    def split(self, line: str) -> list[str]:
        """Split a line. One that does not keep to the columns is split at every space."""
        if not self.columns and IS_PLAIN.fullmatch(line):
            return line.split()
        fields = list(FIELD.finditer(line))
        cells = [list[re.Match[str]]() for _ in self.columns]
        for field in fields:
            first = bisect(self.columns, field.start(), key=lambda column: column.stop)
            if bisect_left(self.columns, field.end(), key=lambda column: column.start) != first + 1:
                return list(map(_unquoted, fields))
            cells[first].append(field)
        return [_cell(line, words) for words in cells if fields]


Separator: TypeAlias = str | Spaces


@dataclass(frozen=True)
class Text:
    """This is a file with an encoding and a separator, which can be read any number of times."""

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
                yield stream.readline(LIMITS.text_block).removeprefix("\ufeff")
                yield from iter(lambda: stream.readline(LIMITS.text_block), "")
            except UnicodeError:
                raise InputError(
                    f"{self.source} is not {self.encoding} text. Give {option('encoding')}, or "
                    "save it as UTF-8."
                ) from None

    def records(self, skip_lines: int) -> Generator[Record, None, None]:
        with closing(self.lines()) as lines:
            yield from self.split(islice(lines, skip_lines, None), skip_lines + 1)

    def split(self, lines: Iterable[str], line: int) -> Iterator[Record]:
        """Yield lines of this text as records, numbered from `line`."""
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
        """Return the records in UTF-8, with UNIT_SEPARATOR between their cells and no quotes."""
        lines = (UNIT_SEPARATOR.join(record.cells) + "\n" for record in self.records(skip_lines))
        return io.BufferedReader(_IteratorStream(map(str.encode, lines)))


class _IteratorStream(io.RawIOBase):
    """This is a readable stream of the pieces, one after another."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces
        self.ready = bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self.ready) < len(buffer):
            piece = next(self.pieces, b"")
            if not piece:
                break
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
        size = LIMITS.text_block // 32  # which stays in the processor's cache
        blocks = islice(iter(lambda: stream.read(size), b""), SEARCHED // size)
        sample = next((block for block in blocks if not block.isascii()), b"")
        sample += stream.read(LIMITS.text_block if sample else 0)
    found = chardet.detect(
        sample, max_bytes=2 * LIMITS.text_block, include_encodings=ENCODINGS, no_match_encoding=None
    )
    if found["encoding"] is None:
        raise InputError(
            f"{source} is not text, or its encoding cannot be told. Give {option('encoding')}, or "
            "save it as CSV, Parquet or an Excel workbook."
        )
    return codecs.lookup(found["encoding"]).name.removesuffix("-sig")


class _SeparatorScore(NamedTuple):
    """This scores the table that a separator makes, with the weightiest evidence first."""

    names: int = -1  # how many of the wanted ones it has, not counting numbers that may be places
    names_fit: bool = False
    has_columns: bool = False
    fits: bool = False
    is_even: bool = False
    trust: int = 0  # in the separator: text is full of spaces, and numbers have commas
    is_exact: bool = False  # with no name added for an index
    numbers: int = 0
    rows: int = 0


def find_separator(
    text: Text, wanted: WantedColumns, options: ReadOptions
) -> tuple[Text, Layout | None]:
    """Return the text with its best separator, and where its table starts."""
    skip = options.skip_rows or 0
    first = "".join(islice(text.lines(), skip, skip + 1))
    declared = re.fullmatch(r'"?sep=(.)"?[,;]*\s*', first, re.IGNORECASE)
    if declared:
        skip += 1
    given = _checked_delimiter(options.delimiter or (declared[1] if declared else ""))
    tried = list[tuple[_SeparatorScore, Text, Layout | None]]()
    errors = list[InputError]()
    for separator in _separators(text, skip, given, wanted, options):
        each = replace(text, separator=separator)
        try:
            layout = find_layout(_head(each, skip), wanted, options)
        except InputError as error:  # under the wrong separator, a quote may seem never to close
            errors.append(error)
            continue
        score = _score(layout, each.delimiter == " ", wanted) if layout else _SeparatorScore()
        tried.append((score, each, layout))
        is_sure = score.names_fit and score.has_columns and score.is_even and score.trust == 2
        if is_sure and score.names == len(wanted.keys):
            break
    if not tried or (errors and not any(score.has_columns and score.fits for score, *_ in tried)):
        raise errors[0]
    _, text, layout = max(tried, key=lambda trial: trial[0])
    return text, layout


def _checked_delimiter(given: str) -> str:
    delimiter = NAMES.get(given, given)
    if len(delimiter) > 1 or not delimiter.isascii() or delimiter in ('"', "\r", "\n"):
        raise bad_option("delimiter", repr(delimiter), "Give one character, or tab or space")
    return delimiter


def _separators(
    text: Text, skip: int, given: str, wanted: WantedColumns, options: ReadOptions
) -> Iterator[Separator]:
    """Yield the separators worth trying. Of two that do as well, the first is taken."""
    if given:
        yield given
    if given not in ("", " "):
        return
    spaced = replace(text, separator=Spaces())
    head = _head(spaced, skip)
    if not given:
        sample = "".join(record.lines[0] for record in head)
        # A single column has commas; or semicolons, if its own commas are decimal ones.
        yield from dict.fromkeys([*filter(sample.__contains__, DELIMITERS), ",", ";"])
    layout = find_layout(head, wanted, options)
    if layout:
        yield from _by_spaces(spaced, head, layout)
    yield " "  # which allows empty cells, and line breaks within quotes


def _by_spaces(spaced: Text, head: list[Record], layout: Layout) -> list[Spaces]:
    """Return runs of spaces, and fixed-width columns: first, if rows are uneven without them."""
    body = takewhile(lambda row: not row.blank, islice(spaced.records(layout.above), LINED_UP))
    rows = [row for row in body if re.search(r"\d", row.lines[0]) and not row.starts_with_hash]
    lines = [row.lines[0] for row in rows]
    above = [line for line in head if line.line == layout.above and not line.starts_with_hash]
    headers = [layout.header.lines[0]] if layout.header else ["", *(a.lines[0] for a in above)]
    tried = [_fixed_width(header, lines) for header in headers] if lines else []
    columns = [found for found in tried if found]
    are_even = len({len(row.cells) for row in rows}) == 1
    return [Spaces(), *columns] if are_even else [*columns, Spaces()]


def _head(text: Text, skip: int) -> list[Record]:
    """Return the first records.

    Comments are split one by one, so that a quote in their prose swallows nothing.
    """
    with closing(text.lines()) as lines:
        first = islice(lines, skip, skip + MAX_COMMENTS)
        comments = list(takewhile(lambda line: line.startswith("#"), first))
    head = [next(text.split([line], at)) for at, line in enumerate(comments, skip + 1)]
    filled = (record for record in text.records(skip + len(head)) if not record.blank)
    return [*head, *_up_to_enough(islice(filled, HEAD_ROWS))]


def _up_to_enough(records: Iterable[Record]) -> Iterator[Record]:
    size = 0
    for count, record in enumerate(records):
        yield record
        size += sum(map(len, record.lines))
        if size > ENOUGH and count > FEW_ROWS:
            return


def _score(layout: Layout, by_spaces: bool, wanted: WantedColumns) -> _SeparatorScore:
    shape = layout.shape
    names = len(wanted.among(layout.names).difference(positional_names(len(layout.names))))
    numbers = sum(seen[NUMBER] for seen in shape.seen)
    is_split = numbers and not any(_is_several_numbers(c) for r in shape.rows[:1] for c in r.cells)
    if by_spaces:
        trust = 1
    elif names or is_split:
        trust = 2
    else:
        trust = 0
    return _SeparatorScore(
        names=names,
        names_fit=bool(names) and layout.fits,
        has_columns=shape.width > 1 and (bool(shape.value_columns) or not by_spaces),
        fits=layout.fits,
        is_even=all(len(line.cells) == shape.width for line in shape.run if line.values),
        is_exact=layout.header is None or len(layout.header.cells) == len(layout.names),
        trust=trust,
        numbers=numbers,
        rows=len(shape.rows),
    )


def _is_several_numbers(cell: str) -> bool:
    return cell_kind(cell) == FIGURES and all(cell_kind(word) == NUMBER for word in cell.split())


def _fixed_width(header: str, rows: Sequence[str]) -> Spaces | None:
    """Find fixed-width columns, which part where every line is blank.

    Their cells may be blank, or hold spaces.
    """
    lines = [header, *rows]
    if not any("  " in line for line in lines) or any("\t" in line for line in lines):
        return None
    named = _occupied([header])
    used = _occupied(rows)
    taken = named | used
    starts, stops = (sorted(at for at in taken if at + step not in taken) for step in (-1, 1))
    spans = [range(start, last + 1) for start, last in zip(starts, stops, strict=True)]

    def one_space_follows(at: int) -> bool:
        return 0 <= at < len(spans) - 1 and spans[at].stop + 1 == spans[at + 1].start

    firsts = {row[: spans[0].stop].strip() for row in rows} - {""}
    has_an_index = named.isdisjoint(spans[0]) and len(firsts) == len(rows)
    at = 1 if has_an_index else 0
    while at < len(spans):
        # What lacks a name or cells is a word of a longer name or cell, one space away.
        is_a_word = used.isdisjoint(spans[at]) or (header and named.isdisjoint(spans[at]))
        joins = list(filter(one_space_follows, (at, at - 1)))
        if is_a_word and joins:
            at = joins[0]
            spans[at : at + 2] = [range(spans[at].start, spans[at + 1].stop)]
        else:
            at += 1
    return Spaces(tuple(spans)) if len(spans) > 1 else None


def _occupied(lines: Sequence[str]) -> set[int]:
    """Return the positions at which some line has a character of a field."""
    spans = {field.span() for line in lines for field in FIELD.finditer(line)}
    return {at for span in spans for at in range(*span)}


def _cell(line: str, words: list[re.Match[str]]) -> str:
    if len(words) > 1:
        return line[words[0].start() : words[-1].end()]
    return "".join(map(_unquoted, words))


def _unquoted(field: re.Match[str]) -> str:
    return field[0].lstrip() if field[1] is None else re.sub(r'\\"|""', '"', field[1])
