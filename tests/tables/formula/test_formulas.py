"""Formulas, against statsmodels, which reads them with patsy."""

import time

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import torch_linreg as tl
from torch_linreg.support.files import read_archive, write_archive

BIKE = "cnt ~ yr + C(season) + C(hr)*workingday + C(weathersit) + temp + hum + windspeed"


@pytest.fixture
def table(rng):
    found = pd.DataFrame({name: rng.uniform(1, 9, 400) for name in ("x", "z", "floor area")})
    found["a"], found["b"] = rng.choice(list("pqr"), 400), rng.choice(list("st"), 400)
    found["n"] = rng.integers(1, 5, 400)
    found["y"] = np.exp(0.2 * found.x + 0.3 * (found.a == "q") + rng.normal(0, 0.3, 400))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *[
            (same, same)
            for same in [
                "x + a",
                "a * x",
                "a * b * x",
                "a:b",
                "a:x",
                "0 + a:b",
                "0 + x + a + b",
                "a * b - 1",
                "a * b - a",
                "a / x",
                "x + a:b:x",
                "a:b + b:C(n)",
                "(x + z + a)**2",
                "C(n) * z + n:x",
                "np.log(x) + I(x**2) + np.sqrt(z + 1):b",
                "I(x * z - x / z) + np.abs(-x + 3) + np.sin(2 * np.pi * x / 9)",
                "bs(x, df=4)",
                "bs(x, df=7) * b",
                "bs(np.log(x), knots=[1, 1.5], degree=2) + bs(z, 3, degree=1)",
                "I(x > 4):z",
                "0 + I(x > 4)",
                "z + I(x > 4):z + a * I(z <= 2)",
                "Q('floor area')",
                "1",
            ]
        ],
        (". - z", "x + Q('floor area') + a + b + n"),
        (". + C(n)", "x + z + Q('floor area') + a + b + C(n)"),
        ("(. - z - n - `floor area`)^2", "(x + a + b)**2"),
        ("log(`Floor Area`) + I(X^2 + 1)", "np.log(Q('floor area')) + I(x**2 + 1)"),
        ("x %in% a", "a:x"),
        ("I(x > 4) + factor(n) + a + C(a)", "I(1.0 * (x > 4)) + C(n) + a"),
        ("bs(x, knots = c(3, 5))", "bs(x, knots=[3, 5])"),
    ],
)
def test_the_fit_and_its_saved_predictions(table, tmp_path, ours, theirs):
    result, peer = tl.fit_table(table, formula=f"y ~ {ours}"), smf.ols(f"y ~ {theirs}", table).fit()
    found = result.fit.inference()
    assert not result.fit.dependent
    assert_allclose(np.sort(found.stderr), np.sort(peer.bse), rtol=1e-8)
    assert_allclose(np.sort(found.estimate), np.sort(peer.params), rtol=1e-7)
    result.save(tmp_path / "m")
    new = table[::7].drop(columns="y")
    predicted = tl.load(tmp_path / "m").predict(new, interval=0.9)
    expected = peer.get_prediction(new).summary_frame(0.1)
    assert_allclose(predicted.prediction, expected["mean"])
    assert_allclose(predicted.upper, expected.obs_ci_upper)


@pytest.mark.parametrize(
    "spelled",
    [
        "C(a, Treatment('q'))",
        'C(a, Treatment(reference="q"))',
        "C(a, contr.treatment(base='q'))",
        "C(a, ref='q')",
        "relevel(factor(a), ref = 'q')",
    ],
)
def test_a_chosen_reference(table, spelled):
    found = tl.fit_table(table, formula=f"y ~ {spelled} + a:x + x + C(n, Treatment(3))")
    peer = smf.ols("y ~ C(a, Treatment('q')) * x + C(n, Treatment(3))", table).fit().params
    assert found.fit.names == ["a=p", "a=r", "x", "n=1", "n=2", "n=4", "a=p:x", "a=r:x"]
    assert_allclose(found.fit.coef, peer.iloc[[1, 2, 6, 3, 4, 5, 7, 8]])


def test_names_that_python_could_not_have(table):
    names = {"x": "Sepal.Length", "z": "lambda", "a": "class", "n": "a (b)' ~ ^"}
    odd = table.rename(columns=names).replace({"q": "(0, 5]"})
    formula = "y ~ log(Sepal.Length) + I(lambda^2) + C(class, ref='(0, 5]') + exp(`a (b)' ~ ^`)"
    peer = smf.ols("y ~ np.log(x) + I(z**2) + a + np.exp(n)", table).fit()
    result = tl.fit_table(odd, formula=formula)
    assert result.fit.names[:2] == ["log(Sepal.Length)", "I(lambda ** 2)"]
    assert_allclose(result.predict(odd).prediction, peer.fittedvalues)


@pytest.mark.parametrize(
    ("target", "back"),
    [
        ("np.log(y)", np.exp),
        ("np.log1p(y)", np.expm1),
        ("np.log10(2 * y + 1)", lambda h: (10**h - 1) / 2),
        ("np.sqrt(y / 4)", lambda h: 4 * h**2),
        ("np.log(y / 10**3 + 1 / 2)", lambda h: 1000 * (np.exp(h) - 0.5)),
        ("np.log(y + -0.01)", lambda h: np.exp(h) + 0.01),
        ("I(y - x)", lambda h: h),
    ],
)
def test_a_target_is_predicted_in_its_own_units(table, target, back):
    found = tl.fit_table(table, formula=f"{target} ~ x + a").predict(table[["x", "a"]], 0.5)
    expected = smf.ols(f"{target} ~ x + a", table).fit().get_prediction().summary_frame(0.5)
    assert_allclose(found.prediction, back(expected["mean"]))
    assert_allclose(found.lower, back(expected.obs_ci_lower))


@pytest.mark.parametrize("formula", ["log(y) ~ x", "y ~ log(x)", "y ~ a:log10(x)", "y ~ I(1 / x)"])
def test_a_value_with_no_logarithm_names_its_row(command, write, formula):
    path = write("x,a,y\n1,p,2\n\n2,q,3\n,p,1\n0,p,0\n4,q,9\n5,p,9\n")
    code, _, err = command("fit", path, "--formula", formula)
    assert code == 1
    assert "data.csv, row 6, column" in err


def test_so_it_does_at_prediction_but_not_in_an_absent_row(table):
    table.loc[3, ["x", "n"]] = -2, 0
    result = tl.fit_table(table, formula="y ~ log(x)", weights="n")
    with pytest.raises(tl.InputError, match=r"row 4, column 'x'.*-2 is not positive"):
        result.predict(table)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ x +", "Cannot read"),
        ("y ~", "Cannot read"),
        ("y ~ (x", "Cannot read"),
        ("y ~ x | a", "Cannot read"),
        ("y ~ x ~ z", "Cannot read"),
        ("y ~ 2:x", "Cannot read"),
        ("y ~ floor area", "no column 'floor'"),
        ("x + z", "one target"),
        ("y + z ~ x", "one target"),
        ("y ~ . - zz", "no column 'zz'"),
        ("y ~ log(a)", "must be numbers"),
        ("y ~ log(y)", "is the target"),
        ("y ~ poly(x, 2)", r"poly\(x, 2\) is not allowed"),
        ("y ~ log(x, 10)", "not allowed"),
        ("y ~ log(2)", "uses no column"),
        ("y ~ C(a, Sum)", "only a reference level"),
        ("y ~ C(a, levels=['p'])", "wrong arguments"),
        ("y ~ C(a, ref='w')", "no level 'w'"),
        ("y ~ C(a, ref='p') + C(a, ref='q'):x", "second reference"),
        ("y ~ bs(x, df=2)", "from 3 to 100"),
        ("y ~ bs(x, knots=[20])", "knots to lie between"),
        ("y ~ 0", "no usable column"),
        ("y ~ (x + z + a + b + n)**30", "multiplies out"),
        ("y ~ (x + z)**999999999", "multiplies out"),
        ("y ~ x + x^2", r"Write I\(x\^2\)"),
        ("C(n) ~ x", "is the target"),
        ("y ~ " + " * ".join(f"I(x + {k})" for k in range(40)), "multiplies out"),
        ("y ~ C(x) * C(z)", "the limit is 10,000"),
        ("y ~ I(9**9**9**9 * x)", "not a finite number"),
    ],
)
def test_what_is_refused(table, formula, words):
    with pytest.raises(tl.InputError, match=words):
        tl.fit_table(table, formula=formula)


@pytest.mark.parametrize("shape", ["y ~ {}", "y ~ I({})", "{} ~ x", "y ~ C(a, {})", "y ~ {{{}}}"])
@pytest.mark.parametrize(
    "code", ["time.sleep(0)", "__import__('time').sleep(0)", "[time.sleep(0) for _ in x]", "x.T"]
)
def test_a_formula_is_never_run(table, monkeypatch, shape, code):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it ran"))
    with pytest.raises(tl.InputError):
        tl.fit_table(table, formula=shape.format(code))


def test_nor_is_one_from_a_model_file(table, tmp_path):
    tl.fit_table(table, formula="y ~ log(x)").save(path := tmp_path / "m")
    version, description, tensors = read_archive(path, "model", 3)
    description["derived"]["log(x)"] = ["load", "x"]
    write_archive(path, "model", version, description, tensors)
    with pytest.raises(tl.InputError, match="not allowed"):
        tl.load(path)


def test_a_target_or_a_formula(command, houses_csv):
    assert command("fit", houses_csv).code == 2
    both = command("fit", houses_csv, "--target", "price", "--formula", "price ~ area")
    assert "either --target" in both.err
    assert "to --formula" in command("fit", houses_csv, "--target", "price ~ area").err
    assert "I(x**2)" in command("fit", houses_csv, "--formula", "price ~ .", "--degree", 2).err


def test_gaps_are_dropped_or_filled(table):
    table.loc[:9, "x"], table.loc[20:, "floor area"] = np.nan, np.nan
    dropped = tl.fit_table(table, formula="y ~ I(x > 3) + bs(x, df=4)")
    assert dropped.missing == {"x": 10}
    assert np.isnan(dropped.predict(table).prediction).sum() == 10
    filled = tl.fit_table(table, formula="y ~ bs(x, df=4)", missing="fill").predict(table)
    assert_allclose(filled.prediction[:10], table.y[:10].mean())
    assert_allclose(filled.prediction[10:], smf.ols("y ~ bs(x, df=4)", table[10:]).fit().predict())


def test_a_spline_goes_on_beyond_its_range_with_a_notice(table):
    result = tl.fit_table(table.assign(y=table.x**3), formula="y ~ bs(x, df=5)")
    found = result.predict({"x": [0, 5, 10]})
    assert_allclose(found.prediction, [0, 125, 1000], atol=1e-8)
    assert found.notices[0].startswith("Rows beyond the fitted range of bs(x, df=5)")


def test_knots_at_a_tied_end_are_left_out(table):
    result = tl.fit_table(table.assign(x=table.x.clip(5, 8)), formula="y ~ bs(x, df=6)")
    assert (len(result.fit.names), result.fit.dependent) == (5, [])


@pytest.mark.parametrize(("cost", "rmse"), [("squares", 106.359), ("poisson", 73.390)])
def test_the_bike_forecast(reference, cost, rmse):
    table = pd.read_csv(reference("real/bike_hour.csv"))
    past, future = table[:13_915], table[13_915:]
    found = tl.fit_table(past, formula=BIKE, cost=cost).predict(future).prediction
    assert np.sqrt(np.mean((found - future.cnt) ** 2)) == pytest.approx(rmse, abs=5e-4)


@pytest.mark.parametrize(
    ("target", "predicted"),
    [("log(y + 1)", "y"), ("log(1 / y)", "(1 / y)"), ("log(y/z)", "(y / z)")],
)
def test_the_summary_says_what_is_predicted(table, target, predicted):
    assert f"turned back to {predicted}, " in str(tl.fit_table(table, formula=f"{target} ~ x"))


def test_one_term_marks_a_columns_gaps(table):
    table.loc[:9, "x"] = np.nan
    result = tl.fit_table(table, formula="y ~ x + I(x^2) + I(x * z)", missing="fill")
    assert result.fit.names == ["x", "x=(missing)", "I(x ** 2)", "I(x * z)"]


def test_a_break_at_a_date(table):
    table["day"] = (np.datetime64("2024-01-01") + np.arange(400)).astype(str)
    found = tl.fit_table(table, formula="y ~ I(day >= '2024-02-01')")
    assert found.fit.coef[0] == pytest.approx(table.y[31:].mean() - table.y[:31].mean())


def test_a_reference_class(table):
    plain = tl.fit_table(table, formula="b ~ x", cost="logistic")
    other = tl.fit_table(table, formula="relevel(b, ref='t') ~ x", cost="logistic")
    assert_allclose(other.predict(table).prediction, 1 - plain.predict(table).prediction)
    found = tl.fit_table(table, formula="C(n, ref=3) ~ x", cost="softmax")
    assert (found.model.classes[0], found.model.coefficients["3"]) == ("3", {"x": 0})


def test_a_rate_by_weights_is_an_offset(table, rng):
    table["claims"] = rng.poisson(table.z * table.y)
    found = tl.fit_table(table, formula="I(claims / z) ~ x", cost="poisson", weights="z")
    peer = smf.poisson("claims ~ x", table, offset=np.log(table.z)).fit(disp=0)
    assert_allclose(found.to_frame()[["estimate", "stderr"]].T, [peer.params, peer.bse])


def test_a_file_that_lacks_a_part_is_refused(table, tmp_path):
    tl.fit_table(table, "y").save(path := tmp_path / "m")
    version, description, tensors = read_archive(path, "model", 3)
    del description["inputs"]
    write_archive(path, "model", version, description, tensors)
    with pytest.raises(tl.InputError, match="Fit it again"):
        tl.load(path)
