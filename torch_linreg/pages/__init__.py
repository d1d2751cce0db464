"""Assemble the explorer and the report as single HTML files that work offline."""

import json
import re
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs

from ..plots import style
from ..support.text import number

POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)


def read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def assemble_page(
    title: str, body: str, data: dict[str, Any], name: str, parts: Sequence[str]
) -> str:
    """Return a whole page. `body` is trusted HTML, and `data` reaches the scripts as DATA.

    `data` may hold any text. The folder `name` has a style sheet and a script of that name, which
    runs after its `parts`.
    """
    data = data | {"style": style.FOR_SCRIPTS}
    as_json = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(
        map(read_asset, ["page.js", *(f"{name}/{part}.js" for part in (*parts, name))])
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{read_asset("page.css")}{read_asset(f"{name}/{name}.css")}</style>
</head>
<body>
<main>{body}</main>
<script type="application/json" id="data">{as_json}</script>
<script>{get_plotlyjs()}</script>
<script>
"use strict";
{script}
</script>
</body>
</html>
"""


def format_number(value: float) -> str:
    """Format a number to four digits, or with all of its whole ones."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else number(value, "z.4g")


def breakable(names: str) -> str:
    """Return HTML in which median_value or kind=b may go on to a new line after the sign."""
    return re.sub("[_=]", r"\g<0><wbr>", escape(names))


def prose(text: str) -> str:
    """Return HTML in which a flag stays on one line."""
    return re.sub(r"(?<!\S)--[a-z][a-z12-]+", r"<code>\g<0></code>", escape(text))
