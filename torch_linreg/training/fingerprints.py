"""Tell one source's rows from another's, so that a checkpoint is resumed on the same data.

A fingerprint has digests of two things: the start of a reading under fixed seeds, and the values
that the source holds. It keeps only those that are the same each time that they are found.
"""

import copy
import hashlib
import io
import math
import multiprocessing.queues
import numbers
import os
import queue
import random
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from numbers import Real
from operator import itemgetter
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..support.compat import tree_leaves, tree_map_only
from ..support.devices import current_mode, in_its_own_mode
from ..support.files import checksum
from ..support.references import captured_by
from .state import seeded

MOST_ITEMS = 1024  # rows of a Dataset, or batches of another source, in one reading
MOST_NUMBERS = 2**22  # in those items
FEW_ITEMS = 8  # two readings of fewer could be shuffled alike by chance
LEAST_READINGS = 4  # of so few, after the first
ODDS = 10**6  # against all of those being shuffled alike


class Fingerprint(NamedTuple):
    digests: dict[str, str]  # only of what is the same each time that it is found
    first: Any  # the first item of a reading under fixed seeds, or None if there was none


def are_same_rows(saved: Mapping[str, str], current: Mapping[str, str]) -> bool:
    """Compare the digests that both have. One may lack some, as of a cache since filled."""
    return all(saved[key] == current[key] for key in saved.keys() & current.keys())


def fingerprint_of(source: Any, by_row: bool, device: torch.device) -> Fingerprint:
    """Return a source's fingerprint, and leave every generator as it was.

    A source that runs the user's code is read as well as inspected.
    """
    before = ValueDigests(source)
    length = {"length": str(length_of(source))}
    if before.has_a_stream and not by_row:
        return Fingerprint(before.digests() | length, first=None)
    items = _rows_of(source) if by_row else _with_one_worker(source)

    def read() -> _Sample:
        with _fixed_seeds(before.generators, device):
            return _digest_sample(in_its_own_mode(items, current_mode()))

    with _fixed_seeds(before.generators, device):
        start = None if by_row else next(in_its_own_mode(items, current_mode()), None)
        first = _detached(start)
    if before.is_plain:
        return Fingerprint(before.digests() | length | {"known by": "its values"}, first)

    sample = read()
    held = before.digests()
    found = sample.digests
    for _ in range(_further_readings(sample)):
        held = dict(held.items() & ValueDigests(source).digests().items())
        found = dict(found.items() & read().digests.items())

    shown = []  # kinds of held value that the reading has shown the effect of
    if "rows" in found:
        shown.append("folders")
        if not before.generators and (sample.is_whole or length_of(source) is not None):
            shown.append("settings")
    held = {key: digest for key, digest in held.items() if key.partition(" ")[0] not in shown}
    manner = "a reading" if "rows" in found else "what it holds"
    return Fingerprint(held | found | length | {"known by": manner}, first)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # a DataLoader has a length only if its dataset does
        return None


# Digests of the rows that a source gives


class _Sample(NamedTuple):
    """A sample describes the start of one reading."""

    digests: dict[str, str]
    items: int
    is_whole: bool


def _digest_sample(items: Iterator[Any]) -> _Sample:
    """Digest the rows, the targets alone, and the numbers in any order.

    If the rows are random, their targets may not be, or only their order may.
    """
    rows = hashlib.sha256()
    targets = hashlib.sha256()
    in_any_order = 0
    count = 0
    numbers = 0
    for item in islice(items, MOST_ITEMS):
        parts = item if isinstance(item, tuple | list) and item else [item]
        for part in parts:
            held = ValueDigests([part])
            values = [v for k, v in held.digests().items() if k.startswith("arrays")]
            digest = " ".join(values).encode()
            rows.update(digest)
            numbers += held.numbers
        targets.update(digest)  # the last part is the target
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
    return _Sample(digests, count, is_whole)


def _further_readings(sample: _Sample) -> int:
    """Return enough that a shuffle is unlikely to give the same order in all of them."""
    if not sample.is_whole or sample.items >= FEW_ITEMS:
        return 1
    if sample.items < 2:
        return LEAST_READINGS
    return max(math.ceil(math.log(ODDS, math.factorial(sample.items))), LEAST_READINGS)


def _sum_of_bits(leaf: Any) -> int:
    """Add up the scrambled bits of each number. Unlike a sum of floats, this ignores order."""
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
        leaf = leaf.detach().real.cpu().double().numpy()
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
        return 0
    bits = np.array(leaf, np.float64).reshape(-1).view(np.uint64)
    bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return int((bits ^ (bits >> 32)).sum())


def _rows_of(dataset: Any) -> Iterable[Any]:
    """Return the rows in an order whose start is spread over them all."""
    count = len(dataset)
    stride = max(round(count * 0.618), 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    order = [at * stride % count for at in range(min(count, MOST_ITEMS))]
    return DataLoader(dataset, sampler=order, collate_fn=itemgetter(0))


def _with_one_worker(source: Iterable[Any]) -> Iterable[Any]:
    """Return a loader with at most one worker of its own, so that their number may change."""
    if not isinstance(source, DataLoader) or not source.num_workers:
        return source
    loader = copy.copy(source)
    vars(loader).update(num_workers=1, persistent_workers=False)
    return loader


def _detached(item: Any) -> Any:
    """Return a copy, since a source may use its arrays again."""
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


# Digests of the values that a source holds


DEPTH = 12  # of references followed from the source
MAPPED_ROWS = 4096  # that stand for a memory map, which may be larger than any epoch reads
SMALL = 2**16  # numbers in a tensor
COMMON = (torch.float32, torch.float64, torch.int64, torch.uint8)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
STREAMS = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
OF_A_LOADER = ("dataset", "batch_sampler", "sampler", "collate_fn", "generator")
READERS = ("__getitem__", "__getitems__", "__iter__")


class ValueDigests:
    """These are digests of the values that an object holds, found without iterating over it.

    Each has a key of the form "kind place", where the place is a path of attributes. The kinds are
    "arrays" for arrays and the items of sequences, "items" for the same in any order, "settings"
    for lone values and the names of classes, and "folders" for those of paths.
    """

    def __init__(self, value: object) -> None:
        self.generators: list[Any] = []
        self.numbers = 0
        self.is_plain = True  # whether it is all arrays, containers and torch's own data classes
        self.has_a_stream = False  # from which a reading might take items for good
        self._ordered: dict[str, Any] = defaultdict(hashlib.sha256)
        self._unordered: dict[str, int] = defaultdict(int)
        self._seen: dict[int, object] = {}
        self._visit(value, "source", "settings", DEPTH)

    def digests(self) -> dict[str, str]:
        ordered = {key: digest.hexdigest() for key, digest in self._ordered.items()}
        return ordered | {key: f"{total % 2**256:x}" for key, total in self._unordered.items()}

    def _note(self, kind: str, place: str, text: str, in_any_order: str = "") -> None:
        self._ordered[f"{kind} {place}"].update(_hashed(text))
        if kind == "arrays":
            self._unordered[f"items {place}"] += int.from_bytes(_hashed(in_any_order or text))

    def _visit(self, value: Any, place: str, kind: str, depth: int) -> None:
        """Digest a value and all that it holds. `kind` is what a lone value counts as here."""
        if isinstance(value, Tensor):
            self.numbers += value.numel()
            self._note("arrays", place, digest_of(value))
        elif isinstance(value, np.ndarray):
            self._visit_array(value, place, depth)
        elif isinstance(value, PurePath) or (isinstance(value, str) and os.path.isabs(value)):
            folder, name = os.path.split(value)
            self._note("folders", place, folder)
            self._note(kind, place, name)
        elif value is None or isinstance(value, numbers.Number | np.generic | str | bytes | range):
            self.numbers += 1
            self._note(kind, place, str(value))
        elif not depth:
            self.is_plain = False
        elif isinstance(value, list | tuple | deque):
            self.is_plain &= type(value) in (list, tuple)
            self._visit_sequence(value, place, depth - 1)
        elif isinstance(value, dict):
            self.is_plain &= type(value) is dict
            for key, item in value.items():
                self._visit(key, place, kind, depth - 1)
                self._visit(item, place, kind, depth - 1)
        elif isinstance(value, set | frozenset):
            plain = (item for item in value if isinstance(item, str | numbers.Number))
            self._visit(sorted(map(str, plain)), place, kind, depth)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._visit_object(value, place, kind, depth - 1)

    def _visit_sequence(self, items: Any, place: str, depth: int) -> None:
        if set(map(type, items)) <= {int, float}:  # at once, which is far quicker
            self.numbers += len(items)
            self._note("arrays", place, str(list(items)), in_any_order=str(sorted(items)))
            return
        self._note("arrays", place, f"{len(items)} items")
        for item in items:
            self._visit(item, place, "arrays", depth)

    def _visit_array(self, array: Any, place: str, depth: int) -> None:
        if isinstance(array, np.memmap) and array.ndim:
            self._note("arrays", place, str(array.shape))
            array = array[:: max(len(array) // MAPPED_ROWS, 1)]
        if array.dtype.hasobject:
            self._visit(array.tolist(), place, "arrays", depth)
            return
        self.numbers += array.size
        digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._note("arrays", place, f"{array.dtype} {array.shape} {digest.hexdigest()}")

    def _visit_object(self, value: Any, place: str, kind: str, depth: int) -> None:
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self.generators.append(value)
            self._note("settings", place, str(_chosen_seed(value)))
            return
        maker = value if isinstance(value, FunctionType) else type(value)
        self._note("settings", place, maker.__name__)
        if str(maker.__module__).startswith("torch.utils.data"):
            self._visit_each({} if maker is value else _attributes(value), place, kind, depth)
            return
        self.is_plain = False
        if isinstance(value, STREAMS) and not isinstance(value, io.IOBase):
            self.has_a_stream |= _is_standard(value)
        if hasattr(type(value), "to_numpy") and hasattr(type(value), "shape"):  # a frame or series
            columns = [value[name] for name in value.columns] if value.shape[1:] else [value]
            self._visit([column.to_numpy() for column in columns], place, kind, depth)
        else:
            self._visit_each(_attributes(value) | _captured_by_readers(value), place, kind, depth)

    def _visit_each(self, named: dict[str, Any], place: str, kind: str, depth: int) -> None:
        for name, value in named.items():
            self._visit(value, f"{place}.{name}", kind, depth)


def digest_of(tensor: Tensor) -> str:
    """Return a digest of a tensor that is the same on any device."""
    tensor = tensor.detach()
    if tensor.is_meta:
        return str(list(tensor.shape))
    if tensor.is_nested:
        return checksum("", {str(at): part for at, part in enumerate(tensor.unbind())})
    if tensor.layout == torch.strided and tensor.dtype in COMMON and tensor.numel() <= SMALL:
        values = tensor.cpu().numpy(force=True)  # a list of rows has many, and this is far quicker
        return f"{tensor.dtype} {values.shape} {hashlib.sha256(values.tobytes()).hexdigest()}"
    if tensor.layout == torch.strided:
        return checksum("", {"values": tensor.resolve_conj().resolve_neg()})
    entries = tensor.to_sparse_coo().coalesce()
    return checksum(str(list(tensor.shape)), {"at": entries.indices(), "values": entries.values()})


def _hashed(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that bear on the rows.

    A network may be the one in training, so only the kinds of its layers count.
    """
    if isinstance(value, DataLoader):
        return {name: getattr(value, name) for name in OF_A_LOADER}
    if isinstance(value, FunctionType):
        return {name: held for name, held in captured_by(value).items() if not callable(held)}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, nn.Module):
        return {"layers": [type(layer).__name__ for layer in value.modules()]}
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if isinstance(value, type | ModuleType) or _is_standard(value):
        return {}  # such as a lock, a logger or a file, which differ from process to process
    return dict(getattr(value, "__dict__", {}))


def _is_standard(value: Any) -> bool:
    return str(type(value).__module__).partition(".")[0] in sys.stdlib_module_names


def _captured_by_readers(value: Any) -> dict[str, Any]:
    methods: Iterable[Any] = (getattr(type(value), name, None) for name in READERS)
    return {method.__name__: method for method in methods if isinstance(method, FunctionType)}


def _chosen_seed(generator: Any) -> int | None:
    """Return the seed, if a person chose it. One that the system drew is longer than theirs."""
    seed = None
    if isinstance(generator, torch.Generator):
        seed = generator.initial_seed()
    elif isinstance(generator, np.random.Generator):
        seed = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return int(seed) if isinstance(seed, numbers.Integral) and int(seed) < 2**32 else None
