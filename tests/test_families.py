"""A cost that the package has never seen is a formula and a family, and then works everywhere."""

import ast
import math
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose

import torch_linreg as tl
from torch_linreg.costs import Likelihood, RowCost, Softmax, Squares
from torch_linreg.families import LikelihoodFamily, family_for


@dataclass(frozen=True)
class Amounts(RowCost):
    """The gamma cost, for positive amounts whose spread grows with their mean, eʰ."""

    domain = 0, math.inf

    def of_rows(self, h, y):
        return y * (-h).exp() + h

    def slope(self, h, y):
        return 1 - y * (-h).exp()

    def expected(self, h):
        return h.exp()


@family_for(Amounts)
class AmountsFamily(LikelihoodFamily):
    has_known_dispersion = False
    effect_on = "the log amount"

    def link(self, mean):
        return np.log(mean)

    def information(self, h):
        return torch.ones_like(h)

    def log_constant(self, y, sizes, dispersion):
        shape = sizes / dispersion
        return shape * (shape * y).log() - y.log() - shape.lgamma()

    def measures(self, h, y):
        return {"mean deviance": 2 * (self.of_rows(h, y) - y.log() - 1)}


@pytest.fixture
def table(rng):
    table = pd.DataFrame(rng.normal(size=(400, 2)), columns=["a", "b"])
    table["y"] = rng.gamma(3, np.exp(1 + 0.5 * table.a - 0.2 * table.b) / 3)
    return table.assign(v=rng.uniform(1, 4, 400), group=rng.integers(25, size=400))


def by_statsmodels(table, weights=None, **errors):
    family = sm.families.Gamma(sm.families.links.Log())
    model = sm.GLM(table.y, sm.add_constant(table[["a", "b"]]), family, var_weights=weights)
    return model.fit(tol=1e-14, **errors)


@pytest.mark.parametrize("weighted", [False, True])
def test_its_fit_errors_and_likelihood(table, device, weighted):
    weights = table.v if weighted else None
    result = tl.fit(table[["a", "b"]], table.y, cost=Amounts(), weights=weights, device=device)
    expected = by_statsmodels(table, weights)
    found = result.inference()
    assert_allclose([found.estimate, found.stderr], [expected.params, expected.bse], rtol=1e-7)
    assert_allclose(result.predict(table), expected.fittedvalues, rtol=1e-7)
    assert result.measures["dispersion"] == pytest.approx(expected.scale)
    assert result.r2 == pytest.approx(1 - expected.deviance / expected.null_deviance)
    assert result.log_likelihood == pytest.approx(expected.llf)
    assert_allclose(result.leverage, expected.get_hat_matrix_diag(observed=False), rtol=1e-6)
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_its_sandwich(table):
    result = tl.fit(table[["a", "b"]], table.y, cost=Amounts())
    A = sm.add_constant(table[["a", "b"]]).to_numpy()
    scores = A * (1 - table.y / result.predict(table)).to_numpy()[:, None]
    bread = np.linalg.inv(A.T @ A)
    assert_allclose(result.covariance("HC0"), bread @ scores.T @ scores @ bread)


def test_its_summary_report_and_saved_model(table, command, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    outputs = "--report", tmp_path / "report.html", "--out", tmp_path / "model"
    options = "--cost", "amounts", "--cluster", "group", "--holdout", 0.2
    outcome = command("fit", tmp_path / "table.csv", "--formula", "y ~ a + b", *options, *outputs)
    assert outcome.code == 0, outcome.err
    for words in "cost amounts", "mean deviance", "dispersion", "pseudo-R²", "AIC", "clustered":
        assert words in outcome.out
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "the log amount" in report
    assert "Pearson residual" in report
    model = tl.load(tmp_path / "model")
    h = model.intercept + table[["a", "b"]] @ pd.Series(model.coefficients)
    assert_allclose(model.predict(table).prediction, np.exp(h))


def test_its_domain_and_its_penalty(table):
    with pytest.raises(tl.InputError, match="amounts cost needs a target of zero or more"):
        tl.fit(table.a, -table.y, cost=Amounts())
    result = tl.fit(table[["a", "b", "v"]], table.y, cost=Amounts(), l1="cv")
    slopes = (1 - table.y / result.predict(table)) @ table[["a", "b"]] / len(table)
    assert_allclose(slopes, -result.l1 * np.sign(result.coef[:2]), rtol=1e-6)


def test_a_likelihood_with_no_family_claims_nothing_that_it_cannot_know(table):
    class Unregistered(Likelihood):
        def of_rows(self, h, y):
            return h.exp() - y * h

        def expected(self, h):
            return h.exp()

    result = tl.fit(table[["a", "b"]], table.y, cost=Unregistered())
    peer = sm.GLM(table.y, sm.add_constant(table[["a", "b"]]), sm.families.Poisson())
    assert_allclose(result.stderr, peer.fit(cov_type="HC0", tol=1e-14).bse[1:], rtol=1e-7)
    assert np.isnan([result.log_likelihood, result.r2]).all()


def test_a_new_formula_does_not_inherit_the_family_of_its_base(table):
    class Quartic(Squares):
        def of_rows(self, h, y):
            return (h - y) ** 4

    class Renamed(Squares):
        pass

    X = table[["a", "b"]]
    cubes = (tl.fit(X, table.y, cost=Quartic()).predict(table) - table.y) ** 3
    assert_allclose(cubes @ X / cubes.abs().sum(), 0, atol=1e-8)
    assert_allclose(tl.fit(X, table.y, cost=Renamed()).stderr, tl.fit(X, table.y).stderr)


def test_nor_does_a_new_formula_of_classes(table):
    class Smoothed(Softmax):
        def of_rows(self, h, y):
            return 0.9 * super().of_rows(h, y) - 0.1 * h.log_softmax(dim=1).mean(1, keepdim=True)

    X = table[["a", "b"]].to_numpy()
    classes = np.digitize(table.y, [2, 4])
    shares = 0.9 * np.eye(3)[classes] + 0.1 / 3
    found = tl.fit(X, classes, cost=Smoothed()).predict(X)
    assert_allclose(found, tl.fit(X, shares, cost="softmax").predict(X), atol=1e-8)


def test_a_model_is_not_saved_under_the_name_of_another_cost(table, tmp_path):
    class Poisson(Amounts):
        pass

    result = tl.fit_table(table, formula="y ~ a", cost=Poisson())
    with pytest.raises(tl.InputError, match="'poisson' does not lead back to its cost"):
        result.model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_likelihood_must_say_what_its_statistics_rest_on():
    class Unfinished(LikelihoodFamily):
        pass

    with pytest.raises(
        TypeError, match=r"has_known_dispersion.*information.*link.*log_constant.*measures"
    ):
        Unfinished(Amounts())


def test_only_the_costs_and_their_families_name_a_kind_of_cost():
    package = Path(tl.__file__).parent
    kinds = {"Likelihood", "Squares", "Logistic", "Softmax", "Poisson", "Huber", "Quantile"}
    naming = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if getattr(node, "id", getattr(node, "attr", None)) in kinds
    }
    assert naming == {"costs.py", "families/builtin.py"}
