"""Decide which columns of a table go into the fit, and as what."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ...costs import Cost
from ...errors import InputError, option
from ...families import family_of
from ...support.text import quoted
from ..cells.columns import Columns, describe_mixed_units
from ..cells.profile import Profile
from ..cells.values import Style
from ..formula.expressions import Formula, Variable
from ..options import Recipe
from ..table import Table, quote_cell
from .features import Categorical, SelectedColumn
from .levels import learn_classes, with_reference

MAX_COLUMNS = 10_000  # after encoding: a table's statistics take their square


class Roles(NamedTuple):
    """These are the columns that options name."""

    codes: list[str]
    weights: str | None
    folds: str | None
    clusters: list[str]
    holdout_by: str | None
    time: str | None

    @staticmethod
    def of(table: Table, recipe: Recipe) -> "Roles":
        def found(name: object) -> str | None:
            return table.find(name) if isinstance(name, str) else None

        clusters = find_all(table, recipe.cluster)
        if len(clusters) > 2:
            raise InputError(f"{option('cluster')} takes one column or two. Leave the rest out.")
        return Roles(
            codes=find_all(table, recipe.categorical),
            weights=found(recipe.weights),
            folds=found(recipe.folds),
            clusters=clusters,
            holdout_by=found(recipe.holdout_by),
            time=found(recipe.time),
        )


class Selection(NamedTuple):
    """A selection is the formula and the roles, once checked against the table's columns."""

    source: str
    formula: Formula  # less what was left out, and with every text column as levels
    roles: Roles
    columns: list[SelectedColumn]  # a column that is used both as levels and as a number is two
    styles: dict[str, Style]  # of all the numbers and dates that are read
    notices: list[str]
    classes: Categorical | None  # of a target that is text
    cost: Cost
    holds_out_groups: bool  # and not the latest rows

    @property
    def levels(self) -> list[SelectedColumn]:
        """Return the columns that are read as levels."""
        return [column for column in self.columns if not column.style]


def select(
    table: Table, columns: Columns, formula: Formula, roles: Roles, recipe: Recipe, cost: Cost
) -> Selection:
    """Check the formula and the recipe against what the columns hold."""

    def is_text(name: str) -> bool:
        return name in roles.codes or columns.kind(name) == "text"

    target = formula.target
    by = roles.holdout_by
    classes = None
    notices = list[str]()
    styles = dict[str, Style]()
    coded = target.as_levels or target.name in roles.codes
    _refuse_the_target(formula, roles, misused=coded and not family_of(cost).is_classifier)
    if coded or (target.is_a_column and columns.profiles[target.name].kind == "text"):
        classes, notices = learn_classes(table, columns, target.name, recipe, cost)
        classes = with_reference(classes, formula.references.get(target.name))
    else:
        for name in target.columns:
            styles[name] = _require_numbers(
                columns, name, "the target", family_of(cost).is_classifier
            )
    if roles.weights:
        styles[roles.weights] = _require_numbers(columns, roles.weights, "the weight column")
    by_groups = by is not None and is_text(by)
    if by and not by_groups:
        styles[by] = _require_numbers(columns, by, "the column", codes=True, dates=True)
    if roles.time:
        styles[roles.time] = _require_numbers(columns, roles.time, "the time", dates=True)

    named = {name for variable in formula.named for name in variable.columns}
    formula, left_out = _leave_out_columns(columns, formula, roles, recipe, by_groups)
    if recipe.holdout and by is None:
        roles = roles._replace(holdout_by=grouping_cluster(formula, roles) or roles.time)
        by_groups = roles.holdout_by in roles.clusters and roles.holdout_by != roles.time
    codes = {*roles.codes, *(variable.name for variable in formula.named if variable.as_levels)}
    typed = {
        v: Variable.of(v.name, as_levels=True) if v.is_a_column and is_text(v.name) else v
        for v in formula.variables
    }
    interactions = [tuple(dict.fromkeys(map(typed.__getitem__, t))) for t in formula.interactions]
    formula = replace(formula, interactions=interactions)

    selected = []
    for name, text in dict.fromkeys((n, v.as_levels) for v in formula.variables for n in v.columns):
        if not text:
            styles[name] = _require_numbers(columns, name, "in arithmetic,", True, dates=True)
        is_code = text and name in codes
        if text and not is_code:
            notices += _unit_notices(columns, name, is_named=name in named)
        found = columns.profiles[name]
        style = None if text else styles[name]
        missing = _missing_level_policy(found, recipe) if text else None
        asked_for = name in named or is_code
        selected.append(
            SelectedColumn(table.source, name, found, style, asked_for, is_code, missing)
        )
    _require_own_names(formula, styles)
    notices += [notice for style in styles.values() for notice in style.notices] + left_out
    durations = (name for name in styles if columns.profiles[name].counts["duration"])
    notices += [f"{name!r} holds durations, and counts in days." for name in durations]
    return Selection(
        table.source, formula, roles, selected, styles, notices, classes, cost, by_groups
    )


def grouping_cluster(formula: Formula, roles: Roles) -> str | None:
    """Name the clusters that are left out whole. A model of those very ones needs rows of each."""
    features = {name for variable in formula.variables for name in variable.columns}
    return next((name for name in roles.clusters if name not in features), None)


def _missing_level_policy(found: Profile, recipe: Recipe) -> str | None:
    """Return "drop", "fill" or None, for what to do with a row whose level is missing.

    A missing number is missing as a level too. A blank in text is so only on request.
    """
    if found.only_values:
        return recipe.missing or "drop"
    return "drop" if recipe.missing == "drop" and found.kind != "empty" else None


def _unit_notices(columns: Columns, name: str, is_named: bool) -> list[str]:
    """Return the notice on mixed units. Raise if the column was named, and so meant as a number."""
    mixed = describe_mixed_units(columns.profiles[name])
    if not mixed:
        return []
    if is_named:
        raise InputError(
            f"{columns.table.source}, column {name!r} {mixed}. Write the whole column in one, or "
            f"give it to {option('categorical')} for a level each."
        )
    return [f"{name!r} {mixed}, so it counts as text. Write it in one unit to have it a number."]


def _leave_out_columns(
    columns: Columns, formula: Formula, roles: Roles, recipe: Recipe, by_groups: bool
) -> tuple[Formula, list[str]]:
    """Leave out dropped and empty columns, and unless named, those with another role."""
    table = columns.table
    dropped = find_all(columns.table, recipe.drop)
    names = [n for v in formula.variables for n in v.columns if n not in dropped]
    unnamed = {v.name for v in formula.variables if v not in formula.named}.intersection(names)
    role_of = {roles.folds: "the folds", roles.holdout_by if by_groups else None: "the groups"}
    role_of |= dict.fromkeys(roles.clusters, "the clusters")
    in_a_role = [name for name in role_of if name in unnamed]
    notices = [f"Left out {name!r}: it names {role_of[name]}." for name in in_a_role]
    if "" in unnamed:
        notices.append("Left out the first column: it has no name, so it is an index.")
    index = [n for n in table.index if n and n in unnamed and n not in roles.codes]
    if index:
        keeps = "Naming it in the formula" if recipe.formula else option("features")
        notices.append(f"Left out the index, {quoted(index)}. {keeps} keeps it.")
    left_out = {Variable.of(name) for name in unnamed & {*in_a_role, *index, "", roles.weights}}
    asked = (
        n for n in dict.fromkeys(names) if Variable.of(n) not in left_out and n not in roles.codes
    )
    empty = [name for name in asked if columns.kind(name) == "empty"]
    if empty:
        notices.append(f"Left out {quoted(empty)}: no values.")
    gone = {*dropped, *empty}
    left_out |= {variable for variable in formula.variables if gone.intersection(variable.columns)}
    kept = [term for term in formula.interactions if left_out.isdisjoint(term)]
    return replace(formula, interactions=kept), notices


def _refuse_the_target(formula: Formula, roles: Roles, misused: bool) -> None:
    """Refuse the target as a feature. One made of several columns may share one with a feature."""
    target, *others = formula.target.columns
    used = [name for v in formula.variables for name in v.columns] + [roles.weights]
    if misused or (target in used and not others):
        raise InputError(
            f"{target!r} is the target, so it cannot also be a feature, categorical or the "
            "weights. Take it out of that option."
        )


def _require_own_names(formula: Formula, styles: dict[str, Style]) -> None:
    for variable in formula.variables:
        if not variable.is_a_column and variable.name in styles:
            raise InputError(
                f"{variable.name!r} is both a column and a part of the formula. Rename the column."
            )


def _require_numbers(
    columns: Columns, name: str, role: str, codes: bool = False, dates: bool = False
) -> Style:
    found = columns.profiles[name]
    holds = "no values"
    # By its cells, so that a categorical of numbers will do.
    if found.kind == "number" or (dates and found.kind == "date"):
        return columns.style(name, found.kind, codes=codes)
    if example := min(found.first.values(), default=None):
        holds = f"{'text' if found.kind == 'text' else 'dates'}, such as {quote_cell(example.text)}"
    raise InputError(
        f"{columns.table.source}: {role} {name!r} must be numbers, but it holds {holds}. Choose a "
        "column of numbers, or code this one as numbers."
    )


def find_all(table: Table, entries: Iterable[str] | str) -> list[str]:
    """Return the named columns. An entry is a list with commas, unless a column has that name."""
    entries = [entries] if isinstance(entries, str) else map(str, entries)
    names = [n for entry in entries for n in ([entry] if table.has(entry) else entry.split(","))]
    return list(dict.fromkeys(table.find(name) for name in names if name.strip()))


def refuse_too_wide(count: int, source: str, advice: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {count:,} columns after encoding, and the limit is {MAX_COLUMNS:,}. "
            f"{advice}."
        )
