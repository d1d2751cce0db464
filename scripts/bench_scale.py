"""Time, passes and peak memory of the fit command on a folder of Parquet, by size and by ranks.

python scripts/bench_scale.py

It writes 3.3 GB to the temporary folder, and needs Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

COLUMNS, FILE_ROWS = 50, 400_000
OTHER_PASSES = 5  # to type, count levels, find ranges, factorise, and for the statistics


def write_file(folder: Path, number: int) -> None:
    rng = np.random.default_rng(number)
    X = rng.standard_normal((COLUMNS, FILE_ROWS))
    y = np.arange(1.0, COLUMNS + 1) @ X + rng.standard_normal(FILE_ROWS)
    columns = {f"x{j}": column for j, column in enumerate(X)} | {"y": y}
    parquet.write_table(pa.table(columns), folder / f"{number:02}.parquet", use_dictionary=False)


def measure(folder: Path, ranks: int) -> None:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)] * (ranks > 1)
    fit = ["-m", "torch_linreg", "fit", str(folder), "--target", "y", "--json"]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([sys.executable, *launcher, *fit], stdout=output)
        _, _, usage = os.wait4(process.pid, 0)
        output.seek(0)
        report = json.load(output)
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
    print(
        f"| {report['rows_used']:,} | {size:.2f} | {ranks} | {time.perf_counter() - start:.0f} "
        f"| {report['steps'] + OTHER_PASSES} | {usage.ru_maxrss * 1024 / 1e9:.2f} |",
        flush=True,
    )


def main() -> None:
    print(
        "| Rows | GB | Ranks | Seconds | Passes | Peak GB in one process |\n" + "| --- " * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        for files in (range(2), range(2, 20)):
            for number in files:
                write_file(Path(name), number)
            for ranks in (1, 2):
                measure(Path(name), ranks)


if __name__ == "__main__":
    main()
