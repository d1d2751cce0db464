"""One minibatch epoch of `train` beside the usual DataLoader and torch.optim.SGD loop.

python scripts/bench_train.py [--device cuda]
"""

import argparse
import timeit

import torch
from torch.utils.data import DataLoader, TensorDataset

import torch_linreg as tl

ROWS, COLUMNS, BATCH, RATE = 100_000, 100, 256, 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    X, y = torch.randn(ROWS, COLUMNS, device=device), torch.randn(ROWS, 1, device=device)

    def ours() -> float:
        model = tl.LinearModel(COLUMNS).to(device)
        return tl.train(model, X, y, lr=RATE, epochs=1, batch_size=BATCH).final_cost

    def usual() -> float:
        model = torch.nn.Linear(COLUMNS, 1, device=device)
        optimiser = torch.optim.SGD(model.parameters(), lr=RATE)
        for features, target in DataLoader(TensorDataset(X, y), BATCH, shuffle=True):
            optimiser.zero_grad()
            loss = torch.nn.functional.mse_loss(model(features), target) / 2
            loss.backward()
            optimiser.step()
        return loss.item()

    rounds = [[timeit.timeit(epoch, number=1) for epoch in (ours, usual)] for _ in range(20)]
    fast, slow = map(min, zip(*rounds, strict=True))
    print(f"train {fast * 1000:.0f} ms, DataLoader {slow * 1000:.0f} ms: {slow / fast:.1f}× faster")


if __name__ == "__main__":
    main()
