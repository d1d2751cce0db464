"""Run the command line. Each command imports its work when it runs, so --help loads no torch."""

import os
import sys

from ..errors import SPELLING, LinregError, plain_memory_errors
from .app import app
from .console import escape_unencodable, say
from .options import as_flag


def main() -> None:
    escape_unencodable()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        _run()
    elif sys.argv[1:2] == ["fit"]:
        from .launch import joined

        with joined():
            _run()
    elif os.environ["RANK"] == "0":  # no other command has work to share
        _run()


def _run() -> None:
    spelling = SPELLING.set(as_flag)
    try:
        with plain_memory_errors():
            app(prog_name="torch-linreg")
    except LinregError as error:
        say(f"Error: {error}")
        sys.exit(1)
    finally:
        SPELLING.reset(spelling)
