"""Probes, wide rows and chosen penalties beside their peers: the tables in docs/probes.md.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python scripts/bench_probes.py FILE [--device cuda]

FILE holds a language model's activations. If it is absent it is made, which needs transformers and
a download. Without FILE the probe is on made-up columns, and the rows that need real ones are left
out.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from sklearn import linear_model as sk
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

import torch_linreg as tl

MODEL = "distilbert/distilgpt2"
CONTEXT = 128  # tokens
PEER_STEPS = 500


# Data


@torch.no_grad()
def write_activations(path: Path) -> None:
    """Save what four blocks make of each token of Python's help topics, and the next token."""
    from transformers import AutoModel, AutoTokenizer

    words = " ".join(dict.fromkeys(topics.values())).split()
    ids = AutoTokenizer.from_pretrained(MODEL)(" ".join(words), return_tensors="pt").input_ids
    passages = ids[0].unfold(0, CONTEXT, CONTEXT)
    encoder = AutoModel.from_pretrained(MODEL, n_layer=4)
    states = torch.cat([encoder(some)[0] for some in passages.split(32)])
    # A passage's first token has no context, and its last has no next.
    np.savez(path, H=states[:, 1:-1].flatten(0, 1), y=passages[:, 2:].flatten())


def real_probe(path: Path, classes: int = 100) -> tuple[Tensor, Tensor]:
    """Keep the rows of the commonest next tokens."""
    if not path.exists():
        write_activations(path)
    H, tokens = (torch.tensor(np.load(path)[name]) for name in "Hy")
    commonest = tokens.bincount().argsort(descending=True, stable=True)[:classes]
    kept = torch.isin(tokens, commonest)
    return H[kept], tokens[kept].unique(return_inverse=True)[1]


def made_up_probe(rows: int, classes: int, device: str) -> tuple[Tensor, Tensor]:
    """The classes overlap and differ in size, and the columns are correlated and offset."""
    torch.manual_seed(0)
    with torch.device(device):
        y = (torch.rand(rows) ** 2 * classes).long()
        mixing = torch.randn(768, 768) / torch.arange(1, 769)[:, None] ** 0.7
        X = torch.randn(rows, 768).add_(torch.randn(classes, 768)[y], alpha=0.12)
        return (X @ mixing).add_(torch.randn(768)), y


# Timing


def timed(work: Callable[[], Any], rounds: int = 1) -> tuple[float, Any]:
    best = np.inf
    for _ in range(rounds):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        found = work()
        best = min(best, time.perf_counter() - start)
    return best, found


def row(job: str, peer: str, ours: float, theirs: float) -> None:
    print(f"| {job} | {peer} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2g} |", flush=True)


# Probes


def cost_of(weight: Tensor, bias: Tensor, X: Tensor, y: Tensor, l2: float) -> Tensor:
    return cross_entropy(linear(X, weight, bias), y) + l2 / 2 * weight.square().sum()


def by_lbfgs(X: Tensor, y: Tensor, l2: float) -> float:
    weight = X.new_zeros(int(y.max()) + 1, X.shape[1], requires_grad=True)
    bias = X.new_zeros(len(weight), requires_grad=True)
    options = {"history_size": 20, "line_search_fn": "strong_wolfe", "tolerance_change": 0}
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=PEER_STEPS, **options)

    def closure() -> Tensor:
        optimiser.zero_grad()
        cost = cost_of(weight, bias, X, y, l2)
        cost.backward()
        return cost

    optimiser.step(closure)
    return closure().item()


def by_scikit_learn(X: Tensor, y: Tensor, l2: float) -> float:
    found = sk.LogisticRegression(C=1 / l2 / len(y)).fit(X.numpy(), y.numpy())
    weight, bias = (torch.tensor(each).float() for each in (found.coef_, found.intercept_))
    return cost_of(weight, bias, X, y, l2).item()


def probe(name: str, X: Tensor, y: Tensor) -> None:
    l2 = 100 / len(y)
    fit = partial(tl.fit, X, y, cost="softmax", l2=l2)
    timed(partial(fit, tol=0.5))  # which loads the libraries
    seconds, exact = timed(fit)
    peers = {f"`torch.optim.LBFGS`, {PEER_STEPS} steps": by_lbfgs}
    if X.is_cpu:
        peers = {"`LogisticRegression`": by_scikit_learn} | peers
    for peer, solve in peers.items():
        theirs, cost = timed(partial(solve, X, y, l2))
        gap = min(max(cost / exact.history.final_cost - 1, 1e-7), 0.99)
        words = f"{peer}, {gap:.2g} above the minimum"
        row(f"{name}, {exact.steps} steps", words, seconds, theirs)
        row(
            "The same, with `tol` at the peer's cost", peer, timed(partial(fit, tol=gap))[0], theirs
        )


# Smaller jobs


def jobs(draw: Callable[[int, int], np.ndarray]) -> list[tuple[str, str, Any, Any]]:
    rng = np.random.default_rng(0)

    def signal(X: np.ndarray, outputs: int = 1) -> np.ndarray:
        h = X[:, :20] @ rng.normal(size=(20, outputs))
        return 2 * (h - h.mean(axis=0)) / h.std(axis=0)

    few = draw(250, 200)
    classes = (signal(few, 9) + rng.gumbel(size=(250, 9))).argmax(axis=1)
    wide = draw(250, 2000)
    t = signal(wide)[:, 0] + rng.normal(size=250)
    tall = draw(4000, 384)
    labels = signal(tall)[:, 0] + rng.logistic(size=4000) > 0
    narrow = draw(400, 7)
    amounts = narrow[:, :3].sum(axis=1) + rng.standard_t(3, 400)
    median = partial(tl.fit, narrow, amounts, cost="quantile:0.5")
    newton = sk.LogisticRegression(solver="newton-cg", tol=1e-10, max_iter=1000)
    ridge = sk.RidgeCV(np.logspace(-3, 6, 40))
    return [
        (
            "250 × 200, 9 classes, `l2`",
            "`newton-cg` to 1e-10",
            partial(tl.fit, few, classes, cost="softmax", l2=1 / 250),
            partial(newton.fit, few, classes),
        ),
        (
            "250 × 2,000, logistic, `l2`",
            "The same",
            partial(tl.fit, wide, t > 0, cost="logistic", l2=1 / 250),
            partial(newton.fit, wide, t > 0),
        ),
        (
            '250 × 2,000, `l2="cv"`',
            "`RidgeCV`, 40 penalties",
            partial(tl.fit, wide, t, l2="cv"),
            partial(ridge.fit, wide, t),
        ),
        (
            'The same, `folds="loo"`',
            "The same",
            partial(tl.fit, wide, t, l2="cv", folds="loo"),
            partial(ridge.fit, wide, t),
        ),
        (
            '250 × 2,000, `l1="cv"`',
            "`LassoCV`",
            partial(tl.fit, wide, t, l1="cv"),
            partial(sk.LassoCV().fit, wide, t),
        ),
        (
            '4,000 × 384, logistic, `l2="cv"`',
            "`LogisticRegressionCV`",
            partial(tl.fit, tall, labels, cost="logistic", l2="cv"),
            partial(sk.LogisticRegressionCV().fit, tall, labels),
        ),
        ('400 × 7, median, `l1="cv"`', "One median fit", partial(median, l1="cv"), median),
    ]


def smaller(X: Tensor | None) -> None:
    rng = np.random.default_rng(0)
    draws = {"Random": lambda rows, columns: rng.normal(size=(rows, columns))}
    if X is not None:  # wide rows are several tokens side by side
        side_by_side = X[: len(X) // 3 * 3].reshape(-1, 3 * X.shape[1]).double().numpy()
        draws["Real"] = lambda rows, columns: side_by_side[: 4 * rows : 4, :columns].copy()
    print(f"\n| Job | Peer | {' | '.join(f'{kind}: ms | Ratio' for kind in draws)} |")
    print("| --- " * (2 + 2 * len(draws)) + "|")
    for each in zip(*map(jobs, draws.values()), strict=True):
        cells = list(each[0][:2])
        for _, _, *works in each:
            seconds = []
            for work in works:
                time.sleep(0.3)  # until the last one's threads have stopped spinning
                first, _ = timed(work)
                seconds.append(min(first, timed(work, min(int(1 / first), 15) + 1)[0]))
            cells += [f"{1000 * seconds[0]:.0f}", f"{seconds[0] / seconds[1]:.2g}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    given = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers say that they have not converged
    X, y = real_probe(given.file) if given.file else made_up_probe(54_000, 100, "cpu")

    print("| Job | Peer | Ours, s | Peer, s | Ratio |\n" + "| --- " * 5 + "|")
    name = f"{len(y):,} × 768, 100 classes{'' if given.file else ', made up'}"
    probe(name, X.to(given.device), y.to(given.device))
    if given.device == "cuda":
        probe("1,000,000 × 768, 1,000 classes, made up", *made_up_probe(10**6, 1000, "cuda"))
    else:
        smaller(X if given.file else None)


if __name__ == "__main__":
    main()
