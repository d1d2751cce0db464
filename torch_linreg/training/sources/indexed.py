"""Rows that can be fetched by number: arrays, and a Dataset."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from ...errors import InputError
from ...support.ranks import Ranks
from ...support.tensors import Batch
from .feeding import Feed, Pair, as_pair

GATHERED = 2**17  # numbers of X


class Indexed(ABC):
    """Every row once per epoch: all together, or in minibatches shuffled afresh each epoch.

    A batch's rows are shared among the ranks in proportion to the rows that each has.
    """

    first: Pair | None
    steps: int | None

    def __init__(self, count: int, batch_size: int | None, seed: int, ranks: Ranks) -> None:
        self.count = count
        self.rows = ranks.merge(count)
        self.ranks = ranks
        if not self.rows:
            raise InputError("The data is empty. Pass at least one row with a target.")
        self.batch_size = min(int(batch_size or self.rows), self.rows)
        self.steps = math.ceil(self.rows / self.batch_size)
        share = self.batch_size * count / self.rows
        self.edges = [round(step * share) for step in range(1, self.steps)]
        self.state = torch.Generator().manual_seed(seed).get_state()  # as this epoch began

    @abstractmethod
    def take(self, rows: range) -> Batch: ...

    @abstractmethod
    def shuffled(self, order: Tensor, skip: int) -> Iterator[Batch | None]: ...

    def avoid_a_lone_row(self) -> None:
        """It joins the batch before."""
        if self.edges and self.edges[-1] == self.count - 1:
            self.edges[-1] = self.count
        if self.edges and all(self.ranks.gather(self.edges[-1] == self.count)):
            self.steps = len(self.edges)
            self.edges.pop()

    def epoch(self, number: int, skip: int) -> Iterator[Batch | None]:
        if not self.edges:
            if not skip:
                yield self.take(range(self.count)) if self.count else None
            return
        generator = torch.Generator().set_state(self.state)
        order = torch.randperm(self.count, generator=generator, device="cpu")
        yield from self.shuffled(order, skip)
        self.state = generator.get_state()

    def resume(self, state: Tensor, number: int, skip: int) -> None:
        self.state = state

    def in_order(self, size: int = 0) -> Iterator[Batch]:
        rows = range(self.count)
        size = max(size, self.batch_size)
        return (self.take(rows[start : start + size]) for start in rows[::size])


class InMemory(Indexed):
    """Arrays, which are moved to the device whole."""

    def __init__(
        self, X: Tensor, y: Tensor, batch_size: int | None, seed: int, ranks: Ranks
    ) -> None:
        super().__init__(len(X), batch_size, seed, ranks)
        self.X = X
        self.y = y
        self.first = (X[: self.batch_size], y[: self.batch_size]) if len(X) else None

    def connect(self, feed: Feed, copy: bool) -> None:
        self.X, self.y, _ = feed(self.X, self.y)
        self.copy = copy

    def take(self, rows: range) -> Batch:
        X = self.X[rows.start : rows.stop]
        y = self.y[rows.start : rows.stop]
        return Batch(X.clone() if self.copy else X, y.clone())

    def shuffled(self, order: Tensor, skip: int) -> Iterator[Batch | None]:
        """Small batches are gathered several at a time, which takes fewer calls.

        Skipping moves no block, since a product's last bits can depend on where its rows lie.
        """
        order = order.to(self.X.device)
        edges = [0, *self.edges, self.count]
        together = max(GATHERED * len(self.edges) // max(self.X.numel(), 1), 1)
        for at in range(skip - skip % together, len(edges) - 1, together):
            block = edges[at : at + together + 1]
            rows = order[block[0] : block[-1]]
            sizes = [b - a for a, b in pairwise(block)]
            gathered = self.X.index_select(0, rows), self.y.index_select(0, rows)
            # Autograd does not take these pieces for views, so a layer may change one in place.
            pieces = (values.unsafe_split_with_sizes(sizes) for values in gathered)
            for size, X, y in islice(zip(sizes, *pieces, strict=True), max(skip - at, 0), None):
                yield Batch(X, y) if size else None


class FromDataset(Indexed):
    """Its rows are fetched, stacked and moved a batch at a time."""

    def __init__(self, dataset: Any, batch_size: int | None, seed: int, ranks: Ranks) -> None:
        super().__init__(len(dataset), batch_size, seed, ranks)
        self.dataset = dataset
        leading = torch.arange(min(self.count, self.batch_size), device="cpu")
        self.first = self._fetch(leading) if self.count else None

    def connect(self, feed: Feed, copy: bool) -> None:
        self.feed = feed

    def take(self, rows: range) -> Batch:
        return self.feed(*self._fetch(torch.arange(rows.start, rows.stop, device="cpu")))

    def shuffled(self, order: Tensor, skip: int) -> Iterator[Batch | None]:
        for rows in order.tensor_split(self.edges)[skip:]:
            yield self.feed(*self._fetch(rows)) if rows.numel() else None

    def _fetch(self, rows: Tensor) -> Pair:
        dataset = self.dataset
        if type(dataset) is TensorDataset:
            return as_pair([values[rows] for values in dataset.tensors])
        many = getattr(dataset, "__getitems__", None)
        items = many(rows.tolist()) if many else [dataset[row] for row in rows.tolist()]
        try:
            return as_pair(default_collate(items))
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"The dataset's rows cannot be stacked into a batch: {error}. Pass a DataLoader "
                "with a collate_fn that pads or converts them."
            ) from error
