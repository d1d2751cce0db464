"""The show command, and a summary in the form that was asked for."""

import sys

from ..fitting.summary import Summary
from ..tables.exports import as_csv
from ..tables.model import load
from .console import say, show, write_out


def run_show(model: str, form: str) -> None:
    show_summary(load(model).summary(), form)


def show_summary(summary: Summary, form: str) -> None:
    """A form that is meant for a file is in UTF-8, whatever the terminal's encoding."""
    if form == "text":
        show(summary)
    elif form == "csv":
        for note in summary.notes:
            say(note)
        write_out(as_csv(summary, sys.stdout.isatty()).encode())
    else:
        write_out((summary.to_latex() if form == "latex" else summary.to_markdown()).encode())
