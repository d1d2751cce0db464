"""Time and peak memory of a fit on a folder of Parquet, beside one reading of it by pyarrow.

python scripts/bench_scale.py

It writes 3.3 GB to the temporary folder, and needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

COLUMNS, FILE_ROWS = 50, 400_000


def write_file(folder: Path, number: int) -> None:
    rng = np.random.default_rng(number)
    X = rng.standard_normal((COLUMNS, FILE_ROWS))
    y = np.arange(1.0, COLUMNS + 1) @ X + rng.standard_normal(FILE_ROWS)
    columns = {f"x{j}": column for j, column in enumerate(X)} | {"y": y}
    parquet.write_table(pa.table(columns), folder / f"{number:02}.parquet", use_dictionary=False)


def command(folder: Path, ranks: int) -> str:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)] * (ranks > 1)
    fit = ["-m", "torch_linreg", "fit", str(folder), "--target", "y", "--json"]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([sys.executable, *launcher, *fit], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The fit failed.")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def measure(folder: Path) -> None:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    import torch_linreg as tl

    def read() -> None:
        for file in folder.iterdir():
            parquet.read_table(file)

    works = read, lambda: str(tl.fit_table(folder, "y"))
    once, fit = np.min([[timeit.timeit(work, number=1) for work in works] for _ in range(4)], 0)
    print(f"{once:.2f} s | {fit:.2f} s, {fit / once:.1f}×")


def main() -> None:
    heads = ["Rows", "GB", "pyarrow", "`fit_table`", "Command", "On two ranks"]
    print(f"| {' | '.join(heads)} |\n" + "| --- " * len(heads) + "|")
    with tempfile.TemporaryDirectory() as name:
        for files in (range(4), range(4, 20)):
            for number in files:
                write_file(folder := Path(name), number)
            size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
            inside = subprocess.check_output([sys.executable, __file__, name], text=True).strip()
            commands = " | ".join(command(folder, ranks) for ranks in (1, 2))
            print(
                f"| {files.stop * FILE_ROWS:,} | {size:.2f} | {inside} | {commands} |", flush=True
            )


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
