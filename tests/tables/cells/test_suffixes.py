"""Units and flags after a number."""

import pytest
from numpy.testing import assert_allclose
from reading import read

import torch_linreg as tl

MANY = [f"{10 + at}.5" for at in range(12)]


def table(cells):
    return {"x": cells * 2, "y": list(range(2 * len(cells)))}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1000 CC", "1200 CC"], [1000, 1200]),
        (["1,248.5 CC", "998cc", "0", "1200"], [1248.5, 998, 0, 1200]),
        (["5kg", "-6.5 KG", "7\xa0Kg"], [5, -6.5, 7]),
        (["1 year", "2 years"], [1, 2]),
        (["1,5 m²", "2 m²"], [1.5, 2]),
        (["12 sq ft", "14 sq ft"], [12, 14]),
        (["20°C", "21°C", "22°C"], [20, 21, 22]),
        (["5 l/100km", "6.5 l/100km"], [5, 6.5]),
        (["$5M", "$7.5M", "$8M"], [5, 7.5, 8]),
        (["5 s", "7 s"], [5, 7]),
        ([f"{cell}XY" for cell in MANY], list(map(float, MANY))),
    ],
)
def test_a_unit(cells, expected):
    cells = [*cells, *cells[:1]]  # so that most have it
    assert read(table(cells))[1][: len(expected), 0].tolist() == expected
    assert "with a unit" in tl.fit_table(table(cells), "y").notices[0]


@pytest.mark.parametrize(
    "cells", [["3 ", "5 p", "7 bep", "9 s"], ["3 e", "5 p", "7 p", "9 b"], ["3", "5*", "7", "9#"]]
)
def test_flags_are_dropped_with_a_notice(cells):
    assert read(table([*cells, ": c"]))[1][:, 0].tolist() == [3, 5, 7, 9] * 2
    assert "Flags dropped from numbers in 'x'" in tl.fit_table(table(cells), "y").notices[0]


@pytest.mark.parametrize(
    "cells",
    [
        ["2WD", "4WD"],
        ["24h", "48h"],
        ["1st", "2nd", "3rd"],
        ["1980s", "1990s", "2000s"],
        ["1A", "1B", "2A"],
        ["11 am", "12 pm", "1 pm"],
        ["500 ml", "1 L", "2 L"],
        ["5 s", "3 d"],
        ["1 year", "2 years", "10+ years"],
        [f"{year} {term}" for year in range(2000, 2012) for term in ("Fall", "Spring")],
        [f"{row}{seat}" for row in range(1, 13) for seat in "GL"],
    ],
)
def test_codes_and_a_few_sizes_stay_levels(cells):
    assert len(tl.fit_table(table(cells), "y").model.features[0].levels) == len(cells)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{cell} kmpl" for cell in MANY] + ["9 km/kg"], "different units, such as .*'9 km/kg'"),
        ([f"{cell} MW" for cell in MANY] + ["9 mW"], "different units, such as .*'9 mW'"),
        (["5k", "6k", "700"], "'700' and the earlier '5k' are in different units"),
        (["1.5 bn", "2 bn", "500000000"], "different units"),
        (["1 Lac", "2 Lac", "50000"], "different units"),
        (["50 p", "75 p", "80 p", "£1.50"], "different units"),
        ([f"{cell}p" for cell in MANY] + ["£4.50"], "different units"),
        ([f"{cell} mg" for cell in MANY] + ["4 Mg"], "different units"),
        ([f"{cell}g" for cell in MANY] + ["4kg"], "different units"),
        (["10", "11", "12o"], "'12o' is not a number"),
        (["10", "11", "1.2 kg"], "'1.2 kg' is not a number"),
    ],
)
def test_mixed_units_are_never_one_number(cells, message):
    with pytest.raises(tl.InputError, match=message):
        tl.fit_table(table(cells), "y", features="x")


def test_mixed_units_that_were_not_asked_for_are_text():
    result = tl.fit_table(table([f"{cell} kmpl" for cell in MANY] + ["9 km/kg"]), "y")
    assert "'x' has numbers in different units" in result.notices[0]
    assert len(result.model.features[0].levels) == 13


def test_a_unit_alone_is_a_missing_number():
    assert read(table(["74 bhp", " bhp", "90 bhp"]))[1][:, 0].tolist() == [74, 90] * 2


def test_a_model_remembers_the_unit(tmp_path):
    tl.fit_table({"x": ["1 kg", "2 kg", "3 kg"], "y": [2, 4, 6]}, "y").save(tmp_path / "m")
    with_unit, bare = tl.load(tmp_path / "m"), tl.fit_table({"x": [1, 2], "y": [2, 4]}, "y")
    for model, cell in (with_unit, "4 KG"), (with_unit, "4"), (bare, "4 p"):
        assert_allclose(model.predict({"x": [cell]}).prediction, [8])
    millions = tl.fit_table({"x": ["1 million", "2 million"], "y": [2, 4]}, "y")
    for model, cell in (with_unit, "4 lb"), (with_unit, "4 p"), (bare, "4k"), (millions, "4000000"):
        with pytest.raises(tl.InputError, match="another unit than the fitted table"):
            model.predict({"x": [cell]})
