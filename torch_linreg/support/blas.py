"""Hold BLAS to one thread while NumPy or a kernel runs inside threads of our own.

Its threads would also go on spinning afterwards, in the way of torch's.
"""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

TINY = 2**12  # numbers, for which BLAS starts no threads

_LOCK = threading.Lock()
_USERS = Counter[str]()  # the limit is global, so the last to need it puts it back
_BEFORE: dict[str, int] = {}


@contextmanager
def one_blas_thread(numbers: int) -> Iterator[None]:
    held = _libraries("scipy.linalg" in sys.modules) if numbers > TINY else []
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


@cache
def _libraries(with_scipy: bool) -> list[Any]:
    """Those that are loaded. SciPy brings one of its own."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)
