"""Which columns of a table go into the fit."""

from collections.abc import Iterable
from typing import NamedTuple

from ...costs import Cost
from ...errors import InputError
from ...fitting.classes import is_classifier
from ...rows.given import MAX_COLUMNS
from ...support.options import option
from ...support.text import quoted
from ..cells.columns import Columns
from ..cells.values import Style
from ..options import Recipe
from ..read.table import Table, shown
from .features import Candidate, Categorical
from .outcome import learn_classes


class Selection(NamedTuple):
    source: str
    target: str
    weights: str | None
    candidates: list[Candidate]
    styles: dict[str, Style]  # of all the numbers and dates: target, weights and candidates
    notices: list[str]
    classes: Categorical | None  # of a target that is text
    cost: Cost
    folds: str | None  # the column that names them


def select(table: Table, columns: Columns, target: str, recipe: Recipe, cost: Cost) -> Selection:
    """Check the recipe against the table."""
    target = table.find(target)
    weights = None if recipe.weights is None else table.find(recipe.weights)
    named, codes = find_all(table, recipe.features), find_all(table, recipe.categorical)
    folds = table.find(recipe.folds) if isinstance(recipe.folds, str) else None
    classes, notices = None, list[str]()
    styles: dict[str, Style] = {}
    coded = target in codes and is_classifier(cost)
    if coded or columns.profiles[target].kind == "text":
        classes, notices = learn_classes(table, columns, target, recipe, cost)
    else:
        styles[target] = _must_be_numbers(table, columns, target, "target", is_classifier(cost))
    if weights:
        styles[weights] = _must_be_numbers(table, columns, weights, "weight column", codes=False)
    if target in (*named, weights) or (target in codes and not coded):
        raise InputError(
            f"{target!r} is the target, so it cannot also be a feature, categorical or the "
            "weights. Take it out of that option."
        )
    notices += [notice for style in styles.values() for notice in style.notices]

    unused = {*find_all(table, recipe.drop), *(() if named else (target, weights, folds))}
    names = [name for name in named or table.columns if name not in unused]
    if folds and folds not in names:
        notices.append(f"Left out {folds!r}: it names the folds.")
    if "" in names:
        notices.append("Left out the first column: it has no name, so it is an index.")
    if index := [n for n in names if n and n in table.index and n not in named + codes]:
        notices.append(f"Left out the index, {quoted(index)}. {option('features')} keeps it.")
    names = [name for name in names if name and name not in index]
    if empty := [name for name in names if columns.kind(name) == "empty" and name not in codes]:
        notices.append(f"Left out {quoted(empty)}: no values.")

    candidates = []
    for name in (name for name in names if name not in empty):
        text = name in codes or columns.kind(name) == "text"
        if style := None if text else columns.style(name, columns.kind(name)):
            styles[name] = style
            notices += style.notices
        asked = name in named + codes, name in codes
        candidates.append(Candidate(table.source, name, columns.profiles[name], style, *asked))
    durations = (name for name in styles if columns.profiles[name].counts["duration"])
    notices += [f"{name!r} holds durations, and counts in days." for name in durations]
    return Selection(
        table.source, target, weights, candidates, styles, notices, classes, cost, folds
    )


def _must_be_numbers(table: Table, columns: Columns, name: str, role: str, codes: bool) -> Style:
    found, holds = columns.profiles[name], "no values"
    if found.kind == "number":  # by its cells, so that a categorical of numbers will do
        return columns.style(name, "number", codes=codes)
    if example := min(found.first.values(), default=None):
        holds = f"{'text' if found.kind == 'text' else 'dates'}, such as {shown(example.text)}"
    raise InputError(
        f"{table.source}: the {role} {name!r} must be numbers, but it holds {holds}. Choose a "
        "column of numbers, or code this one as numbers."
    )


def find_all(table: Table, entries: Iterable[str] | str) -> list[str]:
    """The named columns. An entry is a list with commas, unless a column has that very name."""
    entries = [entries] if isinstance(entries, str) else map(str, entries)
    names = [n for entry in entries for n in ([entry] if table.has(entry) else entry.split(","))]
    return list(dict.fromkeys(table.find(name) for name in names if name.strip()))


def refuse_too_wide(count: int, source: str, advice: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {count:,} columns after encoding, and the limit is {MAX_COLUMNS:,}. "
            f"{advice}."
        )
