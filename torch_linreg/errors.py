"""The errors this package raises. Each message gives the cause and the next thing to try."""

from typing import Any


class LinregError(Exception):
    """Base of every error raised on purpose."""

    shared = False  # whether every rank is raising it


class InputError(LinregError, ValueError):
    """The data or a setting cannot be used."""


class DeviceError(LinregError, RuntimeError):
    """The requested device is unknown or absent."""


class OutOfMemoryError(LinregError, MemoryError):
    """The host or a GPU had too little memory for the work."""


class ConvergenceError(LinregError, RuntimeError):
    """`fit` stopped without evidence that it had reached the minimum."""


class DivergenceError(LinregError, RuntimeError):
    """`train` moved away from the minimum. `stable_rate` is known for linear models only."""

    def __init__(self, message: str, history: Any = None, stable_rate: float | None = None) -> None:
        super().__init__(message)
        self.history = history  # a History of the run
        self.stable_rate = stable_rate
