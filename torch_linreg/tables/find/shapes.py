"""Describe lines by their shape and types, which tell a table's rows from the notes round them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat

from ..options import scope_of
from ..table import FLAGS, NA_MARKS, SYMBOLS

# The kinds of cell. A mark stands for a missing number. Figures are other text led by a digit.
BLANK = "blank"
MARK = "mark"
NUMBER = "number"
FIGURES = "figures"
WORD = "word"
VALUES = NUMBER, FIGURES
SIGNS = r"[<>]?[-+−(]?[$€£¥₹]? ?[-−]?"
DIGITS = r"(?:\d+(?:[.,' ]\d{3})*(?:\.\d*|,\d+)?|\.\d+)(?:[eE][-+]?\d+)?|[iI]nf"
PATTERNS = {
    BLANK: "",
    MARK: f"{NA_MARKS}|{SYMBOLS}",
    NUMBER: rf"{SIGNS}(?:{DIGITS}) ?[%€$]?\)?(?:{FLAGS})?",
    FIGURES: rf"{SIGNS}\d.*",  # a date, a time, a quantity with its unit
}
KINDS = re.compile("|".join(f"(?P<{kind}>{found})" for kind, found in PATTERNS.items()), re.DOTALL)
UNIT = re.compile(r"1/[^\d/]+|10\^.*")  # words, though they start with a digit
AGREEING = {  # with each kind of column
    NUMBER: (NUMBER, MARK),
    FIGURES: (FIGURES, NUMBER, MARK),
    BLANK: (NUMBER,),
    WORD: (),
}
MAX_TYPED = 100  # the columns whose kind is looked at


def cell_kind(cell: str) -> str:
    """Return whether a cell is BLANK, a MARK for a missing number, a NUMBER, FIGURES or a WORD."""
    text = cell.strip().strip('"')
    found = KINDS.fullmatch(text)
    return WORD if not found or UNIT.fullmatch(text) else str(found.lastgroup)


@dataclass(frozen=True)
class Record:
    """A record is a line's cells. A quoted line break makes it several lines of a file."""

    line: int  # where it starts, counting from 1
    cells: Sequence[str]
    lines: Sequence[str] = ()  # as written, in a text file

    @cached_property
    def kinds(self) -> list[str]:
        return list(map(cell_kind, self.cells[:MAX_TYPED]))

    @cached_property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def blank(self) -> bool:
        return not "".join(self.cells).strip()

    @property
    def values(self) -> int:
        """Count the cells that are numbers or figures."""
        return sum(map(self.kinds.count, VALUES))

    @property
    def starts_with_hash(self) -> bool:
        """Return whether it starts with a hash as a comment does. #N/A does not count."""
        return "".join(self.cells[:1]).lstrip().startswith("#") and cell_kind(self.cells[0]) == WORD

    @property
    def last_line(self) -> int:
        return self.line + max(len(self.lines) - 1, 0)

    def follows(self, other: "Record") -> bool:
        return self.line == other.last_line + 1


class Shape:
    """A shape is what a run of lines agree on: their number of cells, and each column's kind.

    If some columns are `watched`, words in the others alone do not make a line a note.
    """

    def __init__(self, run: Sequence[Record], watched: Collection[int] = ()) -> None:
        self.run = run
        self.watched = set(watched)
        valued = [record for record in run if record.values and not record.starts_with_hash]
        widths = Counter(len(record.cells) for record in valued or run)
        self.width = max(widths, key=widths.__getitem__, default=0)
        self.rows = [record for record in run if len(record.cells) == self.width]
        self.seen = list(map(Counter, zip(*(row.kinds for row in self.rows), strict=True)))
        self.kinds = list(map(_commonest, self.seen))
        self.value_columns = [at for at, found in enumerate(self.kinds) if found in VALUES]

    @cached_property
    def used(self) -> list[int]:
        """Return the columns that hold anything."""
        columns = zip(*(row.cells for row in self.rows), strict=True)
        return [at for at, column in enumerate(columns) if any(map(str.strip, column))]

    def has_values(self, record: Record) -> bool:
        """Return whether some cell is the number or date that its column needs, or a mark."""
        pairs = zip(chain(self.kinds, repeat(BLANK)), record.cells[: self.width], strict=False)
        return any(cell_kind(cell) in AGREEING[own] for own, cell in pairs)

    def words(self, record: Record) -> list[int]:
        """Return the columns of values in which the record has a word."""
        words = [at for at in self.value_columns if record.kinds[at : at + 1] == [WORD]]
        return [] if self.watched and self.watched.isdisjoint(words) else words

    def misfits(self, record: Record) -> bool:
        """Return whether the record has the wrong width, or a word where a value belongs."""
        return len(record.cells) != self.width or bool(self.words(record))

    def is_a_comment(self, record: Record) -> bool:
        """Return whether the record is a comment. A row of text too may start with a hash."""
        if not record.starts_with_hash or not self.misfits(record):
            return False
        is_prose = record.cells[0].startswith("# ") and not self.has_values(record)
        return len(record.cells) != self.width or 0 in self.value_columns or is_prose

    def rules_out(self, record: Record) -> bool:
        """Return whether the record could not even be an odd row: none has a cell of its kind."""
        if len(record.cells) != self.width or (self.words(record) and not self.has_values(record)):
            return True
        return any(
            record.kinds[at] in (WORD, FIGURES) and record.kinds[at] not in self.seen[at]
            for at in self.value_columns
        )

    def recurs(self, record: Record) -> list[bool]:
        """Return for each of its words whether another row has it in that column, as levels do."""
        words = (at for at, found in enumerate(record.kinds[: self.width]) if found == WORD)
        return [self._recurs(record, at) for at in words]

    def shares_levels(self, record: Record) -> bool:
        """Return whether other rows have its words. Of several for values, only those count."""
        words = self.words(record)
        if len(words) < 2:
            return any(self.recurs(record))
        return any(self._recurs(record, at) for at in words)

    def _recurs(self, record: Record, at: int) -> bool:
        return bool(self._lines.get((at, record.cells[at]), set()) - {record.line})

    @cached_property
    def _lines(self) -> defaultdict[tuple[int, str], set[int]]:
        """Return the lines on which each column has each cell."""
        lines = defaultdict[tuple[int, str], set[int]](set)
        for row in self.rows:
            for place in enumerate(row.cells[:MAX_TYPED]):
                lines[place].add(row.line)
        return lines

    def could_be_names(self, record: Record) -> bool:
        """Return whether the record could be names or units, of which 1 is one.

        A single word for a value, beside text, may be a slip.
        """
        kinds = {at: found for at, found in enumerate(record.kinds) if found not in (BLANK, MARK)}
        values = [at for at in self.value_columns if at in kinds]
        agreeing = [
            record.cells[at].strip() for at in values if kinds[at] in AGREEING[self.kinds[at]]
        ]
        strange = len(values) - len(agreeing)
        if not self.words(record) or set(agreeing) - {"1"}:
            return False
        return strange > 1 or strange == len(kinds)


def _commonest(seen: Counter[str]) -> str:
    """Return a column's kind. One that has shown nothing may hold anything, and counts as blank."""
    values = seen[NUMBER] + seen[FIGURES]
    if not values and not seen[WORD]:
        return BLANK
    return WORD if seen[WORD] > values else max(VALUES, key=seen.__getitem__)


def run_from(records: Sequence[Record]) -> list[Record]:
    """Return the first of these lines, up to a gap after which they stop agreeing."""
    run = list[Record]()
    for record in records:
        after_a_gap = run and not record.follows(run[-1])
        differs = after_a_gap and (not record.values or len(record.cells) != len(run[-1].cells))
        if differs and any(earlier.values for earlier in run):
            break
        run.append(record)
    return run


def with_marks(records: Iterable[Record], declared: Collection[str]) -> Iterator[Record]:
    """Yield the records with NA for the `declared` missing words, which are in lower case."""
    for record in records:
        if declared:
            cells = ["NA" if cell.strip().lower() in declared else cell for cell in record.cells]
            record = replace(record, cells=cells)
        yield record


def declared_marks(entries: Iterable[str]) -> list[str]:
    """Return the values of the option na that do not pass for a number or a mark anyway."""
    values = (scope_of(entry)[1].lower() for entry in entries)
    return [value for value in values if cell_kind(value) in (WORD, FIGURES)]
