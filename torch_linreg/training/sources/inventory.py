"""Digests of the values that an object holds, found without reading it."""

import hashlib
import io
import multiprocessing.queues
import numbers
import os
import queue
import random
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...support.files import checksum
from ..holdings import captured_by

DEPTH = 12  # of references followed from the source
MAPPED_ROWS = 4096  # that stand for a memory map, which may be larger than any epoch reads
SMALL = 2**16  # numbers in a tensor
COMMON = (torch.float32, torch.float64, torch.int64, torch.uint8)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
STREAMS = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
OF_A_LOADER = ("dataset", "batch_sampler", "sampler", "collate_fn", "generator")
READERS = ("__getitem__", "__getitems__", "__iter__")


class Inventory:
    """Each digest has a key of the form "kind place", where the place is a path of attributes.

    The kinds are "arrays" for arrays and the items of sequences, "items" for the same in any
    order, "settings" for lone values and the names of classes, and "folders" for those of paths.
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
        """`kind` is what a lone value counts as here."""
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
    """The same on any device."""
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
    """Those that bear on the rows. A network may be the one in training, so only its layers do."""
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
    """Where it can be told. One that the system drew is longer than those that people choose."""
    seed = None
    if isinstance(generator, torch.Generator):
        seed = generator.initial_seed()
    elif isinstance(generator, np.random.Generator):
        seed = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return int(seed) if isinstance(seed, numbers.Integral) and int(seed) < 2**32 else None
