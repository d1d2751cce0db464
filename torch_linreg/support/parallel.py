"""Work on a stream of items in threads, and add up the results."""

import math
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache, reduce
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from .compat import tree_map_only

Item = TypeVar("Item")
Result = TypeVar("Result")

Value = TypeVar("Value")
Add: TypeAlias = Callable[[Value, Value], Value]

_IN_A_THREAD = ContextVar("in_a_thread", default=False)
_THREADS = ContextVar("threads", default=0)  # torch's, while it is held to one


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], max_threads: int = 8
) -> Iterator[Result]:
    """Yield `map(work, items)` in order, holding one item per thread and one more.

    A call from inside `work` starts no further threads.
    """
    if _IN_A_THREAD.get():
        yield from map(work, items)
        return

    def run(item: Item) -> Result:
        _IN_A_THREAD.set(True)
        with one_torch_thread():
            return work(item)

    threads = min(_THREADS.get() or torch.get_num_threads(), max_threads)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(copy_context().run, run, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


# The threads of BLAS and of torch


UNTHREADED = 1500  # coefficients
TINY = 2**12  # numbers, for which BLAS starts no threads

_LOCK = threading.Lock()
_USERS = Counter[str]()  # the limit is global, so the last to need it puts it back
_BEFORE: dict[str, int] = {}


def one_blas_thread(numbers: int) -> AbstractContextManager[None]:
    """Hold BLAS to one thread while NumPy or a kernel works on this many numbers.

    They run inside threads of our own. BLAS's would also go on spinning afterwards, in the way of
    torch's.
    """
    return _blas_held() if numbers > TINY else nullcontext()


@contextmanager
def _blas_held() -> Iterator[None]:
    held = _libraries("blas", "scipy.linalg" in sys.modules)
    with _LOCK:
        for blas in held:
            if not _USERS[blas.filepath]:
                _BEFORE[blas.filepath] = blas.num_threads
                blas.set_num_threads(1)
            _USERS[blas.filepath] += 1
    try:
        yield
    finally:
        with _LOCK:
            for blas in held:
                _USERS[blas.filepath] -= 1
                if not _USERS[blas.filepath]:
                    blas.set_num_threads(_BEFORE[blas.filepath])


@contextmanager
def unthreaded(size: int, rows: int = 0) -> Iterator[None]:
    """Hold BLAS and torch for steps on so many coefficients, unless they are many."""
    numbers = size * max(size, rows) if size <= UNTHREADED else 0
    with one_blas_thread(numbers), one_torch_thread(numbers if size <= UNTHREADED // 3 else 0):
        yield


def one_torch_thread(numbers: float = math.inf) -> AbstractContextManager[None]:
    """Keep torch's operations on so many numbers in the calling thread. Others are not affected.

    Waking its threads takes longer than a step's small operations do, and they then spin.
    """
    return _torch_held() if numbers > TINY else nullcontext()


@contextmanager
def _torch_held() -> Iterator[None]:
    held = _libraries("openmp", False)
    threads = torch.get_num_threads()  # which also settles those of a new thread
    token = _THREADS.set(_THREADS.get() or threads)
    before = [openmp.num_threads for openmp in held]
    try:
        for openmp in held:
            openmp.set_num_threads(1)
        yield
    finally:
        _THREADS.reset(token)
        for openmp, count in zip(held, before, strict=True):
            openmp.set_num_threads(count)


@cache
def _libraries(kind: str, with_scipy: bool) -> list[Any]:
    """Return the libraries of this kind that are loaded. SciPy brings a BLAS of its own."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api=kind).lib_controllers)


# Adding up the results


def added(a: Any, b: Any) -> Any:
    """Add b to a in place, item by item if they are tuples."""
    if isinstance(a, tuple):
        return tuple(map(added, a, b))
    a += b
    return a


def added_by_key(a: dict[Any, Any], b: dict[Any, Any]) -> dict[Any, Any]:
    return {key: a.get(key, 0) + b.get(key, 0) for key in a | b}


def merged(parts: Iterable[Value | None], add: Add[Value] = added) -> Value:
    """Return the sum of the parts that are not None, or None if all are."""
    present = (part for part in parts if part is not None)
    return reduce(add, present, cast(Value, next(present, None)))


def merged_in_pairs(parts: Iterable[Value], add: Add[Value] = added) -> Value:
    """Sum the parts pairwise, so that rounding grows only with the logarithm of their number."""
    pending: list[Value] = []
    for count, part in enumerate((part for part in parts if part is not None), 1):
        while count % 2 == 0:
            part = add(pending.pop(), part)
            count //= 2
        pending.append(part)
    return merged(pending, add)


def moved(value: Value, device: torch.device | str) -> Value:
    """Return the value with every tensor in it on the device."""
    return cast(Value, tree_map_only(Tensor, lambda t: t.detach().to(device), value))
