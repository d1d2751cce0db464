"""Run the commands that use a saved model: predict and show."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import InputError
from ..fitting.summary import Summary
from ..support.files import replacing, require_writable
from ..tables.exports import as_csv, csv_lines
from ..tables.model import Predictions, TablePredictions, load
from ..tables.options import ReadOptions
from ..tables.table import Table
from .console import say, show, write_out


def run_predict(
    model: str, data: str, reading: ReadOptions, interval: float | None, out: str | None
) -> None:
    if out is not None:
        require_writable(out, [model, data])
        if Path(out).suffix.lower() in (".xlsx", ".xls", ".parquet", ".gz", ".tsv", ".safetensors"):
            raise InputError(f"Predictions are written as CSV. Give --out a .csv name, not {out}.")
    predictor = TablePredictions(load(model), data, reading, interval)
    if out is None:
        for lines in _csv(predictor, sys.stdout.isatty()):
            write_out(lines)
    else:
        with replacing(out) as stream:
            stream.writelines(_csv(predictor, terminal=False))
    for notice in predictor.notices:
        say(notice)


def _csv(predictor: TablePredictions, terminal: bool) -> Iterator[bytes]:
    model = predictor.model
    width = 3 if predictor.interval else len(model.predictor.coef)
    added = list(_columns(model.predictions(np.empty((0, width)), [])))
    header = [_output_name(name, added, predictor.table) for name in predictor.table.columns]
    yield csv_lines([pa.chunked_array([[name]]) for name in header + added], terminal)
    for batch, values in predictor:
        found = _columns(model.predictions(values, [])).values()
        results = [pa.chunked_array([c], pa.string() if c.dtype == object else None) for c in found]
        yield csv_lines([*batch.cells.columns, *results], terminal)


def _columns(found: Predictions) -> dict[str, NDArray[Any]]:
    more = {"lower": found.lower, "upper": found.upper, "class": found.classes}
    if found.prediction is found.classes:
        more = {f"probability_{name}": p for name, p in (found.probabilities or {}).items()}
    return {"prediction": found.prediction} | {name: c for name, c in more.items() if c is not None}


def _output_name(name: str, added: list[str], table: Table) -> str:
    """Return an input column's name in the output, which changes if an added column has it."""
    if name.casefold() not in map(str.casefold, added):
        return name
    free = f"{name}_input"
    while table.has(free):
        free += "_"
    say(f"The input's column {name!r} is written as {free!r}.")
    return free


def run_show(model: str, form: str) -> None:
    show_summary(load(model).summary(), form)


def show_summary(summary: Summary, form: str) -> None:
    """Print a summary. A form that is meant for a file is in UTF-8, whatever the terminal has."""
    if form == "text":
        show(summary)
    elif form == "csv":
        for note in summary.notes:
            say(note)
        write_out(as_csv(summary, sys.stdout.isatty()).encode())
    else:
        write_out((summary.to_latex() if form == "latex" else summary.to_markdown()).encode())
