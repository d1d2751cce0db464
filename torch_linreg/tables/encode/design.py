"""Build a table's design: read, type and select its columns, and encode its rows as X and y."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from ...costs import Cost
from ...errors import InputError, option
from ...families import as_cost, family_of
from ...support.double_double import EPSILON
from ...support.files import PathLike, spilling
from ...support.limits import LIMITS
from ...support.parallel import in_parallel
from ...support.ranks import SINGLE_PROCESS, Ranks
from ...support.tensors import Floats
from ..cells.columns import Columns, refuse_missing_codes
from ..cells.totals import refuse_totals
from ..formula.expressions import Expression, Formula, Variable, names_in
from ..options import ReadOptions, Recipe
from ..read.folders import open_table
from ..read.formats import Data, rereadable
from ..table import Table, WantedColumns
from .encoding import learn_features, learn_inputs, require_terms
from .features import Categorical, Feature, Input, Numeric, encode, factors_of
from .groups import origin_of
from .levels import by_level_key, id_notices
from .selection import Roles, Selection, find_all, refuse_too_wide, select
from .splits import Splits, ValueBatch
from .tally import LazyTally, Tally

TermBatch: TypeAlias = tuple[Floats, Floats, Floats]  # X, y and the weights


@dataclass(frozen=True)
class Design:
    """A design holds all that is learned from a table before it is fitted."""

    recipe: Recipe
    na: Sequence[str]  # as declared
    inputs: list[Input]
    derived: dict[str, Expression]  # the variables that are not simply columns
    features: list[Feature]
    terms: list[str]
    precision: Floats  # for each term, the relative rounding error of the column it comes from
    lazy_tally: LazyTally
    column_notices: tuple[str, ...]
    path: PathLike | None
    group: Any  # the process group that shares the table, if any

    @property
    def splits(self) -> Splits:
        return self.lazy_tally.splits

    @property
    def target(self) -> Variable:
        return self.splits.selection.formula.target

    @property
    def weights(self) -> str | None:
        """Return the name of the weight column."""
        return self.splits.selection.roles.weights

    @property
    def tally(self) -> Tally:
        return self.lazy_tally.tally

    @property
    def cost(self) -> Cost:
        return self.splits.selection.cost

    @property
    def labels(self) -> list[str] | None:
        """Return the classes that y has as 0, 1, 2 and so on, if the target is text."""
        classes = self.splits.selection.classes
        return classes.levels if classes else None

    @property
    def notices(self) -> tuple[str, ...]:
        return *self.column_notices, *self.tally.notices

    @property
    def streamed(self) -> bool:
        """Return whether X is too large to hold."""
        if self.splits.cached is None:
            return True
        return self.tally.used * len(self.terms) * 8 > LIMITS.dense_design


def build_design(
    data: Data,
    target: str | None,
    recipe: Recipe,
    options: ReadOptions,
    ranks: Ranks = SINGLE_PROCESS,
) -> Design:
    """Read a table, choose its columns and rows, and learn how to encode them."""
    if (target is None) == (recipe.formula is None):
        raise InputError(
            f"Give either {option('target')}, the column to predict, or {option('formula')}, which "
            "names it before the ~."
        )
    cost = as_cost(recipe.cost)
    if recipe.robust == "HC3" and not family_of(cost).is_quadratic:
        raise InputError(f"{option('robust', 'HC3')} is for the squared cost. Give HC0 or HC1.")
    path = data if isinstance(data, str | os.PathLike) else None
    data = rereadable(data)
    wanted = WantedColumns(_names(target, recipe))
    table = open_table(data, options, wanted, ranks)
    formula = _formula_of(table, target, recipe)
    roles = Roles.of(table, recipe)
    recipe = replace(recipe, intercept=recipe.intercept and formula.intercept)
    as_levels = [v.name for v in (formula.target, *formula.variables) if v.as_levels]
    verbatim = [*roles.codes, *roles.clusters, *as_levels, *filter(None, [roles.folds])]
    columns = Columns(table, options, verbatim)
    orders = filter(None, [roles.holdout_by, roles.time])
    long_numbers = [name for name in orders if origin_of(columns.profiles[name])]
    lost = columns.text_kept_as_numbers + long_numbers
    if lost:  # their spellings matter after all, so read them again as they are written
        table = open_table(data, options, wanted, ranks)
        columns = Columns(table, options, [*verbatim, *lost])

    selection = select(table, columns, formula, roles, recipe, cost)
    refuse_missing_codes(columns, dict.fromkeys(selection.styles, ()))
    if not table.typed and options.skip_footer is None and not selection.classes:
        text = [column.name for column in selection.levels]
        refuse_totals(table, columns, formula.target.columns[0], selection.styles, text)
    if recipe.missing == "drop" or recipe.holdout or recipe.cross_validates:
        selection = _without_ids(columns, selection, recipe)
    lazy_tally = LazyTally(Splits(table, columns, selection, recipe))
    features, learned = learn_features(selection, recipe, lazy_tally)

    used = {f.name for f in factors_of(features) if not isinstance(f, Categorical)}
    numbers = [v for v in selection.formula.variables if v.name in used and not v.as_levels]
    needed = {name for variable in numbers for name in variable.columns}
    inputs, date_notices = learn_inputs(
        c for c in selection.columns if c.style and c.name in needed
    )
    notices = *columns.notices, *selection.notices, *learned, *date_notices
    derived = {v.name: v.expression for v in numbers if not v.is_a_column}
    is_a_mean = bool(recipe.formula and recipe.intercept and not formula.interactions)  # y ~ 1
    return Design(
        recipe=recipe,
        na=options.na,
        inputs=inputs,
        derived=derived,
        features=features,
        terms=require_terms(features, table.source, notices, is_a_mean),
        precision=np.repeat(
            [_precision(feature, columns, derived) for feature in features],
            [feature.width for feature in features],
        ),
        lazy_tally=lazy_tally,
        column_notices=notices,
        path=path,
        group=ranks.group,
    )


def _without_ids(columns: Columns, selection: Selection, recipe: Recipe) -> Selection:
    """Leave out the ids before the rows are chosen, so that they have no say in that."""
    suspects = [c for c in selection.levels if not c.asked_for and c.profile.has_many_words]
    if not suspects:
        return selection
    every_row = selection._replace(columns=[c._replace(missing=None) for c in suspects])
    unsplit = Recipe(missing=recipe.missing, spellings=recipe.spellings)
    splits = Splits(columns.table, columns, every_row, unsplit)
    own = Tally.of(splits, recipe, selection.formula.target.expression)
    spellings = splits.total([own], Tally.merge).spellings
    column_notices = {c.name: id_notices(c, by_level_key(c, spellings[c.name])) for c in suspects}
    return selection._replace(
        columns=[column for column in selection.columns if not column_notices.get(column.name)],
        notices=[*selection.notices, *chain.from_iterable(column_notices.values())],
    )


def _names(target: str | None, recipe: Recipe) -> list[str]:
    """Return what may be names of columns, the target first. No table is open yet to check them."""
    if target is None:
        return names_in(str(recipe.formula))
    entries = [recipe.features] if isinstance(recipe.features, str) else map(str, recipe.features)
    return [target, *(name for entry in entries for name in entry.split(",") if name.strip())]


def _formula_of(table: Table, target: str | None, recipe: Recipe) -> Formula:
    """Parse the recipe's formula, or else make one of the target and the features."""
    if target is None:
        from ..formula.parsing import parse

        return parse(str(recipe.formula), table)
    if "~" in target and not table.has(target):
        raise InputError(f"{target!r} is not a column. Give a formula to {option('formula')}.")
    target = table.find(target)
    if not recipe.features and not recipe.drop:  # known without looking at a single cell
        advice = f"Choose some with {option('features')}"
        refuse_too_wide(len(table.columns) - 1, table.source, advice)
    named = find_all(table, recipe.features)
    names = named or [name for name in table.columns if name != target]
    return Formula(
        Variable.of(target), [(Variable.of(n),) for n in names], {*map(Variable.of, named)}
    )


def _precision(feature: Feature, columns: Columns, derived: dict[str, Expression]) -> float:
    """Return a feature's relative rounding error.

    Arithmetic is done in float64 on the values as they are, whatever their column's type.
    """
    numbers = (f.name for f in factors_of([feature]) if not isinstance(f, Categorical))
    each = (EPSILON if name in derived else columns.profiles[name].precision for name in numbers)
    return max(each, default=0.0)


def encoded_chunks(design: Design, whole: ValueBatch) -> Iterator[tuple[Floats, ValueBatch]]:
    """Yield X with the values that it was made from, a bounded number of rows at a time."""
    size = max(LIMITS.encoded_batch // (len(design.terms) or 1), 256)
    blank = np.empty if all(isinstance(f, Numeric) for f in design.features) else np.zeros
    for start in range(0, len(whole.y), size):
        part = whole.at(slice(start, start + size))
        X = blank((len(part.y), len(design.terms)), order="F")
        encode(design.features, part.numbers, part.labels, X)
        yield X, part


def encoded_batches(design: Design) -> Iterator[TermBatch]:
    """Yield X, y and the weights of this rank's training rows, in batches."""
    for split in design.splits:
        for X, part in encoded_chunks(design, split.training):
            yield X, part.y, part.weights


def encoded_whole(design: Design) -> TermBatch:
    """Return all of this rank's training rows. A large X is mapped from a nameless file."""
    _ = design.tally  # which refuses too few rows
    if design.streamed:
        with spilling(), tempfile.TemporaryFile() as file:
            rest = []
            for X, y, weights in encoded_batches(design):
                file.write(X.tobytes())
                rest.append((y.copy(), weights.copy()))
            file.flush()
            flat = np.memmap(file, np.float64, "r") if rest else np.empty(0)
        X = flat.reshape(-1, len(design.terms))
    else:
        batches = [split.training for split in design.splits]
        X = np.zeros((sum(len(batch.y) for batch in batches), len(design.terms)), order="F")
        places = np.split(X, np.cumsum([len(batch.y) for batch in batches], dtype=int)[:-1])

        def fill(at: int) -> None:
            encode(design.features, batches[at].numbers, batches[at].labels, places[at])

        list(in_parallel(fill, range(len(batches))))
        rest = [(batch.y, batch.weights) for batch in batches]
    y, weights = np.concatenate([np.empty((2, 0)), *rest], axis=1)
    return X, y, weights
