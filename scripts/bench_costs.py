"""Other costs and chosen penalties beside their peers: the tables in docs/costs.md.

Needs scikit-learn, statsmodels and glum. Each time is the best of three alternating rounds.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy.optimize import linprog
from sklearn import linear_model as sk

import torch_linreg as tl

rng = np.random.default_rng(0)


def race(runs: dict[str, Callable[[], Any]]) -> dict[str, tuple[float, Any]]:
    best = dict.fromkeys(runs, (np.inf, None))
    for _ in range(3):
        for name, run in runs.items():
            time.sleep(0.3)  # until the last one's threads have stopped spinning
            start, found = time.perf_counter(), run()
            best[name] = min(best[name][0], time.perf_counter() - start), found
    return best


def digits(found: Any, exact: Any) -> str:
    """Of the worst coefficient."""
    ours = isinstance(found, tl.Fit)
    parts = (found.intercept, found.coef) if ours else (found.intercept_, found.coef_)
    error = np.abs(np.hstack([np.ravel(part) for part in parts]) / np.asarray(exact) - 1).max()
    return f"{max(-np.log10(max(error, 1e-15)), 0):.0f}"


def report(job: str, best: dict[str, tuple[float, Any]], exact: Any = None) -> None:
    def right(found: Any) -> str:
        return "" if exact is None else f" ({digits(found, exact)} digits)"

    own, found = best.pop("ours")
    peers = [f"{name} {took / own:.1f}×{right(model)}" for name, (took, model) in best.items()]
    print(f"| {job} | {own:.2f} s{right(found)} | {', '.join(peers)} |", flush=True)


def likelihoods() -> None:
    X = rng.normal(size=(500_000, 100)) * rng.uniform(0.5, 20, 100) + rng.normal(size=100)
    h = (X - X.mean(axis=0)) / X.std(axis=0) @ rng.normal(size=100) / 10
    for name, family, y, peer in (
        (
            "logistic",
            "binomial",
            1.0 * (h + rng.logistic(size=len(h)) > 0),
            sk.LogisticRegression(C=np.inf),
        ),
        ("poisson", "poisson", 1.0 * rng.poisson(np.exp(h / 2)), sk.PoissonRegressor(alpha=0)),
    ):
        exact = peer.set_params(solver="newton-cholesky", tol=1e-14).fit(X, y)
        exact = np.append(exact.intercept_, exact.coef_)
        runs = {
            "ours": partial(tl.fit, X, y, cost=name),
            "`newton-cholesky`": partial(peer.set_params(tol=1e-4).fit, X, y),
            "glum": partial(GeneralizedLinearRegressor(family=family, alpha=0).fit, X, y),
        }
        report(f"{name}, 500,000 × 100", race(runs), exact)


def lassos() -> None:
    for rows, columns in (200_000, 100), (5_000, 500):
        X = rng.normal(size=(rows, columns))
        y = X[:, :20] @ rng.normal(size=20) + rng.normal(size=rows)
        runs = {
            "ours": partial(tl.fit, X, y, l1="cv"),
            "`LassoCV`": partial(sk.LassoCV().fit, X, y),
        }
        report(f'`l1="cv"`, {rows:,} × {columns}', race(runs))


def ridges() -> None:
    X = rng.normal(size=(50_000, 768))
    y = X @ (rng.normal(size=(768, 100)) * np.geomspace(1e-3, 1e-1, 100)) + rng.normal(
        size=(50_000, 100)
    )
    runs = {"ours": partial(tl.fit, X, y, l2="cv")}
    for count in 3, 20:
        peer = sk.RidgeCV(np.geomspace(1, 1e7, count), alpha_per_target=True)
        runs[f"`RidgeCV` with {count} penalties"] = partial(peer.fit, X, y)
    report('`l2="cv"`, 50,000 × 768, 100 targets', race(runs))


def small_sets() -> None:
    """At each library's default settings, against statsmodels or a linear program."""
    for name, cost, family, peer in (
        ("spector", "logistic", sm.families.Binomial(), sk.LogisticRegression(C=np.inf)),
        ("cpunish", "poisson", sm.families.Poisson(), sk.PoissonRegressor(alpha=0)),
    ):
        data = getattr(sm.datasets, name).load_pandas()
        X, y = data.exog, data.endog
        exact = sm.GLM(y, sm.add_constant(X), family).fit(tol=1e-14).params
        glum = GeneralizedLinearRegressor(family=type(family).__name__.lower(), alpha=0)
        found = tl.fit(X, y, cost=cost), peer.fit(X, y), glum.fit(X, y)
        print(f"| {name}, {cost} | {' | '.join(digits(each, exact) for each in found)} |")

    data = sm.datasets.stackloss.load_pandas()
    exact = sm.RLM(data.endog, sm.add_constant(data.exog)).fit(conv="coefs", tol=1e-14, maxiter=999)
    ours = tl.fit(data.exog, data.endog, cost="huber")
    print(f"| stackloss, Huber | {digits(ours, exact.params)} | – | – |")

    data = sm.datasets.engel.load_pandas().data
    X, y = data[["income"]], data.foodexp
    exact = -linprog(-y, A_eq=sm.add_constant(X).T, b_eq=[0, 0], bounds=(-0.1, 0.9)).eqlin.marginals
    found = tl.fit(X, y, cost="quantile:0.9"), sk.QuantileRegressor(quantile=0.9, alpha=0).fit(X, y)
    print(f"| engel, 0.9 quantile | {' | '.join(digits(each, exact) for each in found)} | – |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for table in small_sets, likelihoods, lassos, ridges:
        if table.__name__ in sys.argv or len(sys.argv) == 1:
            table()
