"""Work on a stream of items in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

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
