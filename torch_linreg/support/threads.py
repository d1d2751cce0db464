"""Work on a stream of items in threads."""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

TINY = 2**12  # numbers, for which BLAS starts no threads
_IN_A_THREAD = ContextVar("in_a_thread", default=False)


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], max_threads: int = 8
) -> Iterator[Result]:
    """`map(work, items)`, in order, holding one item per thread and one more. Not nested."""
    if _IN_A_THREAD.get():
        yield from map(work, items)
        return

    def run(item: Item) -> Result:
        _IN_A_THREAD.set(True)
        return work(item)

    threads = min(torch.get_num_threads(), max_threads)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(copy_context().run, run, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


_ONE_AT_A_TIME = (
    threading.RLock()
)  # the limit is global, and must be undone in the order it was set


@contextmanager
def one_blas_thread(numbers: float = math.inf) -> Iterator[None]:
    """For NumPy inside threads of our own. BLAS's would go on spinning, in the way of torch's."""
    if numbers <= TINY or _IN_A_THREAD.get():  # whoever started that thread has seen to this
        yield
        return
    with _ONE_AT_A_TIME, _blas("scipy.linalg" in sys.modules).limit(limits=1):
        yield


@cache
def _blas(with_scipy: bool) -> Any:
    """Those that are loaded. SciPy brings one of its own."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
