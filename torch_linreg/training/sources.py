"""The sources of `train`'s batches: arrays, a Dataset, or anything that gives whole batches.

`checked_data` tells them apart, and each is then read through the `BatchSource` protocol.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from ..errors import InputError
from ..support.compat import tree_leaves
from ..support.devices import current_mode, in_its_own_mode
from ..support.ranks import Ranks
from ..support.tensors import Batch, column_names, paired_rows, require_finite
from .feeding import Feed, Pair, as_pair, is_number
from .fingerprints import Fingerprint, fingerprint_of, length_of
from .scoring import LONE_ROW
from .state import random_state, set_random_state

GATHERED = 2**17  # numbers of X that are gathered at a time


class BatchSource(Protocol):
    """A source gives one rank's batches. Ranks take equally many steps, with None for no rows."""

    first: Pair | None  # a batch as it was given, unless this rank has none
    batch_size: int  # as far as that batch shows
    steps: int | None  # in an epoch, if that is known

    @property
    def state(self) -> Any:
        """Return what `resume` needs to make this epoch again."""

    def connect(self, feed: Feed, copy: bool) -> None:
        """Set the feed, before any call below. With `copy`, the model may alter a batch."""

    def avoid_a_lone_row(self) -> None:
        """See to it that no epoch ends with a batch of one row."""

    def epoch(self, number: int, skip: int) -> Iterator[Batch | None]:
        """Yield an epoch's batches, but for the first `skip`."""

    def resume(self, state: Any, number: int, skip: int) -> None:
        """Get ready for that call of `epoch`. It may draw on the random state."""

    def in_order(self) -> Iterator[Batch]:
        """Yield all this rank's rows, for scoring. It changes no later epoch."""


class CheckedData(NamedTuple):
    """This is data that has been checked as far as it can be without reading a source."""

    kind: str
    X: Any
    y: Any = None
    names: list[str] | None = None  # of X's columns

    @property
    def size(self) -> float:
        return self.X.numel() if self.kind == "arrays" else math.inf

    def fingerprint(self, device: torch.device) -> Fingerprint | None:
        """Return the fingerprint of a source. This may read it, so call it before `batches`."""
        if self.kind == "arrays":
            return None
        return fingerprint_of(self.X, self.kind == "dataset", device)

    def batches(
        self, batch_size: int | None, seed: int, device: torch.device, ranks: Ranks
    ) -> BatchSource:
        if self.kind == "arrays":
            return InMemory(self.X, self.y, batch_size, seed, ranks)
        if self.kind == "dataset":
            return FromDataset(self.X, batch_size, seed, ranks)
        return Loader(self.X, device, ranks)


def checked_data(X: Any, y: Any, batch_size: int | None, ranks: Ranks) -> CheckedData:
    """Find the kind of the data, and check it.

    An IterableDataset gives rows if there is a `batch_size`, and otherwise batches.
    """
    kind = _kind(X, y)
    ranks.require_same(**{"kinds of data": kind})
    if kind == "arrays":
        features, target = paired_rows(X, y, may_be_empty=ranks.group is not None)
        require_finite(features, "X", column_names(X))
        require_finite(target, "y", column_names(y))
        return CheckedData(kind, features, target, column_names(X))
    if kind == "dataset" or batch_size is None:
        return CheckedData(kind, X)
    if not isinstance(X, IterableDataset):
        raise InputError(
            f"A {type(X).__name__} is taken to give whole batches, so batch_size has no use. Leave "
            "it out. If it holds single rows, wrap it in a DataLoader with that batch_size."
        )
    return CheckedData(kind, DataLoader(X, math.ceil(batch_size / ranks.size)))


def _kind(X: Any, y: Any) -> str:
    if y is not None and isinstance(X, Dataset | DataLoader | Iterator):
        raise InputError(f"A {type(X).__name__} gives its own targets. Leave y out.")
    if y is not None and isinstance(X, Mapping):
        raise InputError("X is a dict, and not one array. Pass it in a list of batches: [(X, y)].")
    if y is not None:
        return "arrays"
    if isinstance(X, Iterator) and not inspect.isfunction(type(X).__iter__):
        raise InputError(
            f"A {type(X).__name__} can be read only once, but every epoch reads the data afresh. "
            "Pass a list of its batches, or an object whose __iter__ makes a new one."
        )
    gives_rows = isinstance(X, Dataset) or not isinstance(X, Iterable)
    if gives_rows and isinstance(X, Sized) and not isinstance(X, IterableDataset):
        return "dataset"
    if not isinstance(X, Iterable) or isinstance(X, str | Mapping) or hasattr(X, "__array__"):
        raise InputError(
            f"There is no y for this {type(X).__name__}. Pass X and y, a Dataset with a length, or "
            "a source of (X, y) batches such as a DataLoader."
        )
    return "batches"


def as_x_and_y(data: Any) -> tuple[Any, Any]:
    """Return (X, y) as it is, and (source, None) for a source, which a list of two batches is."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return data, None
    last = data[1]
    is_batch = isinstance(last, tuple | list) and len(last) == 2 and not is_number(last[1])
    return (data, None) if is_batch else (data[0], last)


# Rows that can be fetched by number


class Indexed(ABC):
    """Each row comes once per epoch: all together, or in minibatches shuffled afresh each epoch.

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
        """Join a last batch of one row to the batch before."""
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
    """This source holds arrays, which are moved to the device whole."""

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
        """Yield the rows in this order. Small batches are gathered together, in fewer calls.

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
    """This source fetches, stacks and moves the rows of a Dataset a batch at a time."""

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


# Batches that come ready made


class Loader:
    """This source reads a DataLoader, or anything else that can be iterated afresh, once an epoch.

    `first` is a look at the start of the first reading.
    """

    def __init__(self, source: Any, device: torch.device, ranks: Ranks) -> None:
        self.source = source
        self.device = device
        self.ranks = ranks
        batch_sampler = getattr(source, "batch_sampler", None)
        samplers = getattr(source, "sampler", None), getattr(batch_sampler, "sampler", None)
        self.components = source, batch_sampler, *samplers
        lengths: list[Any] = ranks.gather(length_of(source))
        self.steps: int | None = None if None in lengths else max(lengths)
        self.start_epochs = [
            (h, h.epoch) for h in self.components if isinstance(h, DistributedSampler)
        ]
        self.stacks = _stacks_rows(source)
        self._began: dict[str, Any] | None = None  # the random state as this epoch began
        self._open: Iterator[Pair] | None = None  # a reading that has been started
        self.first = self._begin(0, skip=0)
        self.batch_size = len(tree_leaves(self.first[1])[0]) if self.first else 1
        if all(ranks.gather(self.first is None)):
            raise InputError("The source gave no batches. Pass at least one row with a target.")

    def connect(self, feed: Feed, copy: bool) -> None:
        self.feed = partial(feed, copy=not self.stacks)

    def avoid_a_lone_row(self) -> None:
        """Raise the error now, and not at the end of an epoch. The loader chooses its batches."""
        source = self.source
        if isinstance(source, DataLoader) and source.batch_size and not source.drop_last:
            rows = length_of(source.sampler) or 0
            if rows % source.batch_size == 1:
                raise InputError(LONE_ROW)

    @property
    def state(self) -> dict[str, Any]:
        return self._began or self._random_state(under_way=False)

    def epoch(self, number: int, skip: int) -> Iterator[Batch | None]:
        if self._open is None:
            self._begin(number, skip)
        pairs = self._open or iter(())
        self._open = None
        while True:
            pair = next(pairs, None)
            if not any(self.ranks.gather(pair is not None)):
                break
            yield None if pair is None else self.feed(*pair)
        self._began = None

    def resume(self, state: dict[str, Any], number: int, skip: int) -> None:
        """Read the epoch again from its start, on the random numbers that it had then."""
        self._began = None
        self._open = None
        self._set_random_state(state)
        if state["under way"]:
            self._begin(number, skip)

    def rewind(self) -> None:
        """Undo the look at the first batch, since another loader may share a generator."""
        self.resume(self.state | {"under way": False}, 0, skip=0)

    def reset_samplers(self) -> None:
        """Put back their epochs as they were given, so that the same call is the same run."""
        for sampler, start in self.start_epochs:
            sampler.set_epoch(start)

    def in_order(self) -> Iterator[Batch]:
        self._open = None
        before = self._random_state(under_way=False)
        for pair in self._read():
            yield self.feed(*pair)
        self._set_random_state(before)

    def _begin(self, number: int, skip: int) -> Pair | None:
        """Start an epoch, and read at least one batch of it: that is when a loader shuffles."""
        self._began = self._random_state(under_way=True)
        for sampler, start in self.start_epochs:
            sampler.set_epoch(start + number)
        pairs = self._read()
        head = list(islice(pairs, 1))
        self.reset_samplers()
        self._open = chain(head, pairs)
        deque(islice(self._open, skip), maxlen=0)  # read and drop the batches to skip
        return next(iter(head), None)

    def _read(self) -> Iterator[Pair]:
        mode = current_mode()
        batches = (
            _without_stacking(self.source) if self.stacks else in_its_own_mode(self.source, mode)
        )
        return map(as_pair, batches)

    @property
    def _generators(self) -> list[torch.Generator]:
        found = (getattr(component, "generator", None) for component in self.components)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _random_state(self, under_way: bool) -> dict[str, Any]:
        own = [generator.get_state() for generator in self._generators]
        return {"under way": under_way, "global": random_state(self.device), "own": own}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        set_random_state(state["global"], self.device)
        for generator, own in zip(self._generators, state["own"], strict=False):
            generator.set_state(own)


def _stacks_rows(source: Any) -> bool:
    """Tell whether the source is a DataLoader that stacks rows in the default way.

    Then each batch is new memory, and no generator is left waiting inside a `no_grad`.
    """
    usual = type(source) is DataLoader and source.collate_fn is default_collate
    return usual and not isinstance(source.dataset, IterableDataset)


def _without_stacking(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a loader of the same batches from the same draws, but quicker if it can be.

    A TensorDataset can give a batch without stacking its rows.
    """
    rows = loader.dataset
    numbers = loader.batch_sampler
    if type(rows) is not TensorDataset or numbers is None or loader.num_workers:
        return loader
    return DataLoader(
        cast(Any, range(len(rows))),
        batch_sampler=numbers,
        collate_fn=lambda batch: rows[torch.from_numpy(np.array(batch))],
        generator=loader.generator,
    )
