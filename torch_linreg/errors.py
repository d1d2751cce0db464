"""The errors this package raises. Each message gives the cause and the next thing to try."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

NO_MEMORY = "OutOfMemory|out of memory|allocate memory|not enough memory|bad_alloc|ALLOC_FAILED"
# A user's layer or cost raises one of these when it cannot take its input.
REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


class LinregError(Exception):
    """This is the base of every error that the package raises on purpose."""

    shared = False  # whether every rank is raising it


class InputError(LinregError, ValueError):
    """The data or a setting cannot be used."""


class DeviceError(LinregError, RuntimeError):
    """The requested device is unknown or absent."""


class OutOfMemoryError(LinregError, MemoryError):
    """The host or a GPU had too little memory for the work."""


class ConvergenceError(LinregError, RuntimeError):
    """`fit` stopped without evidence that it had reached the minimum."""


class NoMinimumError(InputError, ConvergenceError):
    """The cost falls for ever on this data, as when its classes are separated."""

    # The columns that it names, if rows in which all of them are zero run away too.
    against_zero: Sequence[str] = ()


class DivergenceError(LinregError, RuntimeError):
    """`train` moved away from the minimum. `stable_rate` is known for linear models only."""

    def __init__(self, message: str, history: Any = None, stable_rate: float | None = None) -> None:
        super().__init__(message)
        self.history = history  # a History of the run
        self.stable_rate = stable_rate


@contextmanager
def plain_memory_errors(less: str = "fewer rows or columns") -> Iterator[None]:
    """Turn torch's RuntimeError for a failed allocation into an OutOfMemoryError with advice."""
    try:
        yield
    except LinregError:
        raise
    except (MemoryError, RuntimeError) as error:
        words = f"{type(error).__name__} {error}"
        if not isinstance(error, MemoryError) and not re.search(NO_MEMORY, words):
            raise
        if re.search("CUDA|CUBLAS|CUSOLVER|GPU", words):
            message = f"The GPU ran out of memory. Use {less}, or the device cpu."
        else:
            message = f"Ran out of memory. Use {less}, or a machine with more."
        raise OutOfMemoryError(message) from error
