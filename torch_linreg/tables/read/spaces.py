"""Split lines whose cells are set apart by spaces, or lined up in columns."""

import re
from bisect import bisect, bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

FIELD = re.compile(r'"((?:[^"\\]|\\.|"")*)"(?!\S)|(?:^ *#+ *)?\S+', re.ASCII)
IS_PLAIN = re.compile(r"[\t\n\r !$-~]*")  # with no quote or hash, nor any space past ASCII


@dataclass(frozen=True)
class Spaces:
    """Any run of spaces and tabs parts two cells; or with `columns`, a cell is all within one."""

    columns: tuple[range, ...] = ()

    def split(self, line: str) -> list[str]:
        """A line that does not keep to the columns is split at every space."""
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


def _cell(line: str, words: list[re.Match[str]]) -> str:
    if len(words) > 1:
        return line[words[0].start() : words[-1].end()]
    return "".join(map(_unquoted, words))


def _unquoted(field: re.Match[str]) -> str:
    return field[0].lstrip() if field[1] is None else re.sub(r'\\"|""', '"', field[1])


def aligned(header: str, rows: Sequence[str]) -> Spaces | None:
    """For cells that are blank or hold spaces: the columns are parted where every line is blank."""
    lines = [header, *rows]
    if not any("  " in line for line in lines) or any("\t" in line for line in lines):
        return None
    named = _places([header])
    used = _places(rows)
    taken = named | used
    starts, stops = (sorted(at for at in taken if at + step not in taken) for step in (-1, 1))
    spans = [range(start, last + 1) for start, last in zip(starts, stops, strict=True)]

    def one_space_follows(at: int) -> bool:
        return 0 <= at < len(spans) - 1 and spans[at].stop + 1 == spans[at + 1].start

    firsts = {row[: spans[0].stop].strip() for row in rows} - {""}
    has_an_index = named.isdisjoint(spans[0]) and len(firsts) == len(rows)
    at = int(has_an_index)
    while at < len(spans):
        # What lacks a name or cells is a word of a longer name or cell, one space away.
        is_a_word = used.isdisjoint(spans[at]) or (header and named.isdisjoint(spans[at]))
        if is_a_word and (joins := list(filter(one_space_follows, (at, at - 1)))):
            at = joins[0]
            spans[at : at + 2] = [range(spans[at].start, spans[at + 1].stop)]
        else:
            at += 1
    return Spaces(tuple(spans)) if len(spans) > 1 else None


def _places(lines: Sequence[str]) -> set[int]:
    spans = {field.span() for line in lines for field in FIELD.finditer(line)}
    return {at for span in spans for at in range(*span)}
