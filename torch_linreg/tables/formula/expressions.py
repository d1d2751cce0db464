"""Define, parse and evaluate a formula's variables: columns, arithmetic, C(...) and bs(...).

Arithmetic is kept as plain data, which only the functions listed here can act on. Parsing the
operators between the variables needs formulaic, and is in parsing.py.
"""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...support.tensors import Floats, quietly
from ...support.text import listed
from ..table import Table

# A column, a constant, or a function's name and then its arguments: ("log", ("+", "x", 1.0)).
Expression: TypeAlias = str | float | Sequence[Any]
Inverse: TypeAlias = Callable[[Floats], Floats]
CellError: TypeAlias = Callable[[int, str, str], InputError]  # from a row, a column and a message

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

MAX_SPLINE = 100  # terms
MAX_SPLINE_DEGREE = 5
LEVELS = "C", "factor", "as.factor", "relevel"
ARITHMETIC = {"Add": "+", "Sub": "-", "Mult": "*", "Div": "/", "Pow": "**", "Mod": "%"}
SIGNS = ARITHMETIC | {"Lt": "<", "LtE": "<=", "Gt": ">", "GtE": ">=", "Eq": "==", "NotEq": "!="}
PIECES = re.compile(
    r"""`(?P<name>[^`]+)` | '(?P<text>[^']*)' | "(?P<other_text>[^"]*)"
    | %in% | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]) | \.(?![\w.]) | \w+\s*=(?!=)
    | (?P<word>[\w.]+)(?:\s+(?=\())?""",
    re.VERBOSE,
)


class SplineBasis(NamedTuple):
    """This is the degree and the knots that bs(...) asks for."""

    degree: int
    knots: tuple[float, ...] | int  # the inner ones, or how many to put at quantiles


@dataclass(frozen=True)
class Variable:
    """A variable is a column or an expression, taken as a number, as levels or as a spline."""

    name: str = field(compare=False)
    expression: Expression
    as_levels: bool = False
    basis: SplineBasis | None = None

    @staticmethod
    def of(column: str, as_levels: bool = False) -> "Variable":
        return Variable(column, column, as_levels)

    @property
    def columns(self) -> list[str]:
        return columns_of(self.expression)

    @property
    def has_levels(self) -> bool:
        """Return whether it has levels. A comparison has two, of which false is the reference."""
        is_a_comparison = isinstance(self.expression, tuple) and self.expression[0] in COMPARISONS
        return self.as_levels or (is_a_comparison and not self.basis)

    @property
    def is_a_column(self) -> bool:
        return isinstance(self.expression, str) and not self.basis


Interaction: TypeAlias = tuple[Variable, ...]  # of one variable, for its own effect


@dataclass(frozen=True)
class Formula:
    """This is what a formula asks for, before any cell has been read."""

    target: Variable
    interactions: list[Interaction]
    named: set[Variable]  # the others are there as "every other column"
    intercept: bool = True
    references: dict[str, str] = field(default_factory=dict)  # the levels chosen, by column

    @cached_property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(variable for each in self.interactions for variable in each))


def columns_of(expression: Expression) -> list[str]:
    """Return the columns that an expression uses. Raise for anything but an expression."""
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
    cell_error: CellError,
) -> Floats:
    """Return the values, with NaN where a column is missing. Other wanted rows must have one."""
    if isinstance(expression, str):
        return columns[expression]
    if isinstance(expression, float):
        return np.full(len(wanted), expression)
    function = expression[0]
    arguments = expression[1:]
    given = [evaluate(name, argument, columns, wanted, cell_error) for argument in arguments]
    found = (FUNCTIONS | OPERATORS)[function](*given)
    missing = np.isnan(given).any(axis=0)
    for row in np.flatnonzero(~np.isfinite(found) & ~missing & wanted)[:1]:
        cause = _why_no_value(function, [f"{values[row]:g}" for values in given])
        column = next(iter(columns_of(expression)), name)
        raise cell_error(int(row), column, f"{name} has no value, as {cause}.")
    return np.where(missing, np.nan, found)


def _why_no_value(function: str, given: list[str]) -> str:
    if function in ("log", "log2", "log10"):
        advice = "or fit log1p, which takes 0" if given == ["0"] else "or fit with a constant added"
        return f"{given[0]} is not positive. Correct or empty the cell, {advice}"
    asked = f" {function} ".join(given) if function in OPERATORS else f"{function}({given[0]})"
    return f"{asked} is not a finite number. Correct or empty the cell, or change the formula"


@quietly
def back_transform(expression: Expression, values: Floats) -> Floats:
    """Turn values of the expression into values of what `untransformed` gives."""
    for _, inverse in _layers(expression):
        values = inverse(values)
    return values


def untransformed(expression: Expression) -> Expression:
    """Return what is in a logarithm or root, less any constants there, or else the expression."""
    return [expression, *(inner for inner, _ in _layers(expression))][-1]


def _layers(expression: Expression) -> Iterator[tuple[Expression, Inverse]]:
    """Yield each inner expression with the inverse that leads to it, from the outside in.

    Every inverse is increasing, and so takes medians to medians and bounds to bounds.
    """
    is_wrapped = not isinstance(expression, str | float) and expression[0] in INVERSES
    if not is_wrapped:
        return
    while layer := _outermost(expression):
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
def _call(function: str, *arguments: Expression) -> Expression:
    """Return the call as an expression, or its value if that is a finite constant."""
    if all(isinstance(argument, float) for argument in arguments):
        value = float((FUNCTIONS | OPERATORS)[function](*arguments))
        if math.isfinite(value):
            return value
    return function, *arguments


def format_expression(expression: Expression) -> str:
    if isinstance(expression, str | float):
        return expression if isinstance(expression, str) else f"{expression:g}"
    function = expression[0]
    parts = list(map(format_expression, expression[1:]))
    if function in OPERATORS:
        return "(" + f" {function} ".join(parts) + ")"
    return f"{function}({parts[0]})"


def names_in(formula: str) -> list[str]:
    """Return the words and strings that no bracket follows, in order."""
    pieces = (found for found in PIECES.finditer(formula) if formula[found.end() :][:1] != "(")
    return [found[found.lastgroup] for found in pieces if found.lastgroup]


class VariableParser:
    """This parses the variables that stand between a formula's operators.

    Each name and string becomes a placeholder first, so that none can mean anything to a parser.
    """

    def __init__(self, formula: str, table: Table) -> None:
        self.table = table
        self.words = list[str]()
        self.references = dict[str, str]()
        self.masked = PIECES.sub(self._mask, formula).replace("^", "**")

    def _mask(self, piece: re.Match[str]) -> str:
        if not piece.lastgroup:
            return piece[0]
        self.words.append(piece[piece.lastgroup])
        placeholder = f"_{len(self.words) - 1}"
        return f"'{placeholder}'" if "text" in piece.lastgroup else f" {placeholder}"

    def unmasked(self, text: str) -> str:
        return re.sub(r"\b_(\d+)\b", lambda found: self.words[int(found[1])], text)

    def variable(self, masked: str) -> Variable:
        node = ast.parse(masked.strip(), mode="eval").body
        if self._called(node) in LEVELS:
            return Variable.of(self._levels(node), as_levels=True)
        inner, basis = self._spline(node) if self._called(node) == "bs" else (node, None)
        expression = self._expression(inner)
        if not columns_of(expression):
            raise self._error(node, "uses no column")
        if isinstance(expression, str) and not basis:
            return Variable.of(expression)
        return Variable(self._source(node), expression, basis=basis)

    def _expression(self, node: ast.expr) -> Expression:
        called = self._called(node)
        match node:
            case ast.Name():
                word = self._source(node)
                is_pi = word in ("pi", "np.pi") and not self.table.has(word)
                return math.pi if is_pi else self.table.find(word)
            case ast.Constant(int() | float() as value) if value < 1e308:
                return float(value)
            case ast.Constant(str(word)) if re.fullmatch(r"\d{4}-\d\d-\d\d", self.unmasked(word)):
                return float((date.fromisoformat(self.unmasked(word)) - date(1970, 1, 1)).days)
            case ast.UnaryOp(ast.USub(), inner):
                return _call("*", -1.0, self._expression(inner))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                if symbol := SIGNS.get(type(sign).__name__):
                    return _call(symbol, self._expression(left), self._expression(right))
            case ast.Call(_, [ast.Constant(str(word))], []) if called == "Q":
                return self.table.find(self.unmasked(word))
            case ast.Call(_, [inner], []) if called == "I":
                return self._expression(inner)
            case ast.Call(_, [inner], []) if called in FUNCTIONS:
                return _call(called, self._expression(inner))
        raise self._error(
            node,
            f"is not allowed there. Use numbers, columns, {' '.join(SIGNS.values())} and "
            f"{listed([*FUNCTIONS, 'I'])}, each of one value; or around those, bs(x, df=4); or "
            "C(column) for levels",
        )

    def _levels(self, node: ast.expr) -> str:
        given = self._arguments(node, "x", "reference")
        inner = given["x"]
        column = self._levels(inner) if self._called(inner) in LEVELS else self._expression(inner)
        if not isinstance(column, str):
            raise self._error(node, "needs a column. A comparison is 0 or 1 as it is: I(x > 3)")
        if level := given.get("reference"):
            if self._called(level) in ("Treatment", "contr.treatment"):
                level = self._arguments(level, "reference")["reference"]
            if not isinstance(level, ast.Constant | ast.UnaryOp):
                raise self._error(node, "takes only a reference level, as in C(x, ref='b')")
            text = self.unmasked(ast.unparse(level).strip("'"))
            if self.references.setdefault(column, text) != text:
                raise self._error(node, f"gives {column!r} a second reference level. Keep one")
        return column

    def _spline(self, node: ast.expr) -> tuple[ast.expr, SplineBasis]:
        given = self._arguments(node, "x", "df", "knots", "degree")
        degree = self._count(given.get("degree", ast.Constant(3)), 1, MAX_SPLINE_DEGREE)
        if "knots" not in given:
            size = self._count(given.get("df", ast.Constant(degree)), degree, MAX_SPLINE)
            return given["x"], SplineBasis(degree, size - degree)
        sequence = given["knots"]  # R's c(1, 2), a list, a tuple or one number
        each = getattr(sequence, "args" if self._called(sequence) == "c" else "elts", [])
        knots = sorted(map(self._number, each or [sequence]))
        if "df" in given or len(knots) + degree > MAX_SPLINE:
            raise self._error(node, f"takes df or else knots, for up to {MAX_SPLINE} terms")
        return given["x"], SplineBasis(degree, tuple(knots))

    def _number(self, node: ast.expr) -> float:
        value = self._expression(node)
        if not isinstance(value, float):
            raise self._error(node, "must be a plain number")
        return value

    def _count(self, node: ast.expr, least: int, most: int) -> int:
        value = self._number(node)
        if value not in range(least, most + 1):
            raise self._error(node, f"must be a whole number from {least} to {most}")
        return int(value)

    def _arguments(self, call: Any, *names: str) -> dict[str, ast.expr]:
        """Return a call's arguments by name. The first is required."""
        given = dict(zip(names, call.args, strict=False))
        given |= {
            "reference" if k.arg in ("ref", "base") else k.arg: k.value for k in call.keywords
        }
        miscounted = len(given) < len(call.args) + len(call.keywords)
        if miscounted or names[0] not in given or given.keys() - set(names):
            raise self._error(call, f"has the wrong arguments. It takes {listed(names)}")
        return given

    def _called(self, node: ast.expr) -> str:
        """Return the name of the function, if the node is a call."""
        name = self._source(node.func) if isinstance(node, ast.Call) else ""
        return re.sub(r"^(np|numpy)\.", "", name)

    def _source(self, node: ast.expr) -> str:
        return self.unmasked(ast.unparse(node))

    def _error(self, node: ast.expr, cause: str) -> InputError:
        return InputError(f"In the formula, {self._source(node)} {cause}.")
