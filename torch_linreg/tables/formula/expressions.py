"""Arithmetic on columns, as plain data that only the functions listed here can act on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...support.native import quietly
from ...support.tensors import Floats

# A column, a constant, or a function's name and then its arguments: ("log", ("+", "x", 1.0)).
Expression: TypeAlias = str | float | Sequence[Any]
Inverse: TypeAlias = Callable[[Floats], Floats]
Fault: TypeAlias = Callable[[int, str, str], InputError]  # from a row, a column and a message

FUNCTIONS: dict[str, np.ufunc] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
}
COMPARISONS: dict[str, np.ufunc] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
OPERATORS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "%": np.mod,
    **COMPARISONS,
}
INVERSES: dict[str, Inverse] = {
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda values: 10**values,
    "log1p": np.expm1,
    "sqrt": lambda values: values.clip(0) ** 2,
}


def columns_of(expression: Expression) -> list[str]:
    """Or an error, for anything but an expression."""
    match expression:
        case str():
            return [expression]
        case float():
            return []
        case (str(name), inner) if name in FUNCTIONS:
            return columns_of(inner)
        case (str(name), left, right) if name in OPERATORS:
            return list(dict.fromkeys(columns_of(left) + columns_of(right)))
    raise InputError(f"The model's formula has {expression!r}, which is not allowed. Fit it again.")


@quietly
def evaluate(
    name: str,
    expression: Expression,
    columns: Mapping[str, Floats],
    wanted: NDArray[np.bool_],
    fault: Fault,
) -> Floats:
    """NaN where a column is missing. Any other row that is wanted must have a value."""
    if isinstance(expression, str):
        return columns[expression]
    if isinstance(expression, float):
        return np.full(len(wanted), expression)
    function = expression[0]
    arguments = expression[1:]
    given = [evaluate(name, argument, columns, wanted, fault) for argument in arguments]
    found = (FUNCTIONS | OPERATORS)[function](*given)
    missing = np.isnan(given).any(axis=0)
    for row in np.flatnonzero(~np.isfinite(found) & ~missing & wanted)[:1]:
        cause = _why_no_value(function, [f"{values[row]:g}" for values in given])
        column = next(iter(columns_of(expression)), name)
        raise fault(int(row), column, f"{name} has no value, as {cause}.")
    return np.where(missing, np.nan, found)


def _why_no_value(function: str, given: list[str]) -> str:
    if function in ("log", "log2", "log10"):
        advice = "or fit log1p, which takes 0" if given == ["0"] else "or fit with a constant added"
        return f"{given[0]} is not positive. Correct or empty the cell, {advice}"
    asked = f" {function} ".join(given) if function in OPERATORS else f"{function}({given[0]})"
    return f"{asked} is not a finite number. Correct or empty the cell, or change the formula"


@quietly
def undone(expression: Expression, values: Floats) -> Floats:
    """Values of the expression, as values of what `inside` gives."""
    for _, inverse in _layers(expression):
        values = inverse(values)
    return values


def inside(expression: Expression) -> Expression:
    """What is in a logarithm or root, less any constants there. Anything else is itself."""
    return [expression, *(inner for inner, _ in _layers(expression))][-1]


def _layers(expression: Expression) -> Iterator[tuple[Expression, Inverse]]:
    """Every inverse is increasing, and so takes medians to medians and bounds to bounds."""
    is_wrapped = not isinstance(expression, str | float) and expression[0] in INVERSES
    while is_wrapped and (layer := _outermost(expression)):
        yield layer
        expression = layer[0]


def _outermost(expression: Expression) -> tuple[Expression, Inverse] | None:
    match expression:
        case (name, inner) if name in INVERSES:
            return inner, INVERSES[name]
        case ("+", inner, float(constant)) | ("+", float(constant), inner):
            return inner, lambda values: values - constant
        case ("-", inner, float(constant)):
            return inner, lambda values: values + constant
        case ("*", inner, float(factor)) | ("*", float(factor), inner) if factor > 0:
            return inner, lambda values: values / factor
        case ("/", inner, float(factor)) if factor > 0:
            return inner, lambda values: values * factor
    return None


@quietly
def applied(function: str, *arguments: Expression) -> Expression:
    """Worked out at once if all are constants, and the answer is a number."""
    if all(isinstance(argument, float) for argument in arguments):
        value = float((FUNCTIONS | OPERATORS)[function](*arguments))
        if math.isfinite(value):
            return value
    return function, *arguments


def written(expression: Expression) -> str:
    if isinstance(expression, str | float):
        return expression if isinstance(expression, str) else f"{expression:g}"
    function = expression[0]
    parts = list(map(written, expression[1:]))
    return (
        f"({f' {function} '.join(parts)})" if function in OPERATORS else f"{function}({parts[0]})"
    )
