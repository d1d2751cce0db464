"""A table as the numbers that would be fitted."""

import numpy as np

from torch_linreg.tables.encode.design import build_design, encoded_whole
from torch_linreg.tables.options import ReadOptions, Recipe


def read(data, target="y", **options):
    """The terms, and their values with the target's last."""
    design = build_design(data, target, Recipe(), ReadOptions(**options))
    X, y, _ = encoded_whole(design)
    return [term.casefold() for term in design.terms], np.column_stack([X, y])
