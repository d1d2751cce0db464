"""Read a folder of files as one table, of which each rank reads its share.

Partitions, which are folders named like year=2024, each add a column.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from ...errors import InputError
from ...support.ranks import SINGLE_PROCESS, Ranks
from ...support.text import listed
from ..find.body import EmptyTable, empty_table
from ..options import ReadOptions
from ..table import FILE_ROWS, CellBatch, FileStatistics, Table, WantedColumns, match_key, tidy
from .formats import Data, read_table

COMPRESSED = (".gz", ".bz2", ".zst", ".lz4", ".br")
SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".feather", ".arrow", ".xlsx", *COMPRESSED)
NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


def open_table(
    data: Data, options: ReadOptions, wanted: WantedColumns, ranks: Ranks = SINGLE_PROCESS
) -> Table:
    """Open a file or a folder of them. Of n ranks, rank r reads every nth file from the rth."""
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path and path.is_dir():
        files, notices = _files_in(path)
        within = [file.relative_to(path) for file in files]
    elif ranks.size > 1:
        files = [data]
        notices = []
        within = [Path(path.name if path else "")]
    else:
        return read_table(data, options, wanted)
    ranks.require_same(files=list(map(str, within)))
    if len(files) < ranks.size:
        notices += [f"Only {len(files)} of {ranks.size} ranks have a file. Split the data further."]
    own = range(ranks.index, len(files), ranks.size)
    opened = dict[int, Table]()

    def tables() -> Iterator[tuple[int, Table]]:
        for number in own:
            with suppress(EmptyTable):
                if number not in opened:
                    table = read_table(files[number], options, wanted)
                    opened[number] = _with_partition_columns(table, within[number])
                yield number, opened[number]

    own_heads = [
        (n, t.columns, t.index, t.from_pandas, t.headerless) for n, t in islice(tables(), 1)
    ]
    heads = ranks.merge(own_heads)
    if not heads:
        raise empty_table(str(data))
    first, columns, index, from_pandas, headerless = min(heads)

    def alike() -> Iterator[tuple[int, Table]]:
        for number, table in tables():
            expected = Counter(map(match_key, columns))
            found = Counter(map(match_key, table.columns))
            if differing := (expected - found) + (found - expected):
                raise InputError(
                    f"{table.source} and {files[first]} disagree on columns: only one has "
                    f"{listed(sorted(map(repr, differing)))}. Give every file the same columns."
                )
            yield number, table

    def batches() -> Iterator[CellBatch]:
        for number, table in alike():
            with suppress(EmptyTable):
                yield from renumbered(number, table.batches)

    def statistics() -> list[FileStatistics]:
        found = []
        for number, table in alike():
            if not table.statistics():
                return []
            ((ranges, rows),) = table.statistics()
            found.append(FileStatistics(next(renumbered(number, iter([ranges]))), rows))
        return found

    def renumbered(number: int, found: Iterator[CellBatch]) -> Iterator[CellBatch]:
        named = iter(opened[number].find_each(list(filter(None, columns))))
        names = [name and next(named) for name in columns]
        for start, cells in found:
            yield CellBatch(number * FILE_ROWS + start, cells.select(names).rename_columns(columns))

    def reread() -> Iterator[CellBatch]:
        for number, table in opened.items():
            if table.reread:
                yield from renumbered(number, table.reread())

    def place(at: int) -> str:
        number, row = divmod(at, FILE_ROWS)
        if number not in opened:
            raise InputError()  # the rank that read this row will say where it is
        return opened[number].place(row)

    def all_notices() -> list[str]:
        named = defaultdict[str, list[str]](list)
        for number, table in opened.items():
            for notice in table.notices():
                named[notice].append(str(within[number]))
        return notices + [f"{listed(names, 3)}: {notice}" for notice, names in named.items()]

    all_parquet = all(str(file).lower().endswith((".parquet", ".pq")) for file in files)
    rereadable = all_parquet and all(table.reread for table in opened.values())
    return Table(
        str(data),
        columns,
        batches(),
        place,
        all_notices,
        lambda at: opened[at // FILE_ROWS].delimiter(0),
        lambda at: opened[at // FILE_ROWS].below(0),
        headerless=headerless,
        typed=all_parquet,
        from_pandas=from_pandas and all_parquet,
        reread=reread if rereadable else None,
        statistics=statistics if rereadable else list,
        index=index,
        ranks=ranks,
    )


def _files_in(folder: Path) -> tuple[list[Path], list[str]]:
    """Return a folder's tables in name order, and a notice on what else is there."""
    files, others = _walk(folder)
    if not files:
        raise InputError(
            f"{folder} holds no file ending in {listed(SUFFIXES)}, itself or in folders named like "
            "year=2024. Check the path."
        )
    names = [str(path.relative_to(folder)) for path in others]
    notices = [f"Not read as part of the table: {listed(names, 5)}."] if others else []
    return files, notices


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's own tables, or else those of its partitions; and the other entries."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_", "~")))
    files = [path for path in entries if path.is_file() and path.suffix.lower() in SUFFIXES]
    files = [path for path in files if path.stem.lower() not in ("readme", "license", "licence")]
    parts = [] if files else [path for path in entries if path.is_dir() and "=" in path.name[1:]]
    others = sorted(set(entries) - {*files, *parts})
    for more, rest in map(_walk, parts):
        files += more
        others += rest
    return files, others


def _with_partition_columns(table: Table, within: Path) -> Table:
    """Add a column for each key in the file's path `within` its folder, unless it has its own."""
    pairs = (part.split("=", 1) for part in within.parent.parts)
    keys = {
        tidy(unquote(name)): None if text == NULL_KEY else unquote(text) for name, text in pairs
    }
    keys = {name: text for name, text in keys.items() if not table.has(name)}
    if not keys:
        return table

    def widened(batches: Iterator[CellBatch]) -> Iterator[CellBatch]:
        for start, cells in batches:
            for name, text in keys.items():
                cells = cells.append_column(name, pa.repeat(pa.scalar(text, "string"), len(cells)))
            yield CellBatch(start, cells)

    reread = table.reread
    return replace(
        table,
        columns=[*table.columns, *keys],
        batches=widened(table.batches),
        reread=None if reread is None else lambda: widened(reread()),
        statistics=list,
    )
