"""Parse a formula's operators with formulaic, which is shown a placeholder for each variable."""

from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize

from ...errors import InputError
from ..table import Table, quote_cell
from .expressions import Formula, Interaction, Variable, VariableParser

MAX_PRODUCTS = 100_000  # that the operators may form, before repeats are merged
MAX_ORDER = 8  # variables in one interaction
EXAMPLE = "log(y) ~ a + C(b) * `c d` + I(x**2)"


def parse(text: str, table: Table) -> Formula:
    reader = VariableParser(text, table)
    try:
        return _parsed(reader)
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"Cannot read the formula {quote_cell(text)}. Check its brackets, quotes and "
            f"operators, and put backticks round a name with spaces or signs, as in {EXAMPLE!r}."
        ) from None


def _parsed(reader: VariableParser) -> Formula:
    left, tilde, right = reader.masked.partition("~")
    targets = list(tokenize(left))
    if not tilde or len(targets) != 1 or not _is_a_variable(targets[0]):
        raise InputError(
            f"A formula has one target, then ~ and its terms, as in {EXAMPLE!r}. Put arithmetic "
            "inside I(), and backticks round a name with spaces or signs."
        )
    target = reader.variable(targets[0].token)
    placeholders = dict[Variable, str]()

    def placeholder(variable: Variable) -> str:
        return placeholders.setdefault(variable, f"v{len(placeholders)}")

    def spelled(token: Any) -> str:
        if _is_a_variable(token):
            return placeholder(reader.variable(token.token))
        return ":" if token.token == "in" else str(token.token)

    plain = " ".join(map(spelled, tokenize(right)))
    named = set(placeholders)
    rest = [Variable.of(name) for name in reader.table.columns if name not in target.columns]
    products = _multiplied_out(plain, list(map(placeholder, rest)))
    variables = {text: variable for variable, text in placeholders.items()}
    terms = [tuple(variables[text] for text in product) for product in products if product != ["1"]]
    if any(len(term) > MAX_ORDER for term in terms):
        raise InputError(f"The formula multiplies over {MAX_ORDER} variables together. Use fewer.")
    terms = sorted(_without_repeats(terms, named), key=len)
    return Formula(target, terms, named, ["1"] in products, reader.references)


def _is_a_variable(token: Any) -> bool:
    return token.kind.value in ("name", "python")


def _multiplied_out(plain: str, dot: list[str]) -> list[list[str]]:
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
    text = f"y ~ {plain or '~'}"
    context = {"__formulaic_variables_available__": dot}
    if _most_products(parser.get_ast(text, context=context), len(dot)) > MAX_PRODUCTS:
        raise InputError(
            f"The formula multiplies out to over {MAX_PRODUCTS:,} products. Use a lower power, or "
            "fewer columns inside it."
        )
    terms: Any = parser.get_terms(text, context=context)
    return [[factor.expr for factor in term.factors] for term in terms.rhs]


def _most_products(node: Any, dot: int) -> int:
    """Bound the number of products from the tree, since forming them could take for ever."""
    total = 0
    waiting = [node]
    while waiting:
        node = waiting.pop()
        symbol = node.operator.symbol if hasattr(node, "operator") else None
        if symbol in ("~", "+", "-"):
            waiting += node.args
        elif symbol in (None, "."):
            total += dot if symbol else 1
        elif symbol == "**":
            if not hasattr(node.args[0], "operator"):
                raise InputError("In a formula, x^2 is x crossed with itself. Write I(x^2).")
            power = min(int(str(node.args[1])), MAX_PRODUCTS)
            total += min(max(_most_products(node.args[0], dot), 2), MAX_PRODUCTS) ** power
        else:
            a, b = (_most_products(side, dot) for side in node.args)
            total += a * b if symbol == ":" else a * b + a + b
    return total


def _without_repeats(terms: list[Interaction], named: set[Variable]) -> list[Interaction]:
    """Drop a column that the dot added, if its levels or spline already span its straight line."""
    alone = [term[0] for term in terms if len(term) == 1]
    spanned = {variable.expression for variable in alone if variable.as_levels or variable.basis}
    repeats = {(v,) for v in alone if v not in named and v.expression in spanned}
    return [term for term in terms if term not in repeats]
