import json

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import conditioned, digits, exact_fit, rational

import torch_linreg as tl
from torch_linreg.support.double_double import MAX_TERMS, matmul, widen

CEILINGS = {"Norris": 14.1, "Pontius": 13.5, "NoInt1": 14.7, "NoInt2": 15, "Filip": 7.6}
CEILINGS |= {"Longley": 14.6, "Wampler1": 15, "Wampler2": 13.2}
CEILINGS |= {"Wampler3": 15, "Wampler4": 15, "Wampler5": 15}


@pytest.mark.parametrize(("name", "ceiling"), CEILINGS.items())
@pytest.mark.parametrize("form", ["arrays", "generator", "condensed"])
def test_nist(reference, device, form, name, ceiling):
    truth = json.loads(reference("nist/certified.json").read_text())[name]
    table = pd.read_csv(reference(f"nist/{name}.csv"), dtype=str).map(float)
    y, X = table.pop("y"), table.to_numpy()
    X = X ** np.arange(1, truth["degree"] + 1) if truth["degree"] else X
    batches = zip(np.array_split(X, 3), np.array_split(y.to_numpy(), 3), strict=True)
    data = (X, y) if form == "arrays" else (batches,)
    data = (sum(tl.Condensed().add(*batch) for batch in batches),) if form == "condensed" else data
    result = tl.fit(*data, intercept=truth["intercept"], device=device)
    found = result.inference()
    assert not result.dependent
    assert digits(found.estimate, truth["coef"]) >= ceiling - 0.5
    assert digits(found.stderr, truth["stderr"]) >= ceiling - 1
    assert digits(result.residual_sd, truth["residual_sd"]) >= ceiling - 1
    assert result.r2 == pytest.approx(float(truth["r_squared"]), rel=0, abs=10 ** (0.5 - ceiling))


@pytest.mark.slow
@pytest.mark.parametrize("condition", [1e2, 1e4, 1e6, 1e8, 1e11])
@pytest.mark.parametrize("noise", [1e-6, 1, 1e3])
@pytest.mark.parametrize("seed", range(3))
def test_ill_conditioned_problems(device, condition, noise, seed):
    rng = np.random.default_rng([seed, int(condition)])
    X = conditioned(rng, 120, 6, condition) * np.geomspace(1e-3, 1e3, 6)
    y = X @ rng.normal(size=6) + 1 + noise * rng.normal(size=120)
    weights = rng.uniform(size=120) if seed == 2 else None
    result = tl.fit(X, y, weights=weights, device=device)
    exact = np.append(*exact_fit(X, y, weights=weights))
    assert digits([*result.coef, result.intercept], exact) >= 14


@pytest.mark.slow
@pytest.mark.parametrize("condition", [1e1, 1e3, 1e4, 1e5, 1e7, 1e9])
@pytest.mark.parametrize("order", [np.tile, np.repeat], ids=["mixed", "sorted"])
def test_large_fits_keep_their_promise_and_pay_only_when_they_must(rng, device, condition, order):
    """Repeating every row leaves the answer unchanged. The large residual is the hard case."""
    X = conditioned(rng, 60, 5, condition)
    basis = np.linalg.qr(np.c_[np.ones(60), X], mode="complete").Q
    y = X @ rng.uniform(1, 2, 5) + 1 + basis[:, 6:] @ rng.normal(size=54)
    rows = order(np.arange(60), 8000)
    result = tl.fit(X[rows], y[rows], device=device)
    assert digits([*result.coef, result.intercept], np.append(*exact_fit(X, y))) >= 10
    if condition == 1e1:
        assert not result.evidence.compensated


def test_double_double_product_against_fractions(rng, device):
    A, B = rng.uniform(0.5, 1, (1, MAX_TERMS)), rng.uniform(0.5, 1, (MAX_TERMS, 1))
    high, low = matmul(*(widen(torch.tensor(M, device=device)) for M in (A, B)))
    exact = (rational(A) @ rational(B)).item()
    assert abs((rational(high.cpu()) + rational(low.cpu())).item() / exact - 1) < 1e-30
