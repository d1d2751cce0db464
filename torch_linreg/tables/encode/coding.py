"""Choose which text columns of each interaction go without their reference level.

An interaction spans a part for each subset of its text columns. It gets terms only for the parts
that no earlier one has spanned, so that the formula itself makes no dependent columns.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from ..formula.terms import Formula, Variable
from .features import Categorical, Factor, Feature, Numeric, Product

Part = dict[Variable, bool]  # for each of its text columns, whether that has a reference level


def coded(formula: Formula, factors: dict[Variable, Factor], intercept: bool) -> list[Feature]:
    """A variable that is not among the factors has been left out."""
    spanned: set[frozenset[Variable]] = {frozenset()} if intercept else set()
    features: list[Feature] = []
    for interaction in formula.interactions:
        present = [variable for variable in interaction if variable in factors]
        text = [variable for variable in present if variable.has_levels]
        numbers = frozenset(present) - set(text)
        parts = list[Part]()
        for subset in _subsets(text) if present else ():
            if numbers.union(subset) not in spanned:
                spanned.add(numbers.union(subset))
                _add(parts, dict.fromkeys(subset, True))
        for part in parts:
            own = [_with(factors[v], part.get(v)) for v in present if v in part or v in numbers]
            features.append(own[0] if len(own) == 1 else Product(own))
    return [feature for feature in features if feature.width]


def _subsets(text: list[Variable]) -> Iterator[tuple[Variable, ...]]:
    for size in range(len(text) + 1):
        yield from combinations(text, size)


def _add(parts: list[Part], new: Part) -> None:
    """A part, and the same with the contrasts of one more column, are that with all its levels."""
    for part in parts:
        more = [variable for variable in new if variable not in part]
        if len(more) == 1 and new == part | {more[0]: True}:
            parts.remove(part)
            return _add(parts, part | {more[0]: False})
    parts.append(new)


def _with(factor: Factor, reference: bool | None) -> Factor:
    """`reference` is None for a plain number."""
    if isinstance(factor, Categorical):
        return replace(factor, reference=bool(reference))
    return replace(factor, complement=reference is False) if isinstance(factor, Numeric) else factor
