"""The three meanings of weights, each against the analysis that it stands for."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import torch_linreg as tl

TARGETS = {"logistic": "up", "poisson": "n", "softmax": "band"}
COSTS = ["squares", "logistic", "poisson", "softmax", "huber", "quantile:0.3"]


@pytest.fixture
def table(rng):
    x, z, noise = rng.normal(size=(3, 120))
    y = 0.6 * x + noise * (1 + (z > 0))
    columns = {"x": x, "z": z, "y": y, "up": 1 * (y > 0), "band": np.digitize(y, [-0.5, 0.5])}
    columns |= {"n": rng.poisson(np.exp(0.5 * x)), "group": np.arange(120) % 15}
    return pd.DataFrame(columns).assign(count=rng.integers(0, 5, 120), v=rng.uniform(50, 900, 120))


def fitted(table, cost, **options):
    name = TARGETS.get(cost, "y") if isinstance(cost, str) else "y"
    return tl.fit_table(table, formula=f"{name} ~ x + z", cost=cost, **options)


@pytest.mark.slow
@pytest.mark.parametrize("cost", [*COSTS, lambda h, y: (h - y).cosh().log().mean()])
@pytest.mark.parametrize("errors", [{}, {"robust": "HC1"}, {"cluster": "group"}], ids=str)
def test_counts_give_the_statistics_of_repeated_rows(table, device, cost, errors):
    repeated = table.loc[table.index.repeat(table["count"])].reset_index(drop=True)
    counted = fitted(table, cost, weights="count", weights_are="counts", device=device, **errors)
    ours, theirs = counted.fit, fitted(repeated, cost, **errors).fit
    assert_allclose(counted.to_frame(), theirs.inference().to_frame(), rtol=1e-6)
    for name in "degrees_of_freedom", "adjusted_r2", "residual_sd", "log_likelihood", "bic":
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-7, err_msg=name)
    assert ours.measures.get("dispersion") == pytest.approx(theirs.measures.get("dispersion"))
    first_copies = ~repeated.x.duplicated().to_numpy()
    assert_allclose(ours.leverage, theirs.leverage[first_copies], rtol=1e-6)
    assert_allclose(ours.cooks_distance, theirs.cooks_distance[first_copies], rtol=1e-6)


def test_counts_of_squares_against_statsmodels(table, tmp_path):
    peer = smf.ols("y ~ x + z", table.loc[table.index.repeat(table["count"])]).fit()
    result = fitted(table, "squares", weights="count", weights_are="counts")
    assert_allclose(result.inference(robust="HC3").stderr, peer.HC3_se)
    assert_allclose([result.inference().f, result.fit.aic], [peer.fvalue, peer.aic])
    result.save(tmp_path / "m")
    found = tl.load(tmp_path / "m").predict(table, interval=0.9)
    bounds = peer.get_prediction(table).conf_int(obs=True, alpha=0.1)
    assert_allclose(np.c_[found.lower, found.upper], bounds)
    assert found.notices == []
    with pytest.raises(tl.InputError, match="Leave out weights"):
        result.fit.prediction_interval([[0, 0]], weights=[2])


@pytest.mark.parametrize("cost", ["squares", "logistic", "poisson"])
def test_sampling_weights_get_the_sandwich_whatever_their_scale(table, device, cost):
    family = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}.get(cost)
    formula = f"{TARGETS.get(cost, 'y')} ~ x + z"
    peer = smf.glm(formula, table, family=family, var_weights=table.v).fit(cov_type="HC0")
    asked = "sampling" if cost == "squares" else None
    each = [
        fitted(table.assign(v=table.v * scale), cost, weights="v", weights_are=asked, device=device)
        for scale in (1, 1e-6)
    ]
    for result in pickle.loads(pickle.dumps(each)):
        assert result.fit.weights_are == "sampling"
        assert_allclose(result.to_frame().stderr, peer.bse, rtol=1e-6)
        assert np.isnan(result.fit.aic)
    assert each[0].fit.measures == pytest.approx(each[1].fit.measures, nan_ok=True)
    assert_allclose(*(result.inference(robust="classical").stderr for result in each))
    assert_allclose(*(result.fit.cooks_distance for result in each))


def test_shares_of_trials_are_binomial(table, rng, device):
    trials = rng.integers(5, 200, 120)
    wins = rng.binomial(trials, 1 / (1 + np.exp(-table.y / 2)))
    X = table[["x", "z"]]
    peer = sm.GLM(np.c_[wins, trials - wins], sm.add_constant(X), sm.families.Binomial()).fit()
    shares = np.c_[trials - wins, wins] / trials[:, None]
    for cost, y in ("logistic", shares[:, 1]), ("softmax", shares):
        result = tl.fit(X, y, weights=trials, cost=cost, device=device)
        assert result.weights_are == "precision"
        assert_allclose(np.ravel(result.stderr)[-2:], peer.bse[1:], rtol=1e-6)
        assert_allclose([result.aic, result.bic], [peer.aic, peer.bic_llf])
        assert result.measures["dispersion"] == pytest.approx(peer.pearson_chi2 / peer.df_resid)
        assert "times as much as chance explains" in result.notes[0]


def test_shares_of_three_classes_are_multinomial(table, rng):
    counts = rng.multinomial(rng.integers(5, 50, 120), [0.2, 0.3, 0.5])
    trials = counts.sum(axis=1)
    result = tl.fit(table.x, counts / trials[:, None], weights=trials, cost="softmax")
    chances = result.predict(table.x)
    expected = chances * trials[:, None]
    assert result.log_likelihood == pytest.approx(
        stats.multinomial.logpmf(counts, trials, chances).sum()
    )
    pearson = ((counts - expected) ** 2 / expected).sum()
    assert result.measures["dispersion"] == pytest.approx(pearson / (2 * 118))


@pytest.mark.parametrize(
    ("y", "weights", "meaning"),
    [
        ([0, 2, 1, 3], [1, 2, 3, 4], "counts"),
        ([0, 2, 1, 3], [1, 2, 3, 4.5], "sampling"),
        ([0, 2, 1, 3], [0.5, 1.5, 0.75, 1.25], "sampling"),
        ([0, 0.33, 0.67, 3], [1, 3, 3, 4], "precision"),
        (np.float32([1 / 0.7, 2 / 0.3, 0, 3]), [0.7, 0.3, 3, 4], "precision"),
        ([0.1, 0.2, 0.7, 3.3], [0.7, 0.3, 3, 4], "sampling"),
        ([0, 2, 1, 3], None, None),
    ],
)
def test_the_likeliest_meaning(y, weights, meaning):
    x = [1.0, 2, 3, 4]
    assert tl.fit(x, y, weights=weights, cost="poisson").weights_are == meaning
    assert tl.fit([(x, y, weights)], cost="poisson").weights_are == meaning
    assert tl.fit(x, y, weights=weights).weights_are == (meaning and "precision")


def test_a_survey(reference):
    formula = "HI_CHOL ~ C(race) + agecat + RIAGENDR"
    path = reference("studies/nhanes.csv.gz")
    found = tl.fit_table(path, formula=formula, cost="logistic", weights="WTMEC2YR").to_frame()
    assert found.estimate["race=2"] == pytest.approx(-0.084887, abs=5e-7)
    assert found.stderr["race=2"] == pytest.approx(0.1007, abs=5e-5)


def test_rates_by_population(reference):
    options = {"formula": "I(fatal/pop) ~ beertax + unemp", "cost": "poisson", "weights": "pop"}
    result = tl.fit_table(reference("studies/Fatalities.csv"), **options)
    assert result.fit.measures["dispersion"] == pytest.approx(47.5234, abs=5e-5)
    assert result.fit.aic == pytest.approx(17921.54, abs=5e-3)
    assert "vary 47.5 times as much" in str(result)
    held_out = tl.fit_table(reference("studies/Fatalities.csv"), holdout=0.3, **options).holdout
    assert 20 < held_out.measures["dispersion"] < 100


def test_rates_that_cannot_be_told_get_no_dispersion_until_they_are(reference):
    table = pd.read_csv(reference("studies/Fatalities.csv"))
    table["rate"] = (table.fatal / table["pop"]).round(7)
    options = {"formula": "rate ~ beertax + unemp", "cost": "poisson", "weights": "pop"}
    result = tl.fit_table(table, holdout=0.2, **options)
    assert np.isnan(result.fit.measures["dispersion"])
    assert "dispersion" not in result.holdout.measures
    assert "nan" not in str(result)
    told = tl.fit_table(table, weights_are="precision", **options)
    assert told.fit.measures["dispersion"] == pytest.approx(47.52, abs=0.02)


def test_weights_of_one_change_nothing(table):
    plain = fitted(table, "logistic")
    weighted = fitted(table.assign(v=1), "logistic", weights="v")
    assert weighted.diagnostics.durbin_watson == pytest.approx(plain.diagnostics.durbin_watson)
    assert weighted.fit.durbin_watson == pytest.approx(plain.fit.durbin_watson)


def test_a_table_of_counts(reference):
    table = pd.read_csv(reference("studies/UCBAdmissions.csv"))
    table["admitted"] = 1 * (table.Admit == "Admitted")
    formula = "admitted ~ Gender + Dept"
    result = tl.fit_table(table, formula=formula, weights="Freq", weights_are="counts")
    assert result.to_frame().stderr["Gender=Male"] == pytest.approx(0.0153656, abs=5e-8)
    assert not any("decides" in notice or "Durbin" in notice for notice in result.notices)


def test_the_cells_of_a_table_are_not_left_out_one_by_one(reference):
    table = pd.read_csv(reference("studies/UCBAdmissions.csv"))
    options = {"formula": "Admit ~ Gender + Dept", "cost": "logistic", "weights": "Freq"}
    told = {"formula": "Admit ~ Dept", "weights_are": "counts"}
    for leaving in {"l2": "cv"}, {"holdout": 0.2}, {"l1": "cv"} | told:
        with pytest.raises(tl.InputError, match="every observation of a cell"):
            tl.fit_table(table, **options | leaving)
    X = pd.get_dummies(table[["Gender", "Dept"]], dtype=float)
    with pytest.raises(tl.InputError, match="every observation of a cell"):
        tl.fit(X, table.Admit, cost="logistic", weights=table.Freq, l2="cv")
    assert tl.fit_table(table, **options, l2="cv", folds="Gender").converged
    assert tl.fit_table(table, **options, l2="cv", weights_are="sampling").converged


@pytest.mark.slow
def test_whole_weights_on_single_observations_can_be_cross_validated(table, device):
    weighted = table.assign(v=table.v.round())
    for rows in weighted, weighted.assign(x=table.x.round(), z=table.z.round()):
        assert fitted(rows, "logistic", weights="v", l2="cv", device=device).fit.l2 < 1


@pytest.mark.parametrize("meaning", ["counts", "sampling", "precision"])
def test_every_output_says_which(table, command, tmp_path, meaning):
    table.to_csv(data := tmp_path / "t.csv", index=False)
    fit = "fit", data, "--formula", "up ~ x", "--cost", "logistic", "--weights", "count"
    fit += "--weights-are", meaning
    model, report = tmp_path / "m", tmp_path / "r.html"
    assert (
        command(*fit, "--json", "--out", model, "--report", report).json["weights_are"] == meaning
    )
    assert tl.load(model).weights_are == meaning
    assert f"count, taken as {meaning}" in report.read_text("utf-8")
    for form in "text", "csv", "markdown", "latex":
        for outcome in command(*fit, "--format", form), command("show", model, "--format", form):
            assert f"taken as {meaning}" in outcome.out + outcome.err


def test_what_is_refused(table):
    with pytest.raises(tl.InputError, match="cannot be counts"):
        tl.fit(table.x, table.y, weights=table.v, weights_are="counts")
    with pytest.raises(tl.InputError, match="needs weights"):
        tl.fit(table.x, table.y, weights_are="counts")
    with pytest.raises(tl.InputError, match="Name their column"):
        tl.fit_table(table, "y", weights_are="counts")
    with pytest.raises(tl.InputError, match="counts or sampling or precision"):
        tl.fit(table.x, table.y, weights=table.v, weights_are="frequency")
    with pytest.raises(tl.InputError, match="second reading"):
        tl.fit(iter([(table.x, table.y, table.v)]), weights_are="sampling")
