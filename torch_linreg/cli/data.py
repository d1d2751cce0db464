"""The data for a command that works on the eight houses unless it is given a table."""

from ..errors import InputError
from ..houses import AREA, PRICE
from ..tables.encode.design import Design, build_design
from ..tables.options import ReadOptions, Recipe


def design_of(data: str | None, target: str | None, recipe: Recipe, reading: ReadOptions) -> Design:
    if data is None:
        return build_design({"area": AREA, "price": PRICE}, target or "price", recipe, reading)
    if target is None:
        raise InputError(f"Give --target, the column of {data} to predict.")
    return build_design(data, target, recipe, reading)
