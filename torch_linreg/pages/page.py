"""Assemble one HTML file that works offline."""

import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs

from ..plots import style

POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def page(title: str, body: str, data: dict[str, Any], name: str, parts: Sequence[str]) -> str:
    """`body` is trusted HTML. `data` reaches the scripts as DATA, and may hold any text.

    The folder `name` has a style sheet and a script of that name, which runs after its `parts`.
    """
    data = data | {"style": style.FOR_SCRIPTS}
    as_json = json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(map(asset, ["page.js", *(f"{name}/{part}.js" for part in (*parts, name))]))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{asset("page.css")}{asset(f"{name}/{name}.css")}</style>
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
