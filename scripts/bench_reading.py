"""Time reading, typing and encoding a 200 MB CSV of numbers, beside pandas.read_csv.

python scripts/bench_reading.py
"""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

from torch_linreg.tables.encode.design import build_design
from torch_linreg.tables.encode.matrix import encoded_whole
from torch_linreg.tables.options import ReadOptions, Recipe

COLUMNS, BYTES = 20, 200e6


def compare(label: str, values: np.ndarray, style: str, path: Path) -> None:
    lines = "".join(",".join(style % value for value in row) + "\n" for row in values)
    header = ",".join([*(f"x{j}" for j in range(COLUMNS - 1)), "y"])
    path.write_text(header + "\n" + lines * round(BYTES / len(lines)))
    readers = (
        lambda: encoded_whole(build_design(path, "y", Recipe(), ReadOptions())),
        lambda: pd.read_csv(path),
    )
    ours, theirs = (min(timeit.repeat(read, number=1, repeat=3)) for read in readers)
    print(f"| {label} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |")


def main() -> None:
    values = np.random.default_rng(0).normal(size=(50_000, COLUMNS)) * 1000
    print("| Numbers | torch_linreg | pandas | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for label, style in {"17 digits": "%.17g", "4 decimals": "%.4f", "whole": "%d"}.items():
            compare(label, values, style, Path(folder) / "numbers.csv")


if __name__ == "__main__":
    main()
