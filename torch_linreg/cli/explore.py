"""The explore command."""

from dataclasses import replace

from ..pages.explorer.build import HOUSES_CREDIT, explorer_page
from ..support.files import replacing, require_writable
from ..tables.options import ReadOptions, Recipe
from .console import say
from .data import design_of


def run_explore(
    data: str | None, target: str | None, recipe: Recipe, reading: ReadOptions, out: str
) -> None:
    require_writable(out, [data] if data else [])
    design = design_of(data, target, replace(recipe, missing="fill"), reading)
    page = explorer_page(design, recipe.missing == "fill", "" if data else HOUSES_CREDIT)
    with replacing(out) as stream:
        stream.write(page.encode())
    say(f"Wrote {out}. Open it in a browser.")
