"""A target of text: classes for a classifier, or under any other cost, true and false."""

import re
from collections import Counter

import numpy as np

from ...costs import Cost
from ...errors import InputError
from ...fitting.classes import is_classifier, require_classes
from ...support.options import option
from ...support.tensors import Floats
from ..cells.columns import Columns
from ..cells.values import Labels, read_labels
from ..options import Recipe
from ..read.marks import ERRORS
from ..read.table import Table, shown
from .features import Candidate, Categorical
from .levels import MAX_LEVELS, Count, learn_levels
from .spellings import MISSING, NULLED, level_key

BOOLEANS = ["false", "true"]
GAPS = (NULLED - {"None"}) | {"?"}  # None is as likely to be an outcome


def learn_classes(
    table: Table, columns: Columns, name: str, recipe: Recipe, cost: Cost
) -> tuple[Categorical, list[str]]:
    """Its levels, in the order in which they are numbered, and the notices on them."""
    counts = _spellings(table, columns, name)
    if {level_key(spelling) for spelling in counts} <= set(BOOLEANS) and not is_classifier(cost):
        notice = f"{name!r} counts true as 1 and false as 0."
        return Categorical(name, BOOLEANS, [0.5, 0.5], False), [notice]
    if not is_classifier(cost):
        kind = "logistic" if len(set(map(level_key, counts))) == 2 else "softmax"
        raise InputError(
            f"{table.source}: the target {name!r} must be numbers, but it holds text, such as "
            f"{shown(next(iter(counts)))}. If those are classes, give {option('cost', kind)}. "
            "Otherwise choose a column of numbers, or code this one as numbers."
        )
    if len(counts) > MAX_LEVELS:
        raise InputError(
            f"{table.source}: the target {name!r} has over {MAX_LEVELS:,} classes. Group them, or "
            "choose another target."
        )
    column = Candidate(table.source, name, columns.profiles[name], None, True, False)
    spellings = {spelling: Count(rows, rows, rows) for spelling, rows in counts.items()}
    found, notices = learn_levels(column, spellings, recipe.spellings, reference=False)
    assert found
    require_classes(cost, found.levels)
    return found, notices


def class_numbers(classes: Categorical, labels: Labels) -> Floats:
    """NaN where the target is missing."""
    return np.where(labels.where(is_a_gap), np.nan, classes.positions(labels))


def _spellings(table: Table, columns: Columns, name: str) -> Counter[str]:
    counts = Counter[str]()
    for batch in columns.batches:
        if len(counts) <= MAX_LEVELS:
            spellings, indices = read_labels(batch.cells[name])
            found = zip(spellings, np.bincount(indices).tolist(), strict=False)
            counts.update({text: rows for text, rows in found if not is_a_gap(text)})
    return table.ranks.merge(counts)


def is_a_gap(spelling: str) -> bool:
    return (
        level_key(spelling) == MISSING
        or spelling.strip() in GAPS
        or bool(re.fullmatch(ERRORS, spelling.strip(), re.I))
    )
