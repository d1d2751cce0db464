"""Time `solve` beside what a user would write in its place, in one process on the same data.

python scripts/bench_solve.py [--device cuda]
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from bench_fit import with_ones
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from threadpoolctl import threadpool_limits
from torch import Tensor

import torch_linreg as tl

ROUNDS = 5
LOOPED = 200  # problems that a loop of scikit-learn fits, whose time is then scaled up to all


class Job(NamedTuple):
    name: str
    X: Tensor
    y: Tensor
    peer_name: str
    peer: Callable[["Job"], Any]
    cost: str = "squares"
    l2: float = 0.0
    weights: Tensor | None = None

    def solve(self, X: Tensor) -> Tensor:
        return tl.solve(X, self.y, cost=self.cost, l2=self.l2, weights=self.weights).coef


def lstsq(job: Job) -> Tensor:
    """`gels` is the quickest driver, and CUDA's only one. The ones are added outside the timing."""
    A = job.X
    y = job.y[..., None]
    if job.weights is not None:
        roots = job.weights.sqrt()[..., None]
        A = A * roots
        y = y * roots
    return torch.linalg.lstsq(A, y, driver="gels").solution


def kernel_ridge(job: Job) -> Tensor:
    Z = job.X - job.X.mean(dim=1, keepdim=True)
    identity = torch.eye(Z.shape[1], device=Z.device)
    return Z.mT @ torch.linalg.solve(Z @ Z.mT + job.l2 * Z.shape[1] * identity, job.y)


def loop(job: Job) -> None:
    model = PoissonRegressor(alpha=job.l2)
    if job.cost != "poisson":
        model = LogisticRegression(C=1 / (job.l2 * job.X.shape[1]) if job.l2 else math.inf)
    pairs = zip(job.X[:LOOPED].cpu().numpy(), job.y[:LOOPED].cpu().numpy(), strict=True)
    with threadpool_limits(1):  # which is its quickest on problems so small
        for X, y in pairs:
            model.fit(X, y)


def jobs() -> list[Job]:
    X = torch.randn(10_000, 200, 8, dtype=torch.float64)
    h = X @ torch.randn(8, dtype=torch.float64) / 3
    y = h + torch.randn_like(h)
    windows = X.flatten(0, 1)[:20_249, :3].contiguous().unfold(0, 250, 1).mT
    draws = torch.poisson(torch.ones(1000, 5000, dtype=torch.float64))
    episodes = torch.randn(64, 25, 1600)
    classes = torch.arange(25).expand(64, 25) % 5
    indicators = torch.nn.functional.one_hot(classes).float()
    many = "10,000 of 200 × 8"
    rolled = y.flatten()[:20_249].unfold(0, 250, 1)
    one = X.flatten(0, 1)[:5000], y.flatten()[:5000]
    few_shot = "64 episodes of 25 × 1,600 float32, 5 classes"
    return [
        Job(many, X, y, "`lstsq`", lstsq),
        Job(f"{many} float32", X.float(), y.float(), "`lstsq`", lstsq),
        Job(many, X, h.sigmoid().bernoulli(), "scikit-learn", loop, "logistic"),
        Job(many, X, torch.poisson(h.exp()), "scikit-learn", loop, "poisson"),
        Job("20,000 windows of 250 × 3", windows, rolled, "`lstsq`", lstsq),
        Job("1,000 weightings of 5,000 × 8", *one, "`lstsq`", lstsq, weights=draws),
        Job(few_shot, episodes, indicators, "`linalg.solve` by kernel", kernel_ridge, l2=0.1),
        Job(few_shot, episodes, classes, "scikit-learn", loop, "softmax", l2=0.1),
        Job("One of 200 × 8", X[:1], y[:1], "`lstsq`", lstsq),
    ]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    found = work(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, found


def compare(job: Job) -> None:
    for_peer = job._replace(X=with_ones(job.X)) if job.peer is lstsq else job
    share = min(LOOPED / len(job.X), 1) if job.peer is loop else 1
    rounds = []
    for _ in range(ROUNDS):
        alone, _ = timed(job.solve, job.X)
        forward, coef = timed(job.solve, job.X.detach().requires_grad_())
        backward, _ = timed(coef.square().sum().backward)
        rounds.append((alone, forward, backward, timed(job.peer, for_peer)[0] / share))
        time.sleep(0.3)  # the peer's threads go on spinning for a while
    alone, forward, backward, peer = map(min, zip(*rounds, strict=True))
    cells = [job.name, job.cost, f"{alone * 1000:,.1f}", f"{job.peer_name} {peer / alone:.3g}×"]
    print(f"| {' | '.join(cells)} | {backward / forward:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    torch.manual_seed(0)
    with torch.device(parser.parse_args().device):
        made = jobs()
    print("| Problems | Cost | Ours, ms | The peer's time over ours | Backward over forward |")
    print("| --- " * 5 + "|")
    for job in made:
        compare(job)


if __name__ == "__main__":
    main()
