"""A folder of files as one table, of which each rank reads its share."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ...errors import InputError
from ...support.ranks import ALONE, Ranks
from ...support.text import listed
from ..options import ReadOptions
from .body import EmptyTable, empty_table
from .formats import Data, read_table
from .partitions import files_in, with_keys
from .table import FILE_ROWS, CellBatch, Outline, Table, fold
from .wanted import Wanted


def open_table(data: Data, options: ReadOptions, wanted: Wanted, ranks: Ranks = ALONE) -> Table:
    """`read_table`, and also for a folder or several ranks. Rank r reads every file r of n."""
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path and path.is_dir():
        files, notices = files_in(path)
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
                    opened[number] = with_keys(table, within[number])
                yield number, opened[number]

    own_heads = [(n, t.columns, t.index, t.from_pandas, t.by_place) for n, t in islice(tables(), 1)]
    heads = ranks.merge(own_heads)
    if not heads:
        raise empty_table(str(data))
    first, columns, index, from_pandas, by_place = min(heads)

    def alike() -> Iterator[tuple[int, Table]]:
        for number, table in tables():
            expected = Counter(map(fold, columns))
            found = Counter(map(fold, table.columns))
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

    def outlines() -> list[Outline]:
        found = []
        for number, table in alike():
            if not table.outlines():
                return []
            ((ranges, rows),) = table.outlines()
            found.append(Outline(next(renumbered(number, iter([ranges]))), rows))
        return found

    def renumbered(number: int, found: Iterator[CellBatch]) -> Iterator[CellBatch]:
        named = iter(opened[number].find_each(list(filter(None, columns))))
        names = [name and next(named) for name in columns]
        for start, cells in found:
            yield CellBatch(number * FILE_ROWS + start, cells.select(names).rename_columns(columns))

    def again() -> Iterator[CellBatch]:
        for number, table in opened.items():
            if table.again:
                yield from renumbered(number, table.again())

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
    rereadable = all_parquet and all(table.again for table in opened.values())
    return Table(
        str(data),
        columns,
        batches(),
        place,
        all_notices,
        lambda at: opened[at // FILE_ROWS].delimiter(0),
        lambda at: opened[at // FILE_ROWS].below(0),
        by_place=by_place,
        typed=all_parquet,
        from_pandas=from_pandas and all_parquet,
        again=again if rereadable else None,
        outlines=outlines if rereadable else list,
        index=index,
        ranks=ranks,
    )
