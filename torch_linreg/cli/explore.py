"""The explore command."""

from typing import Any

from ..pages.explorer import HOUSES_CREDIT, explorer_page
from ..support.files import replacing, require_writable
from ..tables.read.table import ReadOptions
from .console import say
from .data import design_of


def run_explore(
    data: str | None, target: str | None, reading: ReadOptions, out: str, **recipe: Any
) -> None:
    require_writable(out, [data] if data else [])
    page = explorer_page(design_of(data, target, reading, **recipe), "" if data else HOUSES_CREDIT)
    with replacing(out) as stream:
        stream.write(page.encode())
    say(f"Wrote {out}. Open it in a browser.")
