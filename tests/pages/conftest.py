"""The page tests run in Chromium, or with LINREG_BROWSER=firefox in that."""

import os

import pandas as pd
import pytest
from browser import BROWSERS, launched
from looking import HOSTILE


@pytest.fixture(scope="module")
def browser():
    name = os.environ.get("LINREG_BROWSER", "chromium")
    if BROWSERS[name] is None:
        pytest.skip(f"{name} is not on the PATH")
    with launched(name) as browser:
        yield browser


@pytest.fixture
def visit(browser, command, tmp_path):
    """Run a command that ends in the option for its page, and open it. Errors and requests fail."""
    page, faults, path = browser.new_page(), [], tmp_path / "page.html"
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r.url)
    )

    def run(*arguments):
        assert command(*arguments, path).code == 0
        page.goto(path.as_uri())
        return page

    yield run
    page.evaluate("new Promise(requestAnimationFrame)")
    page.close()
    assert faults == []


@pytest.fixture
def saved(tmp_path):
    def save(table):
        pd.DataFrame(table).to_parquet(tmp_path / "table.parquet", index=False)
        return tmp_path / "table.parquet"

    return save


@pytest.fixture
def hostile_table(rng, saved):
    table = pd.DataFrame(
        {HOSTILE: rng.normal(size=20_000), "k": rng.choice(["a", HOSTILE], 20_000)}
    )
    table[f"y{HOSTILE}"] = 3 * table[HOSTILE] + rng.normal(size=20_000)
    return table, [saved(table), "--target", f"y{HOSTILE}"]
