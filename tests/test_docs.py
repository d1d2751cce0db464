"""The Python in each page runs, top to bottom, and every link between pages resolves."""

import re
import shlex
from pathlib import Path

import pytest
from statsmodels.datasets import grunfeld

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code_of(page, fence="python"):
    return "\n".join(re.findall(rf"```{fence}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


RUN = [page for page in PAGES if code_of(page) and page.name != "solve.md"]  # which has its own


@pytest.mark.slow
@pytest.mark.parametrize("page", RUN, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page, "exec"), {})


@pytest.mark.slow
def test_the_probe_of_a_real_encoder(capsys):
    """Its fence differs from the others', since it needs a download."""
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError:
        pytest.skip("the encoder cannot be downloaded")
    page = ROOT / "docs" / "probes.md"
    exec(code_of(page, "py"), {})
    assert capsys.readouterr().out == code_of(page, "text")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_examples_of_solve_print_what_is_shown(capsys):
    page = ROOT / "docs" / "solve.md"
    exec(code_of(page), {})
    assert capsys.readouterr().out == code_of(page, "text").replace("\n\n", "\n")


ANALYSES = re.findall(
    r"```sh\n(.*?)```\s+```text\n(.*?)```",
    (ROOT / "docs" / "analysis.md").read_text("utf-8"),
    re.DOTALL,
)


@pytest.mark.parametrize(("script", "shown"), ANALYSES, ids=["prices", "forecast", "panel"])
def test_an_analysis_prints_what_is_shown(script, shown, command, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line)[1:] for line in script.replace("\\\n", "").splitlines()]
    if (data := commands[0][1]) == "grunfeld.csv":
        grunfeld.load_pandas().data.to_csv(data, index=False)
    else:
        Path(data).write_bytes(reference(f"real/{data}").read_bytes())
    outcomes = [command(*arguments) for arguments in commands]
    assert [outcome.code for outcome in outcomes] == [0, 0]
    printed = "".join(outcome.out for outcome in outcomes)
    assert [line for line in shown.splitlines() if line not in printed] == []


def test_the_kernel_authors_test_passes():
    exec(code_of(ROOT / "docs" / "gradient-checking.md"), names := {})
    for dtype in names["test_rms_norm"].pytestmark[0].args[1]:
        names["test_rms_norm"](dtype)
