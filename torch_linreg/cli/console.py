"""Results go to stdout; progress and notices go to stderr."""

import io
import json
import math
import os
import sys
from typing import Any

from ..errors import InputError
from ..support.text import SPELLED_OUT, printable


def escape_unencodable() -> None:
    """Make stdout and stderr spell out the characters that their encoding lacks.

    That covers all that the command prints, its help included. The library leaves them alone.
    """
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=SPELLED_OUT)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show(result: object) -> None:
    """Print text in which whatever the terminal's encoding lacks is spelled out, not fatal."""
    text = f"{result}\n".replace("\n", os.linesep)
    write_out(text.encode(sys.stdout.encoding or "utf-8", SPELLED_OUT))


def show_json(result: dict[str, Any]) -> None:
    show(json.dumps(_without_nan(result), indent=2))


def write_out(content: bytes) -> None:
    """Write all of the content or raise. Unbuffered, stdout may take a part and say how much."""
    stream = sys.stdout.buffer
    rest = memoryview(content)
    try:
        while rest:
            rest = rest[stream.write(rest) :]
        stream.flush()
    except BrokenPipeError:
        raise  # the reader has had enough, which is no error of ours
    except OSError as error:
        # Python flushes again as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise InputError(
            f"Cannot write the output: {error.strerror}. What was written is incomplete. Free some "
            "space or send it elsewhere."
        ) from None


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
