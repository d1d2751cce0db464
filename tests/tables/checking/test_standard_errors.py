"""Clustered, Newey–West and White's errors of a table, against statsmodels."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from launching import finish, torchrun
from numpy.testing import assert_allclose
from oracles import assert_same_report
from statsmodels.robust.norms import HuberT

import torch_linreg as tl

PANEL = "invest ~ value + capital + C(firm)"
KINDS = [{"cluster": "firm"}, {"cluster": ["firm", "year"]}, {"hac": 0}, {"hac": 7}, {"hac": 130}]


def as_statsmodels(table, kind):
    if "hac" in kind:
        return {"cov_type": "HAC", "cov_kwds": {"maxlags": kind["hac"]}}
    codes = [pd.factorize(table[name])[0] for name in np.atleast_1d(kind["cluster"])]
    return {"cov_type": "cluster", "cov_kwds": {"groups": np.squeeze(np.transpose(codes))}}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("weights", [None, "v"])
def test_squares(panel, as_source, kind, weights):
    panel.loc[[3, 251], "x"], used = np.nan, panel.drop([3, 251])
    result = tl.fit_table(as_source(panel), formula="y ~ kind + x", weights=weights, **kind)
    peer = smf.wls("y ~ kind + x", used, weights=used[weights] if weights else 1)
    peer = peer.fit(use_t=True, **as_statsmodels(used, kind))
    found = pickle.loads(pickle.dumps(result))
    assert_allclose(found.fit.covariance(), peer.cov_params(), rtol=1e-8)
    assert_allclose(found.fit.stderr, peer.bse[1:])
    assert_allclose(found.to_frame().p, peer.pvalues)
    assert_allclose(found.to_frame()[["lower", "upper"]], peer.conf_int())
    assert_allclose([found.inference().f, found.inference().f_p], [peer.fvalue, peer.f_pvalue])
    assert found.test("kind").p == pytest.approx(peer.f_test(np.eye(4)[1:3]).pvalue)
    assert found.fit.aic == pytest.approx(peer.aic)


@pytest.mark.parametrize("kind", KINDS[:4], ids=str)
@pytest.mark.parametrize(
    ("cost", "target", "model"),
    [
        ("logistic", "up", smf.logit),
        ("poisson", "n", smf.poisson),
        ("softmax", "band", smf.mnlogit),
    ],
)
def test_likelihoods(panel, device, kind, cost, target, model):
    found = tl.fit_table(panel, formula=f"{target} ~ kind + x", cost=cost, device=device, **kind)
    peer = model(f"{target} ~ kind + x", panel).fit(disp=0, **as_statsmodels(panel, kind))
    assert_allclose(found.fit.covariance(), peer.cov_params(), rtol=1e-5, atol=1e-9)


def test_huber_against_its_sandwich(panel):
    found = tl.fit_table(panel, formula="y ~ x", cost="huber:1", cluster="firm")
    X = np.c_[np.ones(600), panel.x]
    r, norm = panel.y - found.predict(panel).prediction, HuberT(1)
    sums = pd.DataFrame(X * np.c_[norm.psi(r)]).groupby(panel.firm).sum().to_numpy()
    bread = np.linalg.inv(X.T @ (X * np.c_[norm.psi_deriv(r)]))
    assert_allclose(found.fit.covariance(), bread @ sums.T @ sums @ bread * 30 / 29 * 599 / 598)


@pytest.mark.parametrize(
    "cost", ["quantile:0.3", "huber", lambda h, y: (h - y).cosh().log().mean()]
)
def test_clusters_of_one_row_give_whites_errors(panel, cost):
    found = tl.fit_table(panel.assign(row=range(600)), formula="y ~ x", cost=cost, cluster="row")
    assert_allclose(found.inference().stderr, found.inference(robust="HC1").stderr)


def test_the_panel(classic):
    table = classic("grunfeld")
    assert str(tl.fit_table(table, formula=PANEL).test("C(firm)")) == "F(10, 207) = 49.207"
    result = tl.fit_table(table, formula=PANEL, cluster="firm")
    assert_allclose(result.fit.stderr[:2], [0.0154689, 0.0537249], atol=5e-8)
    assert str(result.test("firm", robust="classical")) == "F(10, 207) = 49.207"
    assert np.isnan(result.test("firm").p)
    assert "too few clusters" in str(result)


def test_errors_that_cancel_within_their_clusters_are_no_numbers(panel):
    assert np.isnan(tl.fit_table(panel, formula="y ~ firm", cluster="firm").fit.stderr).all()


@pytest.mark.parametrize("cost", ["squares", "poisson"])
def test_what_rests_on_one_cluster_has_no_error_and_no_test(reference, cost):
    formula = "Euros ~ log(dist_km) + Origin + Destination + C(Product) + C(Year)"
    path = reference("studies/trade.csv.gz")
    result = tl.fit_table(path, formula=formula, cost=cost, cluster="Origin")
    errors = result.to_frame().stderr
    lost = errors.index.str.match(r"Origin=|\(intercept")
    assert errors.isna().tolist() == lost.tolist()
    tests = [result.test(name).p for name in ("Origin", "Destination", "log(dist_km)", "Year")]
    assert np.isnan(tests).tolist() == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "lost"),
    [
        ("y ~ x + treated", ["treated"]),
        ("y ~ x + I(1 - treated)", ["(intercept)", "I(1 - treated)"]),
        ("y ~ x + I(2 + 3 * treated)", ["(intercept)", "I(2 + 3 * treated)"]),
        ("y ~ x + I(7 + treated * x)", ["(intercept)", "I(7 + treated * x)"]),
        ("y ~ x + arm", ["(intercept)", "arm=b", "arm=c"]),
        ("y ~ v + x * arm", ["(intercept)", "x", "arm=b", "arm=c", "x:arm=b", "x:arm=c"]),
        ("y ~ x + C(arm, ref='b')", ["arm=a"]),
    ],
)
@pytest.mark.parametrize("cluster", ["firm", "year,firm"])
def test_one_treated_cluster_however_it_is_coded(panel, as_source, formula, lost, cluster):
    panel["treated"] = 1 * (panel.firm == "firm 12")
    panel["arm"] = np.where(panel.treated, "a", np.where(panel.index < 300, "b", "c"))
    errors = tl.fit_table(as_source(panel), formula=formula, cluster=cluster).to_frame().stderr
    assert errors.index[errors.isna()].tolist() == lost


def test_robust_is_a_keyword_and_says_what_it_leaves(classic, command, tmp_path):
    table = classic("engel")
    result = tl.fit_table(table, "foodexp", robust="HC1")
    assert_allclose(result.to_frame().stderr, smf.ols("foodexp ~ income", table).fit().HC1_se)
    assert "cost='quantile:0.95'" in str(result)
    result.save(tmp_path / "m")
    table.to_csv(path := tmp_path / "engel.csv", index=False)
    assert "--cost quantile" in command("predict", tmp_path / "m", path, "--interval", 0.9).err
    assert not command("predict", tmp_path / "m", path).err


def test_what_makes_a_cluster(panel):
    def clusters(names, **options):
        table = panel[["x", "y"]].assign(g=np.resize(np.array(names, dtype=object), 600))
        result = tl.fit_table(table, "y", cluster="g", **options)
        assert result.fit.names == ["x"]
        return result.test("x").degrees_of_freedom + 1, result.rows_dropped

    assert clusters(["Leeds", "LEEDS ", "York", "NA", ""]) == (2, 240)
    assert clusters(["aB", "Ab", "k9", "K9"]) == (4, 0)
    assert clusters(["aB", "Ab", "k9", "K9"], spellings="merge") == (2, 0)
    assert clusters(["1", "1.0", "2", "A7", "NA"]) == (3, 120)
    assert clusters([2**60, 2**60 + 1, 2**60 + 2]) == (3, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "firm,year,kind"}, "one column or two"),
        ({"cluster": "one"}, "in one cluster"),
        ({"cluster": "frim"}, "Did you mean 'firm'"),
        ({"cluster": "firm", "hac": 2}, "Give one of"),
        ({"hac": 600}, "fewer lags"),
        ({"cluster": pd.Series([1, 2])}, "the name of a column"),
        ({"cluster": 3}, "no column '3'"),
        ({"hac": False}, "number of lags"),
        ({"hac": -1}, "whole number"),
        ({"robust": "HC2"}, "HC0 or HC1 or HC3"),
        ({"robust": "HC3", "cost": "huber"}, "for the squared cost"),
    ],
)
def test_what_is_refused(panel, options, words):
    with pytest.raises(tl.InputError, match=words):
        tl.fit_table(panel.assign(one=1), formula="y ~ x", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [["--hac", 9, "--holdout-by", "x"], ["--cluster", "firm,year", "--holdout-by", "firm"]],
)
def test_on_two_ranks(panel, command, port, tmp_path, options):
    panel.loc[255, "y"] = 90
    for number, (start, end) in enumerate([(0, 250), (250, 256), (256, 500), (500, None)]):
        panel[start:end].to_csv(tmp_path / f"{number}.csv", index=False)
    fit = ["fit", tmp_path, "--formula", "y ~ bs(x, df=5) + kind", "--json", *options]
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 2, "-m", "torch_linreg", *fit))
    assert code == 0, err
    assert_same_report(json.loads(out), command(*fit).json, 1e-8)
