import subprocess
import sys

import pytest

import torch_linreg as tl


def modules_after(code):
    script = f"import sys, atexit; atexit.register(lambda: print(*sys.modules)); {code}"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_does_not_load_torch():
    loaded = modules_after(
        "from torch_linreg.cli import main; sys.argv[1:] = ['fit', '--help']; main()"
    )
    assert "--target" in loaded
    assert not loaded & {"torch", "pyarrow", "numpy"}


@pytest.mark.slow
def test_the_library_loads_only_torch_and_numpy():
    loaded = modules_after("import torch_linreg as tl; tl.fit(*tl.load_houses()).stderr; tl.train")
    assert not loaded & {"pyarrow", "scipy", "sklearn", "pandas", "typer", "rich", "numba"}


def test_example(command):
    out = command("example").out
    assert all(part in out for part in ("17.380132", "$541,941.58", "$566,007.75", "Kannan"))


def test_json(command, houses_csv, device):
    pytest.importorskip("chardet")
    report = command("fit", houses_csv, "--target", "price", "--json", "--device", device).json
    assert report["converged"]
    assert report["device"].startswith(device)
    assert (report["rows_used"], report["rows_dropped"]) == (8, 0)
    assert report["intercept"] == pytest.approx(5251 / 258, rel=1e-14)
    assert report["coefficients"] == pytest.approx({"area": 1670 / 129}, rel=1e-14)
    assert (report["stderr"]["area"], report["r2"]) == pytest.approx((1.125589, 0.956610))


def test_statistics_without_meaning_are_null(command, houses_csv):
    outcome = command("fit", houses_csv, "--target", "price", "--json", "--l2", 1)
    assert outcome.json["coefficients"]["area"] == pytest.approx(1670 / 129 / 2)
    assert outcome.json["stderr"] == outcome.json["p"] == {"area": None}
    assert "penalty" in outcome.err


def test_the_table_is_on_stdout_and_notices_on_stderr(command, write):
    outcome = command("fit", write("[b]\x1b[2J,y\n1,3\n2,5.1\n,6\n4,9\n"), "--target", "y")
    assert all(
        part in outcome.out for part in (r"[b]\x1b[2J", "R² 0.9996", "3 rows (1 dropped)", "cpu")
    )
    assert r"1 missing '[b]\x1b[2J'" in outcome.err


def test_choosing_columns(command, write):
    path = write('a,b,"c, d",y\n1,5,2,1\n2,3,2,4\n3,4,7,2\n')

    def names(*options):
        return list(command("fit", path, "--target", "Y", "--json", *options).json["coefficients"])

    assert names("--features", "a,b") == names("--features", "a", "--features", "b") == ["a", "b"]
    assert names("--drop", "c, d", "--drop", "a") == ["b"]


def test_the_literal_loop(command, houses_csv, tmp_path):
    def fit(*options):
        return command("fit", houses_csv, "--target", "price", "--json", *options)

    short = fit("--lr", 0.01, "--epochs", 100, "--out", tmp_path / "m")
    assert (short.code, short.json["converged"], short.json["steps"]) == (0, False, 100)
    assert short.json["coefficients"]["area"] == pytest.approx(17.380132, abs=5e-7)
    assert short.json["stderr"] == {"area": None}
    assert tl.load(tmp_path / "m").predict({"area": [2.8]}).prediction == pytest.approx([54.194158])
    assert fit("--lr", 0.01, "--epochs", 5, "--batch-size", 3).json["steps"] == 15
    unfinished = fit("--lr", 0.01, "--out", tmp_path / "none")
    assert (unfinished.code, unfinished.json["converged"]) == (1, False)
    assert not (tmp_path / "none").exists()
    finished = fit("--lr", 0.1, "--no-intercept")
    assert (finished.code, finished.json["converged"]) == (0, True)
    assert finished.json["coefficients"]["area"] == pytest.approx(19.02325)


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [3, 2000])
def test_a_run_on_dependent_columns_shows_its_own_coefficients(command, write, tmp_path, epochs):
    data = write("a,b,y\n-1,-3,0\n0,0,2\n1,3,1\n0.5,1.5,4\n")
    fit = "fit", data, "--target", "y", "--lr", 0.1, "--epochs", epochs
    found = command(*fit, "--json", "--out", tmp_path / "m").json
    assert found["converged"] == (epochs == 2000)
    a, b = found["coefficients"].values()
    assert b == pytest.approx(3 * a)  # as steps from zero keep them; the exact fit has a third
    rows = [line.split() for line in command(*fit).out.splitlines()[2:5]]
    assert [float(row[1]) for row in rows] == pytest.approx([found["intercept"], a, b], rel=1e-6)
    assert {row[2] for row in rows[1:]} == {"–"}
    for arguments in fit, ("show", tmp_path / "m"):
        rows = [line.split(",") for line in command(*arguments, "--format", "csv").out.splitlines()]
        assert [float(row[1]) for row in rows[1:]] == [found["intercept"], a, b]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "prcie"], "Did you mean 'price'?"),
        (["--drop", "aera"], "Did you mean 'area'?"),
        (["--drop", "area"], "no usable column"),
        (["--features", "price"], "is the target"),
        (["--lr", 0.17, "--epochs", 100], "stable below 0.1674"),
        (["--batch-size", 2], "need --lr"),
        (["--device", "cuda:99"], "not available"),
        (["--holdout", 0.01], "leaves 8 rows to fit and 0"),
        (["--degree", 0], "--degree"),
        (["--l2", -1], "--l2"),
        (["--out", "no/such/folder/m"], "folder does not exist"),
    ],
)
def test_bad_options(command, houses_csv, options, message):
    outcome = command("fit", houses_csv, "--target", "price", *options)
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err


def test_a_text_target_and_an_absent_file(command, write, tmp_path):
    assert (
        "holds text, such as 'a'" in command("fit", write("x,y\n1,a\n2,b\n"), "--target", "y").err
    )
    assert "No such file" in command("fit", tmp_path / "absent", "--target", "y").err


@pytest.mark.parametrize(
    ("options", "flags", "in_python", "in_flags"),
    [
        ({"degree": 0}, ["--degree", 0], "^degree is 0", "Error: --degree is 0"),
        ({"skip_rows": -1}, ["--skip-rows", -1], "^skip_rows is -1", "Error: --skip-rows is -1"),
        ({"l2": -1}, ["--l2", -1], "^l2 is -1", "Error: --l2 is -1"),
        ({"holdout": 0.01}, ["--holdout", 0.01], "^holdout=0.01 leaves", "--holdout 0.01 leaves"),
        ({"sheet": "a"}, ["--sheet", "a"], "Leave out sheet=", "Leave out --sheet."),
        ({"drop": "drop="}, ["--drop", "drop="], "no column 'drop='", "no column 'drop='"),
    ],
)
def test_an_option_is_named_as_it_is_typed(
    command, houses_csv, options, flags, in_python, in_flags
):
    assert in_flags in command("fit", houses_csv, "--target", "price", *flags).err
    with pytest.raises(tl.InputError, match=in_python):
        tl.fit_table(houses_csv, "price", **options)


def test_notices_name_options_as_they_are_typed(command, write):
    path = write("k,y\nLeeds,1\nLEEDS,2\nYork,4\n")
    assert "--spellings keep" in command("fit", path, "--target", "y", "--json").json["notices"][0]
    assert "spellings='keep'" in tl.fit_table(path, "y").notices[0]


def test_wide_characters_line_up_and_markup_stays_text(command, write):
    path = write("面積,[bold]:smile:,y\n1,0,3\n2,1,5.1\n3,0,6\n4,5,9\n7,1,2\n")
    header, rule, *rows = command("fit", path, "--target", "y").out.splitlines()[:5]
    assert [row.split()[0] for row in rows] == ["(intercept)", "面積", "[bold]:smile:"]
    assert {len(line.replace("面積", "wide")) for line in (header, rule, *rows)} == {len(rule)}
