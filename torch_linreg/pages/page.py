"""Assemble one HTML file that works offline."""

import json
from html import escape
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs

POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def page(title: str, body: str, data: Any, script: str) -> str:
    """`body` is trusted HTML. `data` reaches the script as DATA, and may hold any text."""
    as_json = json.dumps(data, allow_nan=False).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{asset("page.css")}</style>
</head>
<body>
<main>{body}</main>
<script type="application/json" id="data">{as_json}</script>
<script>{get_plotlyjs()}</script>
<script>
"use strict";
const DATA = JSON.parse(document.getElementById("data").textContent);
{script}
</script>
</body>
</html>
"""
