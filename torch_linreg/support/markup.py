"""Grids and lines as Markdown and LaTeX, in which the user's words stay words."""

import re
from collections.abc import Sequence

from .text import Grid, printable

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


def as_markdown(grids: Sequence[Grid], lines: Sequence[str]) -> str:
    def text(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#@^]|(?<=\w):(?=/)|^[-+=]\s", r"\\\g<0>", printable(words))

    blocks = []
    for grid in grids:
        rule = [":--", *["--:"] * (len(grid.header) - 1)]
        rows = [map(text, grid.header), rule, *(map(text, row) for row in grid.rows)]
        blocks += [f"**{text(grid.title)}**"] * bool(grid.title)
        blocks += ["\n".join(f"| {' | '.join(row)} |" for row in rows)]
        blocks += map(text, grid.footer.splitlines())
    return "\n\n".join([*blocks, *map(text, lines)]) + "\n"


def as_latex(grids: Sequence[Grid], lines: Sequence[str]) -> str:
    """For the body of a document, with no package needed."""

    def text(words: str) -> str:
        escaped = "".join(IN_LATEX.get(sign, sign) for sign in printable(words))
        return re.sub(r"^-(?=\d)", "$-$", escaped).replace("   ", r"\quad ")

    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(text, cells)) + r" \\"

    blocks = []
    for grid in grids:
        opening = rf"\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}"
        body = [r"\hline", row(grid.header), r"\hline", *map(row, grid.rows), r"\hline"]
        blocks += [rf"\textbf{{{text(grid.title)}}}"] * bool(grid.title)
        blocks += ["\n".join([r"\medskip", opening, *body, r"\end{tabular}", r"\medskip"])]
        blocks += map(text, grid.footer.splitlines())
    return "\n\n".join([*blocks, *map(text, lines)]) + "\n"
