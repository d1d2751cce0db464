"""Which files of a folder are its table, and the columns that folders like year=2024 add."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from ...errors import InputError
from ...support.text import listed
from .table import CellBatch, Table, tidy

PACKED = (".gz", ".bz2", ".zst", ".lz4", ".br")
SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".feather", ".arrow", ".xlsx", *PACKED)
NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


def files_in(folder: Path) -> tuple[list[Path], list[str]]:
    """In name order, with a notice on what else is there."""
    files, others = _walk(folder)
    if not files:
        raise InputError(
            f"{folder} holds no file ending in {listed(SUFFIXES)}, itself or in folders named like "
            "year=2024. Check the path."
        )
    names = [str(path.relative_to(folder)) for path in others]
    return files, [f"Not read as part of the table: {listed(names, 5)}."] * bool(others)


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's own tables, or if it has none, those of its partitions; and the other entries."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_", "~")))
    files = [path for path in entries if path.is_file() and path.suffix.lower() in SUFFIXES]
    files = [path for path in files if path.stem.lower() not in ("readme", "license", "licence")]
    parts = [] if files else [path for path in entries if path.is_dir() and "=" in path.name[1:]]
    others = sorted(set(entries) - {*files, *parts})
    for more, rest in map(_walk, parts):
        files += more
        others += rest
    return files, others


def with_keys(table: Table, within: Path) -> Table:
    """With a column for each key in the file's path `within` its folder, unless it has its own."""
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

    again = table.again
    return replace(
        table,
        columns=[*table.columns, *keys],
        batches=widened(table.batches),
        again=None if again is None else lambda: widened(again()),
        outlines=list,
    )
