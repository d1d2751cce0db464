"""Numbers and text as the report writes them."""

import re
from html import escape

from ...support.text import number


def amount(value: float) -> str:
    """To four digits, or with all of its whole ones."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else number(value, "z.4g")


def breakable(names: str) -> str:
    """As HTML, in which median_value or kind=b may go on to a new line after the sign."""
    return re.sub("[_=]", r"\g<0><wbr>", escape(names))


def prose(text: str) -> str:
    """As HTML, in which a flag stays on one line."""
    return re.sub(r"(?<!\S)--[a-z][a-z12-]+", r"<code>\g<0></code>", escape(text))
