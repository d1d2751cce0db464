"""Keep a table's batches for later passes: in memory while they are small, and else on disk."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from ...errors import InputError
from .table import CellBatch

MEMORY = 384 * 2**20  # bytes of cells


class Store:
    """A Parquet table is read `again`. Text is parsed once, and spilled in Arrow's format."""

    def __init__(self, again: Callable[[], Iterator[CellBatch]] | None) -> None:
        self.again = again
        self.room = MEMORY // 3 if again else MEMORY
        self.held: list[CellBatch] = []
        self.spilled: list[tuple[int, int, int]] = []  # first row, offset and length
        self.file: IO[bytes] | None = None
        self.lock = threading.Lock()

    @property
    def overflowed(self) -> bool:
        return self.room < 0

    def add(self, batch: CellBatch) -> None:
        self.held.append(batch)
        self.room -= batch.cells.nbytes
        while self.held and self.overflowed:
            oldest = self.held.pop(0)
            if not self.again:
                self._spill(oldest)

    def forgo(self, size: int) -> bool:
        """Whether so many bytes would be let go anyway. If so, none need be added."""
        if self.again and size > self.room:
            self.room -= size
        return self.overflowed

    def __iter__(self) -> Iterator[CellBatch]:
        if not self.overflowed:
            yield from self.held
        elif self.again:
            yield from self.again()
        elif self.file:
            for start, offset, length in self.spilled:
                with self.lock:
                    self.file.seek(offset)
                    content = self.file.read(length)
                yield CellBatch(start, pa.ipc.open_stream(content).read_all())

    def _spill(self, batch: CellBatch) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.cells.schema) as writer:
            writer.write_table(batch.cells)
        with spilling():
            if self.file is None:
                # It has no name, so the system reclaims it however the process ends.
                self.file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self.file.close)
            self.spilled.append((batch.start, self.file.tell(), self.file.write(sink.getvalue())))
            self.file.flush()


@contextmanager
def spilling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot spill the table to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
            "folder with room for it."
        ) from None
