"""The data for a command that works on the eight houses unless it is given a table."""

from typing import Any

from ..errors import InputError
from ..houses import AREA, PRICE
from ..tables.encode.design import Design
from ..tables.encode.selection import Recipe
from ..tables.read.table import ReadOptions


def design_of(data: str | None, target: str | None, reading: ReadOptions, **recipe: Any) -> Design:
    if data is None:
        return Design({"area": AREA, "price": PRICE}, Recipe(target or "price", **recipe), reading)
    if target is None:
        raise InputError(f"Give --target, the column of {data} to predict.")
    return Design(data, Recipe(target, **recipe), reading)
