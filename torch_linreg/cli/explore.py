"""Run the explore command, and build the design that it and gradcheck work on."""

from dataclasses import replace

from ..errors import InputError
from ..houses import AREA, PRICE
from ..support.files import replacing, require_writable
from ..tables.encode.design import Design, build_design
from ..tables.options import ReadOptions, Recipe
from .console import say


def run_explore(
    data: str | None, target: str | None, recipe: Recipe, reading: ReadOptions, out: str
) -> None:
    from ..pages.explorer import HOUSES_CREDIT, explorer_page  # gradcheck needs no Plotly

    require_writable(out, [data] if data else [])
    design = design_of(data, target, replace(recipe, missing="fill"), reading)
    page = explorer_page(design, recipe.missing == "fill", "" if data else HOUSES_CREDIT)
    with replacing(out) as stream:
        stream.write(page.encode())
    say(f"Wrote {out}. Open it in a browser.")


def design_of(data: str | None, target: str | None, recipe: Recipe, reading: ReadOptions) -> Design:
    """Build the design of a table, or of the eight houses if none is given."""
    if data is None:
        return build_design({"area": AREA, "price": PRICE}, target or "price", recipe, reading)
    if target is None:
        raise InputError(f"Give --target, the column of {data} to predict.")
    return build_design(data, target, recipe, reading)
