"""Split lines whose cells are set apart by spaces, or lined up in columns."""

import re
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

FIELD = re.compile(r'"((?:[^"\\]|\\.|"")*)"(?!\S)|(?:^ *#+ *)?\S+', re.ASCII)
IS_PLAIN = re.compile(r"[\t\n\r !$-~]*")  # with no quote or hash, nor any space past ASCII


@dataclass(frozen=True)
class Spaces:
    """Any run of spaces and tabs parts two cells; or with `edges`, a cell is all between two."""

    edges: tuple[float, ...] = ()

    def split(self, line: str) -> list[str]:
        if not self.edges and IS_PLAIN.fullmatch(line):
            return line.split()
        fields = list(FIELD.finditer(line))
        if not self.edges or not fields:
            return list(map(_unquoted, fields))
        cells = [list[str]() for _ in range(len(self.edges) + 1)]
        for found in fields:
            cells[bisect(self.edges, sum(found.span()) / 2)].append(_unquoted(found))
        return list(map(" ".join, cells))


def _unquoted(field: re.Match[str]) -> str:
    return field[0].lstrip() if field[1] is None else re.sub(r'\\"|""', '"', field[1])


def aligned(header: str, rows: Sequence[str]) -> Spaces | None:
    """For cells that are blank or hold spaces: the columns are parted where every line is blank."""
    lines = [header, *rows]
    if not any("  " in line for line in lines) or any("\t" in line for line in lines):
        return None
    named, used = _places([header]), _places(rows)
    taken = sorted(named | used)
    gaps = [(left, right) for left, right in pairwise(taken) if right > left + 1]
    spans = [range(a, b + 1) for (_, a), (b, _) in pairwise([(0, taken[0]), *gaps, (taken[-1], 0)])]
    at = int(
        all(row[: spans[0].stop].strip() for row in rows) and named.isdisjoint(spans[0])
    )  # an index
    while at < len(spans):
        # What lacks a name or cells is a word of a longer name or cell, one space away.
        is_whole = not (used.isdisjoint(spans[at]) or (header and named.isdisjoint(spans[at])))
        joins = [
            n
            for n in (at, at - 1)
            if 0 <= n < len(spans) - 1 and spans[n].stop + 1 == spans[n + 1].start
        ]
        if is_whole or not joins:
            at += 1
        else:
            at = joins[0]
            spans[at : at + 2] = [range(spans[at].start, spans[at + 1].stop)]
    edges = tuple((left.stop + right.start) / 2 for left, right in pairwise(spans))
    return Spaces(edges) if edges else None


def _places(lines: Sequence[str]) -> set[int]:
    return {at for line in lines for field in FIELD.finditer(line) for at in range(*field.span())}
