"""One minibatch epoch of `train` beside the usual DataLoader and torch.optim loop.

python scripts/bench_train.py [--device cuda]
"""

import argparse
import copy
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torch_linreg as tl

ROUNDS, RATE = 20, 0.01


def usual(model: nn.Module, loader: Any, optimiser: Any, cost: Callable, device: str) -> float:
    optimiser = optimiser(model.parameters(), lr=RATE)
    for X, y in loader:
        optimiser.zero_grad()
        loss = cost(model(X.to(device)), y.to(device))
        loss.backward()
        optimiser.step()
    return loss.item()


def compare(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    rounds = [[timeit.timeit(epoch, number=1) for epoch in (ours, theirs)] for _ in range(ROUNDS)]
    mine, other = (1000 * min(times) for times in zip(*rounds, strict=True))
    print(f"| {name} | {mine:.0f} | {other:.0f} | {other / mine:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("| Run | train, ms | The usual loop, ms | Faster by |\n| --- | --- | --- | --- |")

    X, y = torch.randn(100_000, 100, device=device), torch.randn(100_000, 1, device=device)
    loader = DataLoader(rows := TensorDataset(X, y), 256, shuffle=True)
    line, linear = tl.LinearModel(100).to(device), nn.Linear(100, 1, device=device)
    theirs = partial(
        usual, linear, loader, torch.optim.SGD, lambda h, y: F.mse_loss(h, y) / 2, device
    )
    ours = partial(tl.train, line, lr=RATE, epochs=1)
    compare("A line, on arrays", partial(ours, X, y, batch_size=256), theirs)
    compare("A line, on a `TensorDataset`", partial(ours, rows, batch_size=256), theirs)
    compare("A line, on the same `DataLoader`", partial(ours, loader), theirs)

    pairs = zip(torch.randn(20_000, 64), torch.randint(10, (20_000,)), strict=True)
    loader = DataLoader(list(pairs), 64, shuffle=True)  # fetched row by row, as most datasets are
    layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    twin = copy.deepcopy(network := nn.Sequential(*layers).to(device))
    for name, rule, optimiser in (
        ("SGD", tl.sgd, torch.optim.SGD),
        ("Adam", tl.adam, torch.optim.Adam),
    ):

        def epoch(rule: Callable = rule) -> None:
            tl.train(network, loader, step=rule(RATE), epochs=1, cost=F.cross_entropy)

        theirs = partial(usual, twin, loader, optimiser, F.cross_entropy, device)
        compare(f"A network, on the same `DataLoader`, with {name}", epoch, theirs)


if __name__ == "__main__":
    main()
