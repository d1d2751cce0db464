"""Name an option in a message as its reader would type it, and refuse a bad value for one."""

import math
import numbers
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from ..errors import InputError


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
    return float(value)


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
    return float(value) if hasattr(value, "__float__") else math.nan
