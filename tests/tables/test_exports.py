"""A table's fit as it is handed over."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from markdown_it import MarkdownIt
from numpy.testing import assert_allclose

import torch_linreg as tl

NAMES = ["=1+1", "a|b_c_ *d*", "<b>&amp; $x$", r"\input{x} 5% #1 ^~", "[a](http://b)", "\x1b[31m"]


@pytest.fixture
def table(rng):
    found = pd.DataFrame({"x": rng.normal(size=90), "side": list("nse") * 30})
    return found.assign(y=np.exp(found.x + rng.normal(size=90)))


@pytest.fixture
def awkward(rng):
    return tl.fit_table(pd.DataFrame(rng.normal(size=(40, 7)), columns=[*NAMES, "y"]), "y")


def test_the_frame(table):
    result = tl.fit_table(table, formula="y ~ side + x")
    peer = smf.ols("y ~ side + x", table).fit().summary2().tables[1]
    assert list(result.to_frame().index) == ["(intercept)", "side=n", "side=s", "x"]
    assert_allclose(result.to_frame(), peer)
    pd.testing.assert_frame_equal(result.fit.inference().to_frame(), result.to_frame())
    read = pd.read_csv(io.StringIO(result.to_csv()), index_col="term")
    pd.testing.assert_frame_equal(read, result.to_frame(), rtol=1e-13, atol=0)


def test_a_frame_of_several_targets(rng):
    result = tl.fit(rng.normal(size=(20, 3)), rng.normal(size=(20, 2)))
    assert_allclose(result.inference().to_frame().loc["y1"].estimate[1:], result.coef[1])


def test_names_stay_text_in_markdown(awkward):
    tokens = MarkdownIt("commonmark").enable("table").parse(awkward.to_markdown())
    inline = [token.children for token in tokens if token.type == "inline"]
    texts = [parts[0].content for parts in inline if [p.type for p in parts] == ["text"]]
    assert {*NAMES[:-1], r"\x1b[31m"} <= set(texts)


def test_names_stay_text_in_latex(awkward):
    names = [line.split(" & ")[0] for line in awkward.to_latex().splitlines() if " & " in line]
    assert names[3:7] == [
        r"a\textbar{}b\_c\_ {*}d{*}",
        r"\textless{}b\textgreater{}\&amp; \$x\$",
        r"\textbackslash{}input\{x\} 5\% \#1 \textasciicircum{}\textasciitilde{}",
        "{[}a](http://b)",
    ]
    assert awkward.to_latex().isascii()


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(awkward):
    assert "\n'=1+1," in awkward.to_csv()
    assert "\x1b" not in str(awkward.model)


def test_a_tiny_p_is_written_as_its_bound(rng):
    x, noise = rng.normal(size=(2, 900))
    written = tl.fit_table({"x": x, "y": x + noise / 1000}, "y").to_csv()
    assert pd.read_csv(io.StringIO(written)).p[1] == 1e-300


@pytest.mark.parametrize("form", ["text", "csv", "markdown", "latex"])
@pytest.mark.parametrize(
    "options",
    [
        ["--formula", "log(y) ~ side * x", "--hac", 2, "--holdout-by", "x"],
        ["--target", "side", "--cost", "softmax"],
        ["--target", "y", "--lr", 0.1, "--epochs", 3],
    ],
)
def test_show_prints_what_the_fit_did(table, command, tmp_path, form, options):
    table.to_csv(data := tmp_path / "private.csv", index=False)
    fitted = command("fit", data, *options, "--out", tmp_path / "m", "--format", form)
    shown = command("show", tmp_path / "m", "--format", form)
    shorter, longer = sorted([shown.out, fitted.out], key=len)  # by some notices
    assert longer.startswith(shorter)
    assert "estimate" in shown.out or "coefficient" in shown.out
    assert b"private" not in (tmp_path / "m").read_bytes()


def test_a_loaded_model(table, tmp_path):
    result = tl.fit_table(table, formula="log(y) ~ C(side, ref='s') + x", robust="HC1")
    result.save(tmp_path / "m")
    model = tl.load(tmp_path / "m")
    pd.testing.assert_frame_equal(model.to_frame(), result.to_frame())
    for words in "log(y) ~ C(side, ref='s') + x", "HC1 error", "median, not a mean", "AIC":
        assert words in str(model)


def test_a_model_of_format_1(command):
    path = Path(__file__).parents[1] / "data" / "format-1.safetensors"
    model, shown = tl.load(path), command("show", path).out
    for term, value in model.coefficients.items():
        assert f"{term} {value:.7g}" in " ".join(shown.split())
    assert model.to_frame().estimate["(intercept)"] == model.intercept


def test_references_and_rare_levels(table, command, tmp_path):
    table.loc[[0, 1], "side"] = "a", "w"
    table.to_csv(data := tmp_path / "data.csv", index=False)
    _, out, err = command("fit", data, "--formula", "log(y) ~ side + x")
    assert "seen only once, whose effects rest on that row: side=a, side=w." in out
    assert "One row" not in err
    assert next(line for line in out.splitlines() if "F(4, 84)" in line).split()[-2:] == ["a", "1"]
    found = command("fit", data, "--formula", "y ~ C(side, ref='n'):x + x", "--l2", 1, "--json")
    rows = {"n": 29, "a": 1, "e": 30, "s": 29, "w": 1}
    assert found.json["levels"] == {"side": {"reference": "n", "rows": rows}}


def test_joint_tests_and_the_covariance_from_the_command(table, command, tmp_path):
    table.to_csv(data := tmp_path / "data.csv", index=False)
    formula, tests = "y ~ side + bs(x, df=3)", ["--test", "side=s, bs(x, df=3)"]
    options = ["--formula", formula, *tests, "--covariance", tmp_path / "v.csv"]
    found, peer = command("fit", data, *options, "--json").json, smf.ols(formula, table).fit()
    expected = [peer.f_test(np.eye(6)[at]).pvalue for at in ([1, 2], [3, 4, 5], [2, 3, 4, 5])]
    assert_allclose([test["p"] for test in found["tests"].values()], expected)
    assert_allclose([found["aic"], found["bic"]], [peer.aic, peer.bic])
    assert_allclose(pd.read_csv(tmp_path / "v.csv", index_col=0), peer.cov_params())
    assert "Test of side=s, bs(x, df=3): F(4, 84) = " in command("fit", data, *options).out


def test_warnings_go_with_the_table(table, command, tmp_path):
    table["y"] = np.cumsum(table.y - table.y.mean())
    table.to_csv(data := tmp_path / "data.csv", index=False)
    fit = ["fit", data, "--target", "y", "--test", "x", "--holdout-by", "x", "--format"]
    assert "cannot be trusted" in command(*fit, "latex", "--out", tmp_path / "m").out
    assert "cannot be trusted" in command("show", tmp_path / "m").out
    for words in "cannot be trusted", "Test of x", "held-out rows":
        assert words in command(*fit, "csv").err


def test_terms_are_tested_as_they_were_typed(table):
    result = tl.fit_table(table, formula="y ~ C(side, ref='s') * x + I(x**2)")
    assert result.test("I(x^2)") == result.test("I(x ** 2)")
    assert result.test("x:C(side, ref='s')") == result.test(["side=e:x", "side=n:x"])


@pytest.mark.parametrize(
    "options", [["--l2", 1, "--covariance"], ["--lr", 0.01, "--diagnostics"]], ids=str
)
def test_a_file_that_would_mean_nothing_is_refused(command, houses_csv, tmp_path, options):
    assert command("fit", houses_csv, "--target", "price", *options, tmp_path / "out").code == 1
    assert not (tmp_path / "out").exists()


def test_a_term_that_the_data_does_not_determine_is_handed_over_with_no_number(reference, tmp_path):
    table = pd.read_csv(reference("studies/wagepan.csv.gz"))
    result = tl.fit_table(table, formula="lwage ~ educ + union + C(nr)")
    within = table[["lwage", "union"]] - table.groupby("nr")[["lwage", "union"]].transform("mean")
    result.save(tmp_path / "m")
    for source in result, tl.load(tmp_path / "m"):
        from_csv = pd.read_csv(io.StringIO(source.to_csv()), index_col="term")
        for frame in source.to_frame(), from_csv:
            assert frame.loc[["(intercept)", "educ"]].isna().all(axis=None)
            assert frame.estimate["union"] == pytest.approx(
                within.lwage @ within.union / (within.union @ within.union)
            )
        for text in str(source), source.to_markdown(), source.to_latex():
            (line,) = (line for line in text.splitlines() if line.lstrip("| ").startswith("educ"))
            assert not any(map(str.isdigit, line))
        assert np.isfinite(source.predict(table[:20]).prediction).all()


def test_what_is_saved_does_not_depend_on_the_encoding_of_stdout(rng, monkeypatch):
    table = {"kind": list("abc") * 10, "n": rng.poisson(3, 30)}
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert "χ²(2)" in tl.fit_table(table, "n", cost="poisson").to_markdown()
