"""What stands between a formula's operators: a column, arithmetic, C(...) or bs(...)."""

import ast
import math
import re
from datetime import date
from typing import Any

from ...errors import InputError
from ...support.text import listed
from ..read.table import Table
from .expressions import FUNCTIONS, Expression, applied, columns_of
from .terms import Basis, Variable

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


def names_in(formula: str) -> list[str]:
    """The words and strings that no bracket follows, in order."""
    pieces = (found for found in PIECES.finditer(formula) if formula[found.end() :][:1] != "(")
    return [found[found.lastgroup] for found in pieces if found.lastgroup]


class Calls:
    """Each name and string becomes a placeholder, so that none can mean anything to a parser."""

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
            raise self._refusal(node, "uses no column")
        if isinstance(expression, str) and not basis:
            return Variable.of(expression)
        return Variable(self._shown(node), expression, basis=basis)

    def _expression(self, node: ast.expr) -> Expression:
        called = self._called(node)
        match node:
            case ast.Name():
                word = self._shown(node)
                is_pi = word in ("pi", "np.pi") and not self.table.has(word)
                return math.pi if is_pi else self.table.find(word)
            case ast.Constant(int() | float() as value) if value < 1e308:
                return float(value)
            case ast.Constant(str(word)) if re.fullmatch(r"\d{4}-\d\d-\d\d", self.unmasked(word)):
                return float((date.fromisoformat(self.unmasked(word)) - date(1970, 1, 1)).days)
            case ast.UnaryOp(ast.USub(), inner):
                return applied("*", -1.0, self._expression(inner))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                if symbol := SIGNS.get(type(sign).__name__):
                    return applied(symbol, self._expression(left), self._expression(right))
            case ast.Call(_, [ast.Constant(str(word))], []) if called == "Q":
                return self.table.find(self.unmasked(word))
            case ast.Call(_, [inner], []) if called == "I":
                return self._expression(inner)
            case ast.Call(_, [inner], []) if called in FUNCTIONS:
                return applied(called, self._expression(inner))
        raise self._refusal(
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
            raise self._refusal(node, "needs a column. A comparison is 0 or 1 as it is: I(x > 3)")
        if level := given.get("reference"):
            if self._called(level) in ("Treatment", "contr.treatment"):
                level = self._arguments(level, "reference")["reference"]
            if not isinstance(level, ast.Constant | ast.UnaryOp):
                raise self._refusal(node, "takes only a reference level, as in C(x, ref='b')")
            text = self.unmasked(ast.unparse(level).strip("'"))
            if self.references.setdefault(column, text) != text:
                raise self._refusal(node, f"gives {column!r} a second reference level. Keep one")
        return column

    def _spline(self, node: ast.expr) -> tuple[ast.expr, Basis]:
        given = self._arguments(node, "x", "df", "knots", "degree")
        degree = self._count(given.get("degree", ast.Constant(3)), 1, MAX_SPLINE_DEGREE)
        if "knots" not in given:
            size = self._count(given.get("df", ast.Constant(degree)), degree, MAX_SPLINE)
            return given["x"], Basis(degree, size - degree)
        each = getattr(
            given["knots"], "args" if self._called(given["knots"]) == "c" else "elts", []
        )
        knots = sorted(map(self._number, each or [given["knots"]]))
        if "df" in given or len(knots) + degree > MAX_SPLINE:
            raise self._refusal(node, f"takes df or else knots, for up to {MAX_SPLINE} terms")
        return given["x"], Basis(degree, tuple(knots))

    def _number(self, node: ast.expr) -> float:
        if not isinstance(value := self._expression(node), float):
            raise self._refusal(node, "must be a plain number")
        return value

    def _count(self, node: ast.expr, least: int, most: int) -> int:
        if (value := self._number(node)) not in range(least, most + 1):
            raise self._refusal(node, f"must be a whole number from {least} to {most}")
        return int(value)

    def _arguments(self, call: Any, *names: str) -> dict[str, ast.expr]:
        """The first is required."""
        given = dict(zip(names, call.args, strict=False))
        given |= {
            "reference" if k.arg in ("ref", "base") else k.arg: k.value for k in call.keywords
        }
        miscounted = len(given) < len(call.args) + len(call.keywords)
        if miscounted or names[0] not in given or given.keys() - set(names):
            raise self._refusal(call, f"has the wrong arguments. It takes {listed(names)}")
        return given

    def _called(self, node: ast.expr) -> str:
        """The name of the function, if this is a call."""
        name = self._shown(node.func) if isinstance(node, ast.Call) else ""
        return re.sub(r"^(np|numpy)\.", "", name)

    def _shown(self, node: ast.expr) -> str:
        return self.unmasked(ast.unparse(node))

    def _refusal(self, node: ast.expr, cause: str) -> InputError:
        return InputError(f"In the formula, {self._shown(node)} {cause}.")
