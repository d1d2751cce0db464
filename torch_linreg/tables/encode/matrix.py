"""A design's rows as X, y and weights."""

import tempfile
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from ...support.parallel import in_parallel
from ...support.tensors import Floats
from ..read.store import spilling
from .design import Design
from .features import Numeric, encode
from .splits import ValueBatch

TermBatch: TypeAlias = tuple[Floats, Floats, Floats]

BATCH = 2**22  # numbers encoded at a time


def encoded(design: Design, whole: ValueBatch) -> Iterator[tuple[Floats, ValueBatch]]:
    """X with the values that it was made from, a bounded number of rows at a time."""
    size = max(BATCH // (len(design.terms) or 1), 256)
    blank = np.empty if all(isinstance(f, Numeric) for f in design.features) else np.zeros
    for start in range(0, len(whole.y), size):
        part = whole.at(slice(start, start + size))
        X = blank((len(part.y), len(design.terms)), order="F")
        encode(design.features, part.numbers, part.labels, X)
        yield X, part


def encoded_batches(design: Design) -> Iterator[TermBatch]:
    """This rank's training rows."""
    for split in design.splits:
        for X, part in encoded(design, split.training):
            yield X, part.y, part.weights


def encoded_whole(design: Design) -> TermBatch:
    """This rank's training rows at once: mapped from a nameless file if they are large."""
    _ = design.tally  # which refuses too few rows
    if design.streamed:
        with spilling(), tempfile.TemporaryFile() as file:
            rest = []
            for X, y, weights in encoded_batches(design):
                file.write(X.tobytes())
                rest.append((y.copy(), weights.copy()))
            file.flush()
            flat = np.memmap(file, np.float64, "r") if rest else np.empty(0)
        X = flat.reshape(-1, len(design.terms))
    else:
        batches = [split.training for split in design.splits]
        X = np.zeros((sum(len(batch.y) for batch in batches), len(design.terms)), order="F")
        places = np.split(X, np.cumsum([len(batch.y) for batch in batches], dtype=int)[:-1])

        def fill(at: int) -> None:
            encode(design.features, batches[at].numbers, batches[at].labels, places[at])

        list(in_parallel(fill, range(len(batches))))
        rest = [(batch.y, batch.weights) for batch in batches]
    y, weights = np.concatenate([np.empty((2, 0)), *rest], axis=1)
    return X, y, weights
