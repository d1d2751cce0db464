"""A step of `train` on two ranks, beside DistributedDataParallel with torch.optim.SGD.

torchrun --nproc-per-node 2 scripts/bench_ranks.py
"""

import copy
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import torch_linreg as tl

ROWS, BATCH, EPOCHS, RATE, ROUNDS = 1280, 64, 5, 0.01, 7  # the rows and the batch are one rank's
STEPS = EPOCHS * ROWS // BATCH


def seconds(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    X, y = torch.randn(ROWS, 512), torch.randint(10, (ROWS,))
    layers = nn.Linear(512, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10)
    model = nn.Sequential(*layers)
    wrapped = DistributedDataParallel(copy.deepcopy(model))
    optimiser = torch.optim.SGD(wrapped.parameters(), lr=RATE)

    def ours() -> None:
        settings = {"batch_size": BATCH * dist.get_world_size(), "group": dist.group.WORLD}
        tl.train(model, X, y, lr=RATE, epochs=EPOCHS, cost=cross_entropy, **settings)

    def usual() -> None:
        for _ in range(EPOCHS):
            for rows in torch.randperm(ROWS).split(BATCH):
                optimiser.zero_grad()
                cross_entropy(wrapped(X[rows]), y[rows]).backward()
                optimiser.step()

    rounds = [[seconds(run) * 1000 / STEPS for run in (ours, usual)] for _ in range(ROUNDS)]
    mine, theirs = map(min, zip(*rounds, strict=True))
    if dist.get_rank() == 0:
        size = sum(parameter.numel() for parameter in model.parameters())
        print(
            f"{size:,} parameters: train {mine:.2f} ms, DDP {theirs:.2f} ms: {mine / theirs:.2f}×"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
