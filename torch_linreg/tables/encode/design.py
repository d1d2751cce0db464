"""All that is learned from a table before it is fitted: read, typed, selected and encoded."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...costs import Cost
from ...fitting.request import as_cost
from ...support.files import PathLike
from ...support.options import option
from ...support.ranks import ALONE, Ranks
from ...support.tensors import Floats
from ..cells.columns import Columns
from ..cells.totals import refuse_sums
from ..options import ReadOptions, Recipe
from ..read.folders import open_table
from ..read.formats import Data, rereadable
from .counting import Counting
from .encoding import learn_features, require_terms
from .features import Feature, Numeric
from .selection import find_all, refuse_too_wide, select
from .splits import Splits
from .tally import Tally

MAX_DENSE = 384 * 2**20  # bytes of X that are held in memory; more is streamed


@dataclass(frozen=True)
class Design:
    target: str
    weights: str | None  # the name of the weight column
    recipe: Recipe
    features: list[Feature]
    terms: list[str]
    precision: Floats  # for each term, the relative rounding error of the column it comes from
    counting: Counting
    column_notices: tuple[str, ...]
    path: PathLike | None
    group: Any  # the process group that shares the table, if any

    @property
    def splits(self) -> Splits:
        return self.counting.splits

    @property
    def tally(self) -> Tally:
        return self.counting.tally

    @property
    def cost(self) -> Cost:
        return self.splits.selection.cost

    @property
    def labels(self) -> list[str] | None:
        """Of the classes that y has as 0, 1, 2 and so on, if the target is text."""
        classes = self.splits.selection.classes
        return classes.levels if classes else None

    @property
    def notices(self) -> tuple[str, ...]:
        return *self.column_notices, *self.tally.notices

    @property
    def streamed(self) -> bool:
        """Whether X is too large to hold."""
        return self.splits.held is None or self.tally.used * len(self.terms) * 8 > MAX_DENSE


def build_design(
    data: Data, target: str, recipe: Recipe, options: ReadOptions, ranks: Ranks = ALONE
) -> Design:
    cost = as_cost(recipe.cost)
    path = data if isinstance(data, str | os.PathLike) else None
    data = rereadable(data)
    table = open_table(data, options, ranks, keep_text=bool(recipe.categorical))
    table.find(target)
    if not recipe.features and not recipe.drop:  # known without looking at a single cell
        advice = f"Choose some with {option('features')}"
        refuse_too_wide(len(table.columns) - 1, table.source, advice)
    columns = Columns(table, options, find_all(table, recipe.categorical))
    if lost := columns.text_kept_as_numbers:
        table = open_table(data, options, ranks, keep_text=True)
        columns = Columns(table, options, [*columns.verbatim, *lost])

    selection = select(table, columns, target, recipe, cost)
    if not table.typed and options.skip_footer is None and not selection.classes:
        refuse_sums(table, columns, selection.target, selection.styles)
    counting = Counting(Splits(table, columns, selection, recipe))
    features, learned = learn_features(selection, recipe, counting)
    notices = *columns.notices, *selection.notices, *learned
    terms = require_terms(features, table.source, notices)

    precision = [
        columns.profiles[feature.name].precision if isinstance(feature, Numeric) else 0.0
        for feature in features
        for _ in feature.terms
    ]
    return Design(
        target=selection.target,
        weights=selection.weights,
        recipe=recipe,
        features=features,
        terms=terms,
        precision=np.array(precision),
        counting=counting,
        column_notices=notices,
        path=path,
        group=ranks.group,
    )
