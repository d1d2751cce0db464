"""Messages and tables for a terminal, a page, Markdown or LaTeX.

The user's words are escaped in each, so that they are shown and never obeyed.
"""

import codecs
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from html import escape
from operator import add
from typing import Any, TypeVar, cast

from ..errors import InputError

NO_NUMBER = "–"
LEAST_P = 1e-300  # float64 holds little below this


# Numbers and names in messages


def number(value: float, style: str) -> str:
    """Format a number, with whole digits up to a billion: 38380 reads better than 3.838e+04."""
    text = format(value, style) if math.isfinite(value) else NO_NUMBER
    return f"{value:.0f}" if "e+" in text and abs(value) < 1e9 else text


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}" if count == 1 else f"{count:,} {thing}s"


def p_value(p: float) -> str:
    return f"<{LEAST_P:g}" if p < LEAST_P else number(p, ".2g")


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(items: Sequence[str], most: int = 20) -> str:
    """Join items for a message, cut short if there are many."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def quoted(names: Iterable[str]) -> str:
    return listed(list(map(repr, names)))


def unknown_column(name: str, columns: Sequence[str], source: str = "The data") -> InputError:
    folded = {column.casefold(): column for column in columns}
    advice = f"Its columns are {quoted(columns)}."
    nearest = get_close_matches(name.casefold(), folded, n=1)
    if nearest:
        advice = f"Did you mean {folded[nearest[0]]!r}?"
    return InputError(f"{source} has no column {name!r}. {advice}")


# Terminals that lack a character


SPELLED_OUT = "torch_linreg.spelled_out"  # names an error handler, for `encode` or a text stream
IN_ASCII = {
    "─": "-",
    "–": "-",
    "−": "-",
    "²": "^2",
    "ˣ": "^x",
    "½": "1/2",
    "×": "x",
    "·": "*",
    "≤": "<=",
    "≥": ">=",
    "←": "<-",
    "…": "...",
    "∞": "inf",
    "∂": "d",
    "α": "alpha",
    "δ": "delta",
    "χ": "chi",
}

Class = TypeVar("Class", bound=type)


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """Give a lone sign its usual spelling. Escape the letters of a word, so that none is lost."""
    error = cast(UnicodeEncodeError, error)
    lacking = error.object[error.start : error.end]
    if set(lacking) <= IN_ASCII.keys():
        return "".join(IN_ASCII[sign] for sign in lacking), error.end
    return lacking.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(SPELLED_OUT, _spell_out)


def for_stdout(text: str) -> str:
    """Return text that `print` can write: whatever the encoding of stdout lacks is spelled out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, SPELLED_OUT).decode(encoding)


def prints_anywhere(kind: Class) -> Class:
    """Pass the `str` and `repr` of a class through `for_stdout`."""

    def spelled_out(method: Callable[[Any], str]) -> Callable[[Any], str]:
        return lambda self: for_stdout(method(self))

    for name in "__str__", "__repr__":
        setattr(kind, name, spelled_out(getattr(kind, name)))
    return kind


# Tables


@prints_anywhere
@dataclass(frozen=True)
class Grid:
    """A grid is rows of text under a header. The first column is names, the others numbers."""

    header: list[str]
    rows: list[list[str]]
    title: str = ""
    footer: str = ""

    def __str__(self) -> str:
        from rich.cells import cell_len  # rich's own Table takes seconds over a few thousand terms

        cells = [[for_stdout(printable(cell)) for cell in row] for row in (self.header, *self.rows)]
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


def as_markdown(grids: Sequence[Grid], lines: Sequence[str]) -> str:
    def text(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#@^]|(?<=\w):(?=/)|^[-+=]\s", r"\\\g<0>", printable(words))

    blocks = []
    for grid in grids:
        rule = [":--", *["--:"] * (len(grid.header) - 1)]
        rows = [map(text, grid.header), rule, *(map(text, row) for row in grid.rows)]
        if grid.title:
            blocks.append(f"**{text(grid.title)}**")
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        blocks += map(text, grid.footer.splitlines())
    return "\n\n".join([*blocks, *map(text, lines)]) + "\n"


IN_LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # after the end of a row, this and a star would be its arguments
    "*": "{*}",
    "–": "--",
    "−": "$-$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "²": "$^2$",
    "χ": r"$\chi$",
    "δ": r"$\delta$",
}


def as_latex(grids: Sequence[Grid], lines: Sequence[str]) -> str:
    """Return LaTeX for the body of a document, with no package needed."""

    def text(words: str) -> str:
        escaped = "".join(IN_LATEX.get(sign, sign) for sign in printable(words))
        return re.sub(r"^-(?=\d)", "$-$", escaped).replace("   ", r"\quad ")

    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(text, cells)) + r" \\"

    blocks = []
    for grid in grids:
        opening = rf"\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}"
        body = [r"\hline", row(grid.header), r"\hline", *map(row, grid.rows), r"\hline"]
        if grid.title:
            blocks.append(rf"\textbf{{{text(grid.title)}}}")
        blocks.append("\n".join([r"\medskip", opening, *body, r"\end{tabular}", r"\medskip"]))
        blocks += map(text, grid.footer.splitlines())
    return "\n\n".join([*blocks, *map(text, lines)]) + "\n"
