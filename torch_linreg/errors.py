"""The errors this package raises. Each message gives the cause and the next thing to try."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .history import History


class LinregError(Exception):
    """Base of every error raised on purpose."""

    shared = False  # whether every rank is raising it


class InputError(LinregError, ValueError):
    """The data or a setting cannot be used."""


class DeviceError(LinregError, RuntimeError):
    """The requested device is unknown or absent."""


class ConvergenceError(LinregError, RuntimeError):
    """`fit` stopped without evidence that it had reached the minimum."""


class DivergenceError(LinregError, RuntimeError):
    """`train` moved away from the minimum. `stable_rate` is known for linear models only."""

    def __init__(
        self, message: str, history: History | None = None, stable_rate: float | None = None
    ) -> None:
        super().__init__(message)
        self.history = history
        self.stable_rate = stable_rate


def unknown_column(name: str, columns: Sequence[str], source: str = "The data") -> InputError:
    folded = {column.casefold(): column for column in columns}
    nearest = get_close_matches(name.casefold(), folded, n=1)
    advice = (
        f"Did you mean {folded[nearest[0]]!r}?"
        if nearest
        else f"Its columns are {listed([repr(column) for column in columns])}."
    )
    return InputError(f"{source} has no column {name!r}. {advice}")


def listed(items: Sequence[str], most: int = 20) -> str:
    """Items for a message, cut short if there are many."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
