"""Results go to stdout; progress and notices go to stderr."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress

from ..text import printable

QUIET_SECONDS = 1.0  # shorter work shows no progress bar


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show(result: object) -> None:
    """Print text in which whatever the terminal's encoding lacks is escaped, not fatal."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(result).encode(encoding, "backslashreplace").decode(encoding))


def show_json(result: dict[str, Any]) -> None:
    print(json.dumps(_without_nan(result), indent=2))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress_bar(round_name: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """A callback for (done, total). Each time `done` starts over is a new numbered round."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task, rounds, previous = bar.add_task(""), 0, math.inf
    show_from = time.monotonic() + QUIET_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal rounds, previous, show_from
        rounds, previous = rounds + (done <= previous), done
        if time.monotonic() > show_from:
            show_from = time.monotonic() + 0.1
            label = f"{round_name.format(rounds)}: {done:,} of {total:,} {unit}"
            bar.update(task, description=label, completed=done, total=total)
            bar.start()

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
