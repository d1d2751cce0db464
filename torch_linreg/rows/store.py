"""A copy of a source's rows in their own type, for a fit that reads them many times.

They stay on their GPU while they fit there, then go to the host, and then to a file. The file has
no name, so the system reclaims it however the process ends.
"""

import io
import mmap
import tempfile
import weakref
from typing import IO

import torch
from torch import Tensor

from ..support.devices import Device, free_memory
from ..support.files import spilling
from ..support.limits import LIMITS
from ..support.tensors import Progress
from .arrays import Arrays, device_for
from .units import Schema

WRITTEN = 2**22  # numbers at a time
GPU_SHARE = 1 / 3  # of its free memory: joining the batches takes as much again


class Store:
    """Batches are added one by one, and come back as one set of arrays."""

    schema: Schema
    room = 0.0  # bytes that the GPU may still take

    def __init__(self) -> None:
        self.count = 0
        self.on_gpu: list[Tensor] = []
        self.sink: IO[bytes] = io.BytesIO()
        self.y: list[Tensor] = []
        self.weights: list[tuple[Tensor | None, float]] = []  # with their units

    def add(self, batch: Arrays) -> None:
        """Copy the batch, since its source may reuse its arrays."""
        X = batch.X
        if not self.count:
            self.schema = batch.schema
            self.room = GPU_SHARE * free_memory(X.device) if X.is_cuda else 0.0
        schema = self.schema.merge(batch.schema)
        waiting = []
        if schema.dtype != self.schema.dtype and self.sink.tell():  # a wider type has come
            waiting.append(self._written())
            self.sink = io.BytesIO()
        self.schema = schema
        self.room = self.room - X.nbytes if X.is_cuda else -1.0
        if self.room >= 0:
            self.on_gpu.append(X.clone())
        else:
            self._write([*waiting, *self.on_gpu, X])
            self.on_gpu = []
        self.count += len(X)
        self.y.append(batch.y.clone())
        self.weights.append((batch.weights, batch.weight_unit))

    def arrays(self, device: Device, progress: Progress | None) -> Arrays | None:
        if not self.count:
            return None
        schema = self.schema
        if self.on_gpu:
            X = torch.cat([part.to(schema.dtype) for part in self.on_gpu])
            self.on_gpu = []
        else:
            X = self._written()
        y_types = {part.dtype for part in self.y}
        y_type = y_types.pop() if len(y_types) == 1 else torch.float64  # cat would round integers
        y = torch.cat([part.to(X.device, y_type) for part in self.y])
        unit = max(unit for _, unit in self.weights)
        weights = self._weights_in(unit, X.device) if schema.weighted else None
        chosen = device_for(device, schema.home, self.count, schema.columns)
        return Arrays(X, y, weights, unit, schema, chosen, progress, may_change=False)

    def _weights_in(self, unit: float, device: torch.device) -> Tensor:
        """Join the weights. The rows of a batch that had none weigh 1."""
        parts = []
        for y, (weights, own_unit) in zip(self.y, self.weights, strict=True):
            if weights is None:
                weights = torch.ones(len(y), dtype=torch.float64, device=device)
            parts.append(weights.to(device) * (own_unit / unit))
        return torch.cat(parts)

    def _write(self, parts: list[Tensor]) -> None:
        rows = WRITTEN // (self.schema.columns + 1) + 1
        with spilling():
            for piece in (piece for part in parts for piece in part.split(rows)):
                if isinstance(self.sink, io.BytesIO) and self.sink.tell() > LIMITS.kept_bytes:
                    held = self.sink.getbuffer()
                    self.sink = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self.sink.close)
                    self.sink.write(held)
                values = piece.cpu().to(self.schema.dtype).contiguous()
                self.sink.write(values.flatten().view(torch.uint8).numpy().data)
            self.sink.flush()

    def _written(self) -> Tensor:
        """Return a view of the rows that have been written."""
        shape = self.count, self.schema.columns
        if not self.sink.tell():
            return torch.empty(shape, dtype=self.schema.dtype)
        held = (
            self.sink.getbuffer()
            if isinstance(self.sink, io.BytesIO)
            else mmap.mmap(self.sink.fileno(), 0)
        )
        return torch.frombuffer(held, dtype=self.schema.dtype).view(shape)
