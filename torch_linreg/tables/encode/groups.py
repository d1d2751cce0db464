"""A column whose values name groups of rows, of which there may be any number."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...rows.folds import numbered
from ..cells.values import read_labels
from ..options import Recipe
from ..read.table import tidy
from .outcome import is_a_gap
from .spellings import case_may_matter, level_key

NO_GROUP = -1


def group_keys(column: pa.ChunkedArray, recipe: Recipe) -> NDArray[np.int64]:
    """A number for each row's group that is as good as random, and the same on every rank."""
    spellings, indices = read_labels(column)
    keys = numbered(f"{recipe.seed} {_key(text, recipe.spellings)}" for text in spellings)
    gaps = list(map(is_a_gap, spellings))
    return np.asarray(np.where(gaps, NO_GROUP, keys)[indices])


def _key(spelling: str, choice: str | None) -> str:
    """Unless the user has chosen, a word is the same in any case, and a code is not."""
    is_a_code = choice is None and case_may_matter({spelling, spelling.swapcase()})
    return tidy(spelling) if choice == "keep" or is_a_code else level_key(spelling)
