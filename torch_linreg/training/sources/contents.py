"""What tells one source's rows from another's: a reading under fixed seeds, and what it holds."""

import copy
import hashlib
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ...support.compat import tree_leaves, tree_map_only
from ...support.devices import current_mode, in_its_own_mode
from ..randomness import seeded
from .inventory import Inventory

MOST_ITEMS = 1024  # rows of a Dataset, or batches of another source, in one reading
MOST_NUMBERS = 2**22  # in those items
FEW_ITEMS = 8  # two readings of fewer could be shuffled alike by chance
LEAST_READINGS = 4  # of so few, after the first
ODDS = 10**6  # against all of those being shuffled alike


class Contents(NamedTuple):
    digests: dict[str, str]  # only of what is the same each time that it is found
    first: Any  # the first item of a reading under fixed seeds, or None if there was none


class SourceSample(NamedTuple):
    """The start of one reading."""

    digests: dict[str, str]
    items: int
    is_whole: bool


def are_same_rows(saved: Mapping[str, str], asked: Mapping[str, str]) -> bool:
    """One may lack a digest that the other has, as of a cache that has since been filled."""
    return all(saved[key] == asked[key] for key in saved.keys() & asked.keys())


def contents_of(source: Any, by_row: bool, device: torch.device) -> Contents:
    """A source that runs the user's code is read as well, and no generator is left moved."""
    before = Inventory(source)
    length = {"length": str(length_of(source))}
    if before.has_a_stream and not by_row:
        return Contents(before.digests() | length, first=None)
    items = _rows_of(source) if by_row else _apart(source)

    def read() -> SourceSample:
        with _fixed_seeds(before.generators, device):
            return _sample(in_its_own_mode(items, current_mode()))

    with _fixed_seeds(before.generators, device):
        start = None if by_row else next(in_its_own_mode(items, current_mode()), None)
        first = _detached(start)
    if before.is_plain:
        return Contents(before.digests() | length | {"known by": "its values"}, first)

    sample = read()
    held = before.digests()
    found = sample.digests
    for _ in range(_further_readings(sample)):
        held = dict(held.items() & Inventory(source).digests().items())
        found = dict(found.items() & read().digests.items())

    shown = []  # kinds of held value that the reading has shown the effect of
    if "rows" in found:
        shown.append("folders")
        if not before.generators and (sample.is_whole or length_of(source) is not None):
            shown.append("settings")
    held = {key: digest for key, digest in held.items() if key.partition(" ")[0] not in shown}
    manner = "a reading" if "rows" in found else "what it holds"
    return Contents(held | found | length | {"known by": manner}, first)


def _further_readings(sample: SourceSample) -> int:
    """Return enough that a shuffle is unlikely to give the same order in all of them."""
    if not sample.is_whole or sample.items >= FEW_ITEMS:
        return 1
    if sample.items < 2:
        return LEAST_READINGS
    return max(math.ceil(math.log(ODDS, math.factorial(sample.items))), LEAST_READINGS)


def _sample(items: Iterator[Any]) -> SourceSample:
    """If the rows are random, their targets may not be, or only their order may."""
    rows = hashlib.sha256()
    targets = hashlib.sha256()
    in_any_order = count = numbers = 0
    for item in islice(items, MOST_ITEMS):
        parts = item if isinstance(item, tuple | list) and item else [item]
        for part in parts:
            inventory = Inventory([part])
            values = [v for k, v in inventory.digests().items() if k.startswith("arrays")]
            rows.update(digest := " ".join(values).encode())
            numbers += inventory.numbers
        targets.update(digest)
        leaves = tree_leaves(item)
        scalars = np.array([leaf for leaf in leaves if isinstance(leaf, Real)], np.float64)
        in_any_order += sum(map(_sum_of_bits, [scalars, *leaves]))
        count += 1
        if numbers >= MOST_NUMBERS:
            break
    digests = {"rows": rows.hexdigest(), "targets": targets.hexdigest()}
    is_whole = count < MOST_ITEMS and numbers < MOST_NUMBERS
    if is_whole:
        digests["numbers"] = f"{in_any_order % 2**64:x}"
    return SourceSample(digests, count, is_whole)


def _sum_of_bits(leaf: Any) -> int:
    """Of each number's scrambled bits, which unlike their sum does not depend on their order."""
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
        leaf = leaf.detach().real.cpu().double().numpy()
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
        return 0
    bits = np.array(leaf, np.float64).reshape(-1).view(np.uint64)
    bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return int((bits ^ (bits >> 32)).sum())


def _rows_of(dataset: Any) -> Iterable[Any]:
    """Every row, in an order whose start is spread over them all."""
    count = len(dataset)
    stride = max(round(count * 0.618), 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    order = [at * stride % count for at in range(min(count, MOST_ITEMS))]
    return DataLoader(dataset, sampler=order, collate_fn=itemgetter(0))


def _apart(source: Iterable[Any]) -> Iterable[Any]:
    """A loader is read with at most one worker of its own, so that their number may change."""
    if not isinstance(source, DataLoader) or not source.num_workers:
        return source
    loader = copy.copy(source)
    vars(loader).update(num_workers=1, persistent_workers=False)
    return loader


def _detached(item: Any) -> Any:
    """A copy, since a source may use its arrays again."""
    item = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), item)
    return tree_map_only(np.ndarray, np.copy, item)


@contextmanager
def _fixed_seeds(own: list[Any], device: torch.device) -> Iterator[None]:
    """Seed the global generators and a source's own, and then put them back as they were."""
    with seeded(0, device), ExitStack() as stack:
        for generator in chain([random, np.random], own):
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(0).state
            elif generator is random or isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
                generator.seed(0)
            else:
                stack.callback(generator.set_state, generator.get_state(legacy=False))
                generator.seed(0)
        yield


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # a DataLoader has a length only if its dataset does
        return None
