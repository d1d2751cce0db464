"""A progress bar for long work, in a terminal or a notebook. A pipe or a file gets none."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .tensors import Progress

QUIET_SECONDS = 2.0  # shorter work shows no bar


class _Bar:
    """It is drawn only once the work has proved long, so short work does not even load rich."""

    def __init__(self, round_name: str, unit: str) -> None:
        self.round_name = round_name
        self.unit = unit
        self.rounds = 0
        self.done = self.total = math.inf
        self.notes: dict[str, str] = {}
        self.next_drawing = time.monotonic() + QUIET_SECONDS
        self.display: Any = None

    def report(self, done: int, total: int) -> None:
        self.rounds += done <= self.done
        self.done = done
        self.total = total
        self.draw()

    def draw(self) -> None:
        if time.monotonic() < self.next_drawing:
            return
        self.next_drawing = time.monotonic() + 0.1
        self.display = self.display or _started_display()
        words = list(self.notes.values())
        completed = 0.0
        if self.rounds:
            name = self.round_name.format(self.rounds)
            words.insert(0, f"{name}: {self.done:,} of {self.total:,} {self.unit}")
            completed = self.done % self.total  # a full bar would stop the clock
        self.display.update(0, description="; ".join(words), completed=completed, total=self.total)


def _started_display() -> Any:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    display = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    display.add_task("")
    display.start()
    return display


_SHOWN = ContextVar[_Bar | None]("bar", default=None)


@contextmanager
def progress_bar(round_name: str, unit: str) -> Iterator[Progress]:
    """Yield a callback for (done, total). Each time `done` starts over is a new numbered round."""
    bar = _Bar(round_name, unit)
    token = _SHOWN.set(bar)
    try:
        yield bar.report
    finally:
        _SHOWN.reset(token)
        if bar.display and bar.display.live.is_started:
            bar.display.stop()


def announce(topic: str, words: str) -> None:
    """Put these words beside the bar, if there is one, in place of the last on their topic."""
    if bar := _SHOWN.get():
        bar.notes[topic] = f"{topic} {words}"
        bar.draw()
