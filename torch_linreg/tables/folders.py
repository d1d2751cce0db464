"""A folder of files as one table, of which each rank reads its share."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import InputError, listed
from ..ranks import ALONE, Ranks
from .reading import Data, read_table
from .table import FILE_ROWS, Batch, ReadOptions, Table, fold

SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".parquet", ".pq", ".xlsx")


def open_table(data: Data, options: ReadOptions, ranks: Ranks = ALONE, **keep: bool) -> Table:
    """`read_table`, and also for a folder or several ranks. Rank r reads every file r of n."""
    is_path = isinstance(data, str | os.PathLike)
    is_folder = is_path and Path(data).expanduser().is_dir()
    if not is_folder and ranks.size == 1:
        return read_table(data, options, **keep)
    files, notices = _files(Path(data).expanduser()) if is_folder else ([data], [])
    own = range(ranks.index, len(files), ranks.size)
    opened = {number: read_table(files[number], options, **keep) for number in own[:1]}
    heads = [(t.columns, t.semicolons, t.again is not None) for t in opened.values()]
    columns, semicolons, _ = ranks.gather(heads)[0][0]

    def batches() -> Iterator[Batch]:
        for number in own:
            if number not in opened:
                opened[number] = read_table(files[number], options, **keep)
            table = opened[number]
            if differing := set(map(fold, columns)) ^ set(map(fold, table.columns)):
                raise InputError(
                    f"{table.source} and {files[0]} disagree on columns: only one has "
                    f"{listed(sorted(map(repr, differing)))}. Give every file the same columns."
                )
            yield from renumbered(number, table.batches)

    def renumbered(number: int, found: Iterator[Batch]) -> Iterator[Batch]:
        names = [name and opened[number].find(name) for name in columns]
        for start, cells in found:
            yield Batch(number * FILE_ROWS + start, cells.select(names).rename_columns(columns))

    def again() -> Iterator[Batch]:
        for number in own:
            if read_again := opened[number].again:
                yield from renumbered(number, read_again())

    def place(index: int) -> str:
        number, row = divmod(index, FILE_ROWS)
        if number not in opened:
            raise InputError()  # the rank that read this row will say where it is
        return opened[number].place(row)

    all_parquet = all(str(file).lower().endswith((".parquet", ".pq")) for file in files)
    table = Table(str(data), columns, batches(), place, notices, semicolons, may_have_totals=False)
    return replace(table, again=again if all_parquet and all(h[2] for h in heads) else None)


def _files(folder: Path) -> tuple[list[Data], list[str]]:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_", "~")))
    files = [path for path in entries if path.is_file() and path.suffix.lower() in SUFFIXES]
    if not files:
        raise InputError(f"{folder} holds no file ending in {listed(SUFFIXES)}. Check the path.")
    others = [path.name for path in entries if path not in set(files)]
    return files, [f"Not read, as they are not tables: {listed(others, 5)}."] * bool(others)
