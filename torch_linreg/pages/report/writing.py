"""Numbers as the report writes them."""

from ...support.text import number


def amount(value: float) -> str:
    """To four digits, or with all of its whole ones."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else number(value, "z.4g")


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
