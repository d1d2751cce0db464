"""The command line. Each command imports its work when it runs, so --help does not load torch."""

import sys

from ..errors import LinregError
from .app import app
from .console import say


def main() -> None:
    try:
        app(prog_name="torch-linreg")
    except LinregError as error:
        say(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        say("Error: out of memory. Use fewer rows or columns, or a machine with more.")
        sys.exit(1)
