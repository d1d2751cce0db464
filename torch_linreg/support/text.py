"""Tables and messages for a terminal or a page, in which the user's words stay words."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from html import escape
from operator import add

from ..errors import InputError

NO_NUMBER = "–"
LEAST_P = 1e-300  # float64 holds little below this


@dataclass(frozen=True)
class Grid:
    """Rows of text under a header. The first column is names, the others numbers."""

    header: list[str]
    rows: list[list[str]]
    title: str = ""
    footer: str = ""

    def __str__(self) -> str:
        from rich.cells import cell_len  # rich's own Table takes seconds over a few thousand terms

        cells = [list(map(printable, row)) for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        lines = [printable(self.title)]
        for row in cells:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            lines.append("  ".join([row[0] + gaps[0], *map(add, gaps[1:], row[1:])]).rstrip())
        lines.insert(2, "─" * (sum(widths) + 2 * len(widths) - 2))
        return "\n".join(filter(None, [*lines, *map(printable, self.footer.split("\n"))]))

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        footer = "<br>".join(map(escape, self.footer.splitlines()))
        return (
            f"<table><caption>{escape(self.title)}</caption><thead>{row(self.header, 'th')}</thead>"
            f"<tbody>{body}</tbody></table><p>{footer}</p>"
        )


def number(value: float, style: str) -> str:
    """Whole digits are written out up to a billion: 38380 reads better than 3.838e+04."""
    text = format(value, style) if math.isfinite(value) else NO_NUMBER
    return f"{value:.0f}" if "e+" in text and abs(value) < 1e9 else text


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def p_value(p: float) -> str:
    return f"<{LEAST_P:g}" if p < LEAST_P else number(p, ".2g")


def printable(text: str) -> str:
    """Text with control characters spelled out, so that a terminal shows them and does not obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(items: Sequence[str], most: int = 20) -> str:
    """Items for a message, cut short if there are many."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def quoted(names: Iterable[str]) -> str:
    return listed(list(map(repr, names)))


def unknown_column(name: str, columns: Sequence[str], source: str = "The data") -> InputError:
    folded = {column.casefold(): column for column in columns}
    advice = f"Its columns are {quoted(columns)}."
    if nearest := get_close_matches(name.casefold(), folded, n=1):
        advice = f"Did you mean {folded[nearest[0]]!r}?"
    return InputError(f"{source} has no column {name!r}. {advice}")
