"""Batches that come ready made: from a DataLoader, or anything else that can be iterated afresh."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from ...errors import InputError
from ...support.compat import tree_leaves
from ...support.devices import current_mode, in_its_own_mode
from ...support.ranks import Ranks
from ...support.tensors import Batch
from ..randomness import random_state, set_random_state
from ..refusals import LONE_ROW
from .contents import length_of
from .feeding import Feed, Pair, as_pair


class Loader:
    """The source is read once per epoch. `first` is a look at the start of the first reading."""

    def __init__(self, source: Any, device: torch.device, ranks: Ranks) -> None:
        self.source = source
        self.device = device
        self.ranks = ranks
        batch_sampler = getattr(source, "batch_sampler", None)
        samplers = getattr(source, "sampler", None), getattr(batch_sampler, "sampler", None)
        self.holders = source, batch_sampler, *samplers
        lengths: list[Any] = ranks.gather(length_of(source))
        self.steps: int | None = None if None in lengths else max(lengths)
        self.counters = [(h, h.epoch) for h in self.holders if isinstance(h, DistributedSampler)]
        self.stacks = _stacks_rows(source)
        self._began: dict[str, Any] | None = None
        self._open: Iterator[Pair] | None = None
        self.first = self._begin(0, skip=0)
        self.batch_size = len(tree_leaves(self.first[1])[0]) if self.first else 1
        if all(ranks.gather(self.first is None)):
            raise InputError("The source gave no batches. Pass at least one row with a target.")

    def connect(self, feed: Feed, copy: bool) -> None:
        self.feed = partial(feed, copy=not self.stacks)

    def avoid_a_lone_row(self) -> None:
        """Its batches are the loader's to choose. This only brings the error forward."""
        source = self.source
        if isinstance(source, DataLoader) and source.batch_size and not source.drop_last:
            rows = length_of(source.sampler) or 0
            if rows % source.batch_size == 1:
                raise InputError(LONE_ROW)

    @property
    def state(self) -> dict[str, Any]:
        return self._began or self._draws(under_way=False)

    def epoch(self, number: int, skip: int) -> Iterator[Batch | None]:
        if self._open is None:
            self._begin(number, skip)
        pairs = self._open or iter(())
        self._open = None
        while any(self.ranks.gather((pair := next(pairs, None)) is not None)):
            yield pair and self.feed(*pair)
        self._began = None

    def resume(self, state: dict[str, Any], number: int, skip: int) -> None:
        """The epoch is read again from its start, on the random numbers that it had then."""
        self._began = self._open = None
        self._set_draws(state)
        if state["under way"]:
            self._begin(number, skip)

    def rewind(self) -> None:
        """Undo the look at the first batch, since another loader may share a generator."""
        self.resume(self.state | {"under way": False}, 0, skip=0)

    def reset_samplers(self) -> None:
        """Put back their epochs as they were given, so that the same call is the same run."""
        for sampler, start in self.counters:
            sampler.set_epoch(start)

    def in_order(self) -> Iterator[Batch]:
        self._open = None
        before = self._draws(under_way=False)
        for pair in self._read():
            yield self.feed(*pair)
        self._set_draws(before)

    def _begin(self, number: int, skip: int) -> Pair | None:
        """Start an epoch, and read at least one batch of it: that is when a loader shuffles."""
        self._began = self._draws(under_way=True)
        for sampler, start in self.counters:
            sampler.set_epoch(start + number)
        pairs = self._read()
        head = list(islice(pairs, 1))
        self.reset_samplers()
        self._open = chain(head, pairs)
        deque(islice(self._open, skip), maxlen=0)
        return next(iter(head), None)

    def _read(self) -> Iterator[Pair]:
        mode = current_mode()
        batches = _quickest(self.source) if self.stacks else in_its_own_mode(self.source, mode)
        return map(as_pair, batches)

    @property
    def _generators(self) -> list[torch.Generator]:
        found = (getattr(holder, "generator", None) for holder in self.holders)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _draws(self, under_way: bool) -> dict[str, Any]:
        own = [generator.get_state() for generator in self._generators]
        return {"under way": under_way, "global": random_state(self.device), "own": own}

    def _set_draws(self, state: dict[str, Any]) -> None:
        set_random_state(state["global"], self.device)
        for generator, own in zip(self._generators, state["own"], strict=False):
            generator.set_state(own)


def _stacks_rows(source: Any) -> bool:
    """Then each batch is new memory, and no generator is left waiting inside a `no_grad`."""
    usual = type(source) is DataLoader and source.collate_fn is default_collate
    return usual and not isinstance(source.dataset, IterableDataset)


def _quickest(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The same batches from the same draws. A TensorDataset can give one without stacking rows."""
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
