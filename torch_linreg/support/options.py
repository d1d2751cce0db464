"""Name an option in a message as its reader would type it, and refuse a bad value for one."""

import numbers
from contextvars import ContextVar
from typing import Any

from ..errors import InputError


def keyword(name: str, value: object) -> str:
    return f"{name}={'' if value is None else repr(value)}"


SPELLING = ContextVar("spelling", default=keyword)  # the command sets its own, which gives flags


def option(name: str, value: object = None) -> str:
    return SPELLING.get()(name, value)


def bad_option(name: str, value: object, advice: str) -> InputError:
    return InputError(f"{option(name).removesuffix('=')} is {value}. {advice}.")


def require_count(value: Any, name: str, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise bad_option(name, repr(value), f"Use a whole number, {least} or more")


def require_choice(value: str | None, name: str, *choices: str) -> None:
    if value is not None and value not in choices:
        raise bad_option(name, repr(value), f"Use {' or '.join(choices)}")
