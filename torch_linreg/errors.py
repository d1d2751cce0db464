"""The errors this package raises. Each message gives the cause and the next thing to try.

A message names an option as its reader would type it: as a keyword, or as the command's flag.
"""

import math
import numbers
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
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
    """`fit` or `solve` stopped without evidence that it had reached the minimum."""

    problems: Any = None  # from `solve`, a tensor over the leading axes: true for those that failed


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


def keyword(name: str, value: object) -> str:
    return f"{name}={'' if value is None else repr(value)}"


SPELLING = ContextVar("spelling", default=keyword)  # the command sets its own, which gives flags


def option(name: str, value: object = None) -> str:
    return SPELLING.get()(name, value)


def repeated(name: str, values: Sequence[str]) -> str:
    """Spell an option that takes several values."""
    return option(name, values[0] if len(values) == 1 else list(values))


def bad_option(name: str, value: object, advice: str) -> InputError:
    return InputError(f"{option(name).removesuffix('=')} is {value}. {advice}.")


def require_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise bad_option(name, repr(value), f"Use a whole number, {least} or more")


def require_choice(value: str | None, name: str, *choices: str) -> None:
    if value is not None and value not in choices:
        raise bad_option(name, repr(value), f"Use {' or '.join(choices)}")


def require_positive(value: Any, what: str, example: float) -> float:
    if not 0 < _number(value) < math.inf:
        raise InputError(f"{what} is {value!r}. Use a positive number, such as {example}.")
    return _number(value)


def require_non_negative(value: Any, what: str) -> float:
    if not 0 <= _number(value) < math.inf:
        raise InputError(f"{what} is {value!r}. Use a number, zero or more.")
    return float(value)


def require_fraction(value: Any, what: str) -> float:
    if not 0 <= _number(value) < 1:
        raise InputError(f"{what} is {value!r}. Use a number from 0 to below 1, such as 0.9.")
    return float(value)


def require_share(value: Any, what: str, example: float) -> None:
    if not 0 < _number(value) < 1:
        raise InputError(f"{what} is {value}. Use a share between 0 and 1, such as {example}.")


def _number(value: Any) -> float:
    value = value.detach() if hasattr(value, "detach") else value
    return float(value) if hasattr(value, "__float__") else math.nan
