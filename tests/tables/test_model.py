import csv
import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import torch_linreg as tl

TRAINING = "a,b,kind,y\n0,0,p,0\n1,0,q,4\n0,1,q,13\n2,1,p,12\n3,5,p,53\n1,1,q,14\n"


@pytest.fixture
def model(write, tmp_path, device):
    tl.fit_table(write(TRAINING, "training.csv"), "y", device=device).save(
        tmp_path / "m.safetensors"
    )
    return tmp_path / "m.safetensors"


def rows_of(outcome):
    assert outcome.code == 0, outcome.err
    return list(csv.reader(io.StringIO(outcome.out)))


def test_names_missing_numbers_and_unseen_levels(command, model, write):
    outcome = command("predict", model, write("Kind,b,a\nQ,0,1\np,,1\nnew,1,0\n"))
    header, *rows = rows_of(outcome)
    assert header == ["Kind", "b", "a", "prediction"]
    assert [row[:3] for row in rows] == [["Q", "0", "1"], ["p", "", "1"], ["new", "1", "0"]]
    assert [row[3] and float(row[3]) for row in rows] == [pytest.approx(4), "", pytest.approx(11.5)]
    assert "'new'" in outcome.err


def test_one_column_with_gaps_and_an_interval(command, houses_csv, write, tmp_path):
    command("fit", houses_csv, "--target", "price", "--out", tmp_path / "m")
    new = write('area\n\n2.8\nNA\n""\n\n')
    assert (
        command("predict", tmp_path / "m", new, "--interval", 0.95, "--out", tmp_path / "p").out
        == ""
    )
    header, gap, row, *gaps = csv.reader((tmp_path / "p").read_text().splitlines())
    assert header == ["area", "prediction", "lower", "upper"]
    assert list(map(float, row)) == pytest.approx([2.8, 56.600775, 52.331738, 60.869813])
    assert [gap, *gaps] == [["", "", "", ""], ["NA", "", "", ""], ["", "", "", ""]]


def test_text_that_a_spreadsheet_would_run_stays_text(command, model, write):
    notes = ["=1+1", "+cmd|x", "-2+3", "@SUM(1)", " =1", "-1.5", "-1,5", 'say "hi",\nthere']
    text = io.StringIO()
    header = ["a", "b", "kind", "=note", "prediction"]
    csv.writer(text).writerows([header, *([-1, 0, "p", note, "old"] for note in notes)])
    header, *rows = rows_of(command("predict", model, write(text.getvalue())))
    assert header[3:] == ["'=note", "prediction_input", "prediction"]
    assert [row[3] for row in rows] == [f"'{note}" for note in notes[:5]] + notes[5:]
    assert {(row[0], row[4], round(float(row[5]), 9)) for row in rows} == {("-1", "old", -1)}


def test_an_ambiguous_cell_is_read_as_in_the_fitted_table(write):
    result = tl.fit_table(write("on,y\n13/01/1970,12\n01/01/1970,0\n"), "y")
    found = result.predict({"on": ["01/02/1970"]})
    assert found.prediction == pytest.approx([31])
    assert "day-first" in found.notices[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,kind\n1,p\n", "no column 'b'"), ("a,b,kind\n1,x,p\n", "row 2, column 'b': 'x'")],
)
def test_bad_input_prints_no_rows(command, model, write, text, message):
    outcome = command("predict", model, write(text))
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err


def test_format_1_loads_and_predicts():
    """Fitted to the houses with a level for the four largest; checked against statsmodels."""
    model = tl.load(Path(__file__).parents[1] / "data" / "format-1.safetensors")
    found = model.predict({"size": ["small", "large"], "area": [2.8, None]}, interval=0.95)
    expected = [[56.3571428571, np.nan], [52.2212628439, np.nan], [60.4930228703, np.nan]]
    np.testing.assert_allclose(found[:3], expected, rtol=1e-9)


def test_the_file_does_not_grow_with_the_rows(rng, tmp_path):
    def size(rows):
        x, y = rng.normal(size=(2, rows))
        tl.fit_table({"x": x, "y": y}, "y").save(tmp_path / "m")
        return (tmp_path / "m").stat().st_size

    assert size(90_000) < size(90) + 100 < 3000


@pytest.mark.slow
def test_damage_anywhere_is_an_error_or_harmless(model, write):
    content, new = model.read_bytes(), {"a": [1], "b": [2], "kind": ["q"]}
    for at in range(0, len(content), 5):
        with pytest.raises(tl.InputError, match="damaged"):
            tl.load(write(content[:at], "cut"))
        flipped = write(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :], "flipped")
        try:
            loaded = tl.load(flipped)
        except tl.InputError:
            continue
        assert loaded.predict(new).prediction == pytest.approx([24])


def test_newer_foreign_and_absent_files(model, write, tmp_path):
    newer = model.read_bytes().replace(b'"format_version":"3"', b'"format_version":"4"')
    with pytest.raises(tl.InputError, match=r"version 4, newer.*Upgrade"):
        tl.load(write(newer, "newer"))
    with pytest.raises(tl.InputError, match="not a torch_linreg model"):
        tl.load(write(safetensors.torch.save({"weight": torch.ones(1)}), "foreign"))
    with pytest.raises(tl.InputError, match="no such file"):
        tl.load(tmp_path / "absent")


def test_inputs_are_never_overwritten(command, model, write, tmp_path):
    data, before = write(TRAINING), model.read_bytes()
    (tmp_path / "link").symlink_to(data)
    for arguments in (
        ["fit", data, "--target", "y", "--out", tmp_path / "link"],
        ["predict", model, data, "--out", data],
        ["predict", model, data, "--out", model],
    ):
        assert "is an input" in command(*arguments).err
    with pytest.raises(tl.InputError, match="is an input"):
        tl.fit_table(data, "y").save(data)
    assert (data.read_text(), model.read_bytes()) == (TRAINING, before)


def test_a_full_disk_leaves_the_earlier_model_whole(command, model, houses_csv, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, files = model.read_bytes(), set(model.parent.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in command("fit", houses_csv, "--target", "price", "--out", model).err
    assert (model.read_bytes(), set(model.parent.iterdir())) == (before, files)


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        ("x;y\n1.200,5;1200,5\n950,0;950\n", "x\n1.200\n", 1200),
        ("x;y\n1.200,5;1200,5\n950,0;950\n", "x\n1,5\n2\n", 1.5),
        ("x,y\n1.5,1.5\n2,2\n", "x;id\n1.125;a\n", 1.125),
        ("x,y\n1.5,1.5\n2,2\n", 'x,tags\n1.125,"1,2"\n', "ambiguous"),
        ("x,y\n10%,10\n30%,30\n", "x\n20\n", 20),
        ("x,y\n10%,10\n30%,30\n", "x\n0.2\n", "another unit"),
        ("x,y\n0.1,10\n0.3,30\n", "x\n20%\n", "another unit"),
        ("x,y\n$10,10\n$30,30\n", "x\n¥20\n", "another unit"),
    ],
)
def test_the_model_remembers_how_its_numbers_were_written(write, fitted, new, expected):
    result, path = tl.fit_table(write(fitted), "y"), write(new, "new.csv")
    if isinstance(expected, str):
        with pytest.raises(tl.InputError, match=expected):
            result.predict(path)
    else:
        assert result.predict(path).prediction[0] == pytest.approx(expected)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_table_that_a_folder_links_to_is_an_input(command, model, write, tmp_path, link):
    data, folder = write(TRAINING), tmp_path / "folder"
    folder.mkdir()
    link(folder / "part.csv", data)
    for arguments in ["predict", model, folder], ["fit", folder, "--target", "y"]:
        assert "is an input" in command(*arguments, "--out", data).err
    assert data.read_text() == TRAINING
    for _ in range(2):
        assert command("fit", folder, "--target", "y", "--out", folder / "m.safetensors").code == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
@pytest.mark.parametrize(("name", "unbuffered"), [("predict", "1"), ("predict", ""), ("fit", "1")])
def test_output_that_is_cut_short_is_an_error(model, write, tmp_path, name, unbuffered):
    data = write(TRAINING + "1,1,q,14\n" * 2000)
    arguments = [model, data] if name == "predict" else [data, "--target", "y", "--json"]
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))\n"
    script += "from torch_linreg.cli import main; main()"
    with (tmp_path / "out").open("wb") as out:
        outcome = subprocess.run(
            [sys.executable, "-B", "-c", script, name, *arguments],
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert outcome.returncode == 1
    assert outcome.stderr.splitlines()[-1].startswith("Error: Cannot write the output: File too")
    assert "Traceback" not in outcome.stderr


def test_an_unseen_level_gets_a_prediction_but_no_interval(reference):
    table = pd.read_csv(reference("studies/Fatalities.csv"))
    formula = "I(fatal / pop * 1e4) ~ beertax + state"
    left_out = table.state.isin(["al", "wy"])
    found = tl.fit_table(table[~left_out], formula=formula).predict(table, interval=0.95)
    assert np.isfinite(found.prediction).all()
    assert np.isnan(found.lower).tolist() == np.isnan(found.upper).tolist() == left_out.tolist()
    assert "and no interval: 'al', 'wy'" in found.notices[0]
    holdout = tl.fit_table(table, formula=formula, holdout_by="state").holdout
    assert holdout.unseen == holdout.rows > 0
    assert np.isnan(holdout.coverage)
