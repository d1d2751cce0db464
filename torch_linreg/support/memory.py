"""Say plainly that memory ran out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import LinregError, OutOfMemoryError

NO_MEMORY = "OutOfMemory|out of memory|allocate memory|not enough memory|bad_alloc|ALLOC_FAILED"


@contextmanager
def plain_memory_errors(less: str = "fewer rows or columns") -> Iterator[None]:
    """torch reports a failed allocation as a RuntimeError, in its allocator's words."""
    try:
        yield
    except LinregError:
        raise
    except (MemoryError, RuntimeError) as error:
        words = f"{type(error).__name__} {error}"
        if not isinstance(error, MemoryError) and not re.search(NO_MEMORY, words):
            raise
        raise OutOfMemoryError(
            f"The GPU ran out of memory. Use {less}, or the device cpu."
            if re.search("CUDA|CUBLAS|CUSOLVER|GPU", words)
            else f"Ran out of memory. Use {less}, or a machine with more."
        ) from error
