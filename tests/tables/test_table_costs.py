"""Costs and chosen penalties, from a table to a saved model and its predictions."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from launching import finish, torchrun
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso
from sklearn.metrics import log_loss

import torch_linreg as tl


@pytest.fixture
def table(rng):
    found = pd.DataFrame({"x": 50 + 10 * rng.normal(size=400), "g": rng.choice(list("pqr"), 400)})
    h = (found.x - 50) / 10 + (found.g == "q")
    return found.assign(
        passed=np.where(h + rng.logistic(size=400) > 0, "yes", "no"),
        grade=np.array(["=c", "b", "a"])[np.digitize(h + rng.logistic(size=400), [-0.5, 1])],
        count=rng.poisson(np.exp(h / 2)),
        amount=h + rng.standard_t(3, 400),
    )


@pytest.fixture
def fitted(command, table, tmp_path):
    """The command's JSON, and the predictions of the model that it saved."""

    def run(target, *options):
        data, model = tmp_path / "t.csv", tmp_path / "m"
        table.to_csv(data, index=False)
        fit = ["fit", data, "--target", target, "--features", "x,g", *options]
        found = command(*fit, "--json", "--out", model)
        assert found.code == 0, found.err
        return found.json, pd.read_csv(io.StringIO(command("predict", model, data).out))

    return run


def test_a_yes_or_no_target(fitted, table):
    table.loc[:4, "passed"], table.loc[5:9, "passed"] = ["", "NA", "?", "", "n/a"], " YES"
    report, predicted = fitted("passed", "--cost", "logistic")
    used = table[5:].assign(y=lambda t: 1 * (t.passed != "no"))
    exact = smf.logit("y ~ x + g", used).fit(disp=0, tol=1e-13)
    assert (report["classes"], report["rows_dropped"]) == (["no", "yes"], 5)
    assert report["coefficients"]["x"] == pytest.approx(exact.params.x, rel=1e-9)
    assert report["stderr"]["g=q"] == pytest.approx(exact.bse["g[T.q]"], rel=1e-7)
    assert_allclose(predicted.prediction, exact.predict(table), rtol=1e-9)
    assert (predicted["class"] == np.where(exact.predict(table) > 0.5, "yes", "no")).all()


def test_classes_stay_text(fitted, table):
    report, predicted = fitted("grade", "--cost", "softmax")
    exact = smf.mnlogit("y ~ x + g", table.assign(y=pd.factorize(table.grade, sort=True)[0]))
    exact = exact.fit(disp=0, tol=1e-13)
    assert report["coefficients"]["b"]["x"] == pytest.approx(exact.params.loc["x", 1], rel=1e-9)
    assert_allclose(predicted.filter(like="probability_"), exact.predict(), rtol=1e-9)
    assert (
        predicted.prediction == np.array(["'=c", "a", "b"])[exact.predict().argmax(axis=1)]
    ).all()


def test_rates_and_quantiles(fitted, table):
    exact = smf.poisson("count ~ x + g", table).fit(disp=0, tol=1e-13)
    assert_allclose(fitted("count", "--cost", "poisson")[1].prediction, exact.predict(), rtol=1e-9)
    report, predicted = fitted("amount", "--cost", "quantile:0.9")
    assert report["cost"] == "quantile:0.9"
    assert (table.amount < predicted.prediction).mean() == pytest.approx(0.9, abs=0.01)


def test_a_saved_classifier_in_python(table, tmp_path):
    result = tl.fit_table(table, "grade", features="x", cost=tl.costs.softmax)
    result.save(tmp_path / "m")
    model = tl.load(tmp_path / "m")
    found = model.predict({"x": [10, None, 90]})
    assert (model.cost, found.prediction.tolist()) == (tl.costs.softmax, ["=c", None, "a"])
    assert_allclose(found.probabilities["a"][[0, 2]], result.fit.predict([10, 90])[:, 1])
    with pytest.raises(tl.InputError, match=r"no intervals.*squared cost"):
        model.predict({"x": [10]}, interval=0.9)


def test_a_cost_of_ones_own_is_scored_and_saved_without_its_code(table, tmp_path):
    asked = {"features": "x,g", "holdout": 0.25}
    own = tl.fit_table(table, "amount", cost=lambda h, y: (h - y).square().mean(), **asked)
    plain = tl.fit_table(table, "amount", **asked)
    assert own.holdout.measures == pytest.approx({"mean cost": plain.holdout.rmse**2})
    own.save(tmp_path / "m")
    assert_allclose(
        tl.load(tmp_path / "m").predict(table).prediction, plain.predict(table).prediction
    )


@pytest.mark.parametrize(("target", "cost"), [("passed", "logistic"), ("grade", "softmax")])
def test_the_holdout_of_a_classifier(table, target, cost):
    result = tl.fit_table(table, target, features="x,g", cost=cost, holdout=0.25)
    is_held = np.random.default_rng([0, 0]).permutation(400) < 100
    held, found = table[is_held], result.predict(table[is_held])
    expected = log_loss(held[target], pd.DataFrame(found.probabilities))
    right = (found.classes == held[target]).mean()
    assert result.holdout.measures == pytest.approx({"log loss": expected, "accuracy": right})
    shares = table[~is_held][target].value_counts(normalize=True)
    assert result.holdout.baselines["log loss"] == pytest.approx(
        -np.log(shares[held[target]]).mean()
    )
    assert "the accuracy is" in str(result)


@pytest.mark.parametrize("as_text", [False, True])
def test_under_squares_a_boolean_is_a_number(table, write, as_text):
    data = table[["x"]].assign(y=table.passed == "yes")
    result = tl.fit_table(write(data.to_csv(index=False)) if as_text else data, "y")
    assert result.model.coefficients["x"] == pytest.approx(np.polyfit(data.x, data.y, 1)[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--target", "passed"], "--cost logistic"),
        (["--target", "grade"], "--cost softmax"),
        (["--target", "grade", "--cost", "logistic"], "--cost softmax"),
        (["--target", "count", "--cost", "logistic"], "from 0 to 1"),
        (["--target", "amount", "--cost", "poisson"], "zero or more"),
        (["--target", "amount", "--cost", "quantile:90"], "between 0 and 1"),
        (["--target", "amount", "--cost", "probit"], "--cost is 'probit'"),
        (["--target", "amount", "--l1", "auto"], "or cv"),
        (["--target", "amount", "--cost", "huber", "--lr", 0.1], "Leave one out"),
        (["--target", "amount", "--folds", "g"], "--l2 cv"),
    ],
)
def test_advice(command, table, write, options, words):
    found = command("fit", write(table.to_csv(index=False)), *options)
    assert (found.code, found.out) == (1, "")
    assert words in found.err


def test_a_held_out_target_outside_the_domain_is_located(table, write):
    row = np.random.default_rng([0, 0]).permutation(400).argmin()
    table.loc[row, "count"] = -5
    with pytest.raises(tl.InputError, match=f"row {row + 2}, column 'count'.*not -5"):
        tl.fit_table(write(table.to_csv(index=False)), "count", cost="poisson", holdout=0.25)


def test_a_leaked_column_is_named(command, table, write):
    data = write(table.assign(leak=table.passed).to_csv(index=False))
    found = command("fit", data, "--target", "passed", "--features", "x,leak", "--cost", "logistic")
    assert "separated by 'leak':" in found.err
    assert "--l2" in found.err


@pytest.mark.parametrize(("level", "named"), [("a", "'g'"), ("z", "'g=z'")])
def test_a_separated_level_is_named_or_if_it_is_the_reference_its_column(table, level, named):
    table.loc[table.index[table.passed == "no"][:3], "g"] = level
    with pytest.raises(tl.NoMinimumError, match=f"separated by {named}:"):
        tl.fit_table(table, "passed", features="x,g", cost="logistic")


def test_l1_is_on_standardised_columns(table):
    result = tl.fit_table(table, "amount", features="x,g", l1=0.1)
    X = pd.get_dummies(table[["x", "g"]], drop_first=True).astype(float)
    peer = Lasso(0.1, tol=1e-14).fit(X / X.std(ddof=0), table.amount)
    assert_allclose(result.fit.coef, peer.coef_ / X.std(ddof=0), rtol=1e-9)
    assert "l1 = 0.1, on standardised columns" in str(result)


@pytest.mark.parametrize("way", ["whole", "streamed", "by level"])
def test_folds_from_a_column(table, limits, way):
    if way == "streamed":
        limits(dense_design=0)
        limits(encoded_batch=0)
    if way == "by level":
        limits(level_gain=0)
    table.loc[3, "x"] = np.nan
    result = tl.fit_table(table[["x", "g", "grade", "amount"]], "amount", l1="cv", folds="grade")
    table = table.dropna()
    X = pd.get_dummies(table[["x", "g"]], drop_first=True).astype(float)
    expected = tl.fit(X / X.std(ddof=0), table.amount, l1="cv", folds=table.grade)
    assert result.fit.names == ["x", "g=q", "g=r"]
    assert_allclose(result.fit.path.error, expected.path.error, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--target", "grade", "--cost", "softmax", "--holdout", 0.2],
        ["--target", "amount", "--cost", "huber"],
        ["--target", "amount", "--l1", "cv"],
    ],
    ids=["softmax", "huber", "cv"],
)
def test_ranks_agree_with_one_process(command, table, port, tmp_path, options):
    table = table.sort_values("grade")  # so that a rank lacks a class
    table[:100].to_csv(tmp_path / "0.csv", index=False)
    table[100:].to_csv(tmp_path / "1.csv", index=False)
    fit = ["fit", tmp_path, "--features", "x,g", "--json", *options]
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 2, "-m", "torch_linreg", *fit))
    assert code == 0, err
    found, alone = (
        pd.json_normalize(each).select_dtypes("number")
        for each in (json.loads(out), command(*fit).json)
    )
    pd.testing.assert_frame_equal(
        found.drop(columns="steps"), alone.drop(columns="steps"), rtol=1e-7
    )


def test_a_holdout_under_ones_own_cost_is_scored_by_that_cost_alone(table):
    asked = {"features": "x,g", "holdout": 0.25}
    own = tl.fit_table(table, "count", cost=lambda h, y: (h.exp() - y * h).mean(), **asked)
    held = table[np.random.default_rng([0, 0]).permutation(400) < 100]
    rate = tl.fit_table(table, "count", cost="poisson", **asked).predict(held).prediction
    expected = np.mean(rate - held["count"] * np.log(rate))
    assert own.holdout.measures["mean cost"] == pytest.approx(expected)
    assert np.isnan(own.holdout.rmse)


@pytest.mark.parametrize(
    ("cost", "labels"),
    [("logistic", ["1", "2"]), ("softmax", ["01", "02", "03"]), ("softmax", ["1", "2", "3+"])],
)
def test_categorical_makes_classes_of_a_target_of_codes(table, write, tmp_path, cost, labels):
    source = "passed" if cost == "logistic" else "grade"
    table["code"] = table[source].map(dict(zip(sorted(set(table[source])), labels, strict=True)))
    data, asked = write(table.to_csv(index=False)), {"features": "x,g", "cost": cost}
    result = tl.fit_table(data, "code", categorical="code", **asked)
    assert_allclose(result.fit.coef, tl.fit_table(data, source, **asked).fit.coef, rtol=1e-9)
    result.save(tmp_path / "m")
    assert tl.load(tmp_path / "m").classes == labels


def test_a_stray_class_among_numbers_names_the_option(table, write):
    table["rooms"] = np.where(table["count"] < 5, table["count"], "5+")
    with pytest.raises(tl.InputError, match=r"'5\+' is not a number.*categorical"):
        tl.fit_table(write(table.to_csv(index=False)), "rooms", features="x", cost="softmax")


def test_the_command_says_when_it_ran_out_of_steps(command, table, write, monkeypatch):
    monkeypatch.setattr("torch_linreg.cli.fit.MAX_STEPS", 2)
    data = write(table.to_csv(index=False))
    found = command("fit", data, "--target", "count", "--features", "x", "--cost", "poisson")
    assert "did not converge. Give --epochs more than its 2 steps" in found.err
