"""A table of raw cells that knows where each row came from."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import pyarrow as pa

from ..arrays import require_count
from ..errors import InputError, unknown_column

MAX_FIELD = 100_000  # characters
HEAD_ROWS = 100  # how far down the header may be


@dataclass(frozen=True)
class ReadOptions:
    """Overrides for what is otherwise worked out from the file."""

    sheet: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None

    def __post_init__(self) -> None:
        require_choice(self.decimal, "--decimal", ("point", "comma"))
        require_choice(self.dates, "--dates", ("day-first", "month-first"))
        require_count(self.skip_rows or 0, "--skip-rows", least=0)
        require_count(self.skip_footer or 0, "--skip-footer", least=0)


def require_choice(value: str | None, option: str, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{option} is {value!r}. Use {' or '.join(choices)}.")


class Batch(NamedTuple):
    start: int  # the index of its first row in the table
    cells: pa.Table


@dataclass(frozen=True)
class Table:
    source: str  # what messages call it
    columns: list[str]  # "" for an index column
    batches: Iterable[Batch]
    place: Callable[[int], str]  # from a row's index to where a person would find it
    semicolons: bool = False
    notices: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {fold(name): name for name in self.columns if name}

    def has(self, name: str) -> bool:
        return fold(name) in self._by_key

    def find(self, name: str) -> str:
        """The column of this name, whatever its spacing and letter case."""
        if self.has(name):
            return self._by_key[fold(name)]
        error = unknown_column(name, list(self._by_key.values()), self.source)
        if any(map(looks_numeric, self.columns)):
            raise InputError(f"{error} If that is a row of data, add a header row above it.")
        if len(self.columns) == 1:
            raise InputError(f"{error} If those are several columns, give the --delimiter.")
        raise error

    def error(self, index: int, column: str, message: str) -> InputError:
        return InputError(f"{self.place(index)}, column {column!r}: {message}")


def tidy(text: str) -> str:
    """Text without the differences nobody sees: spacing, padding and how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\0\u200b\ufeff]", "", text)).split())


def fold(text: str) -> str:
    """What names and levels are matched by."""
    return tidy(text).casefold()


def looks_numeric(text: str) -> bool:
    return bool(re.fullmatch(r"\W*\d[\d\W]*([eE][-+]?\d+)?", text))


def shown(text: str) -> str:
    """A cell, quoted for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "…")


def find_header(head: Sequence[Sequence[str]]) -> int:
    """Which of the first rows is the header. Those above it are titles, notes or blank."""
    filled = [(i, [cell for cell in row if cell.strip()]) for i, row in enumerate(head)]
    filled = [(i, cells) for i, cells in filled if cells]
    widest = max((len(cells) for _, cells in filled), default=0)
    for (i, cells), (_, following) in pairwise(filled):
        beside_an_index = len(head[i]) == 2 and not head[i][0].strip()
        title = len(cells) == 1 and widest > 1 and not beside_an_index
        above_names = len(cells) < len(following) and not any(map(looks_numeric, following))
        if not (title or above_names):
            return i
    return filled[-1][0] if filled else 0


def name_columns(source: str, header: Sequence[str], cells: pa.Table) -> pa.Table:
    """The cells under their tidied names, less the empty columns left by trailing separators."""
    names = [tidy(name) for name in header]
    if names and names[0] == "Unnamed: 0":  # an index that has been through pandas twice
        names[0] = ""
    kept: list[int] = []
    for position, (name, column) in enumerate(zip(names, cells.columns, strict=True)):
        if name or any(str(value).strip() for value in column.drop_null().unique().to_pylist()):
            if kept and not name:
                raise InputError(
                    f"{source}, header: column {position + 1} has values but no name. Name it or "
                    "delete it. If the header is further down, give --skip-rows."
                )
            kept.append(position)
    for key, count in Counter(fold(names[position]) for position in kept).items():
        if count > 1:
            first, second, *_ = (position for position in kept if fold(names[position]) == key)
            raise InputError(
                f"{source}, header: columns {first + 1} and {second + 1} have the duplicate name "
                f"{names[first]!r}. Rename one, or add a header row if this one is data."
            )
    return cells.select(kept).rename_columns([names[position] for position in kept])


def in_batches(cells: pa.Table) -> list[Batch]:
    size = max(2**21 // max(cells.num_columns, 1), 4096)
    return [Batch(start, cells.slice(start, size)) for start in range(0, len(cells), size)]
