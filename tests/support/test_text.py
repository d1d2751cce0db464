"""Results can be printed whatever the encoding of stdout, as in a pipe on Windows."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch

import torch_linreg as tl

AREA, TOWN = "площадь", "城市"
ENCODINGS = ["cp1252", "ascii"]


def printed(value, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(stream):
        print(value)
        print([value])
        assert sys.stdout is stream
    assert (stream.encoding, stream.errors) == (encoding, "strict")
    stream.seek(0)
    return stream.read()


@pytest.fixture(scope="module")
def results():
    rng = np.random.default_rng(0)
    x = rng.normal(size=90)
    y = x + rng.normal(size=90)
    columns = {AREA: x, TOWN: ["Łódź", "北京", "Köln"] * 30}
    table = tl.fit_table(columns | {"цена": y}, "цена", holdout=0.2, holdout_by=AREA)
    classes = tl.fit_table(columns | {"y": np.where(y > 0, "да", "нет")}, "y", cost="logistic")
    w = torch.linspace(1, 2, 3, dtype=torch.float64, requires_grad=True)
    report = tl.check_gradients(lambda вес: (вес**2).sum() / 2, [w], lambda w: [2 * w])
    return {
        "Fit": tl.fit(x, y),
        "Huber": tl.fit(x, y, cost="huber"),
        "TableFit": table,
        "TableModel": classes.model,
        "Summary": classes.summary(),
        "CoefficientTable": table.inference(),
        "JointTest": classes.test(TOWN),
        "Holdout": table.holdout,
        "Diagnostics": table.diagnostics,
        "Predictions": classes.predict({AREA: [0.0], TOWN: ["東京"]}),
        "Report": report,
        "Finding": report.findings[0],
        "History": tl.train(tl.LinearModel(1), x, y, lr=0.1, epochs=2),
    }


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_result_prints_with_its_numbers(results, encoding):
    def decimals(text):
        return [word for word in text.split() if word.replace(".", "", 1).isdecimal()]

    for name, result in results.items():
        assert decimals(printed(result, encoding)) == decimals(printed(result, "utf-8")), name


def test_only_what_the_encoding_lacks_is_spelled_out(results):
    whole, western, plain = (printed(results["TableFit"], e) for e in ["utf-8", *ENCODINGS])
    assert all(word in whole for word in (AREA, "R²", "───", "Łódź"))
    assert all(word in western for word in (ascii(AREA)[1:-1], "R²", "---", r"\u0141ód"))
    assert "R^2" in plain
    assert printed(results["JointTest"], "ascii").startswith("chi^2(2) = ")


def test_columns_stay_in_line(results):
    lines = printed(results["TableFit"], "ascii").splitlines()
    rule = next(at for at, line in enumerate(lines) if line.startswith("---"))
    assert len({len(line) for line in lines[rule - 1 : rule + 5]}) == 1


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("arguments", [["fit", "--help"], ["example"], ["gradcheck"]])
def test_the_command_prints_into_any_pipe(command, encoding, arguments):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(stream):
        assert command(*arguments).code == 0
    stream.seek(0)
    text = stream.read()
    assert len(text) > 100
    assert "\\" not in text


@pytest.mark.slow
def test_a_table_is_fitted_into_an_ascii_pipe(write):
    data = write(f"{AREA},y\n1,2\n2,5\n3,5\n4,9\n")
    ended = subprocess.run(
        [sys.executable, "-m", "torch_linreg", "fit", data, "--target", "y"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        check=True,
    )
    assert ascii(AREA)[1:-1] in ended.stdout.decode("ascii")
