"""Time reading and typing 200 MB of CSV, beside pandas.read_csv; and then encoding it as well.

python scripts/bench_reading.py [KIND ...]
"""

import csv
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from torch_linreg.tables.encode.design import build_design, encoded_whole
from torch_linreg.tables.options import ReadOptions, Recipe

ROWS, COLUMNS, BYTES, REPEATS = 100_000, 20, 200e6, 5


def tables() -> Iterator[tuple[str, str]]:
    rng = np.random.default_rng(0)
    names = [*(f"x{j}" for j in range(COLUMNS - 1)), "y"]
    exact = pd.DataFrame(rng.normal(size=(ROWS, COLUMNS)) * 1000, columns=names)
    short, gaps = exact.round(4), rng.random((ROWS, COLUMNS)) < 0.01
    levels = ["north", "south", "east, far", "west"]
    text = short.assign(**{name: rng.choice(levels, ROWS) for name in names[:3]})
    seconds = pd.to_datetime(rng.integers(0, 2 * 10**9, ROWS), unit="s")

    yield "17 digits", exact.to_csv(index=False)
    yield "4 decimals", short.to_csv(index=False)
    yield "whole", exact.astype(int).to_csv(index=False)
    yield "NA", short.mask(gaps).to_csv(index=False, na_rep="NA")
    yield "quotes", short.to_csv(index=False, quoting=csv.QUOTE_ALL)
    yield "text", text.to_csv(index=False)
    yield "all three", text.mask(gaps).to_csv(index=False, na_rep="NA", quoting=csv.QUOTE_ALL)
    yield "times", short.assign(x0=seconds).to_csv(index=False)
    many = pd.concat([short] * 11)
    yield "ids", many.assign(x0=[f"c{at:x}" for at in range(len(many))]).to_csv(index=False)


def compare(kind: str, path: Path) -> None:
    def design():
        return build_design(path, "y", Recipe(), ReadOptions())

    readers = lambda: pd.read_csv(path), design, lambda: encoded_whole(design())
    runs = [[timeit.timeit(read, number=1) for read in readers] for _ in range(REPEATS)]
    theirs, typed, encoded = np.min(runs, axis=0)
    print(f"| {kind} | {theirs:.2f} s | {typed / theirs:.2f} | {encoded / theirs:.2f} |")


def main() -> None:
    print("| Cells | pandas | Read and typed | And encoded |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for kind, content in tables():
            if kind in sys.argv[1:] or not sys.argv[1:]:
                header, lines = content.split("\n", 1)
                path.write_text(f"{header}\n{lines * round(BYTES / len(lines))}")
                compare(kind, path)


if __name__ == "__main__":
    main()
