"""Time, extra memory and error of `fit` beside direct solvers, in one process on the same data.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python scripts/bench_fit.py [--device cuda]

Host memory is read from /proc, so this needs Linux.
"""

import argparse
import importlib.util
import math
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import LinearRegression, Ridge
from torch import Tensor

import torch_linreg as tl

SINGLE, DOUBLE = torch.float32, torch.float64
SHAPES = {  # rows, columns, type and targets
    "cpu": [
        (120, 6, DOUBLE, 1),
        (10**4, 20, DOUBLE, 1),
        (10**5, 100, SINGLE, 1),
        (10**6, 20, DOUBLE, 1),
        (10**7, 5, DOUBLE, 1),
        (50_000, 768, SINGLE, 100),
        (10**6, 100, SINGLE, 1),
        (10**6, 100, DOUBLE, 1),
        (10**5, 1000, SINGLE, 1),
        (10**4, 2000, DOUBLE, 1),
    ],
    "cuda": [(5 * 10**6, 128, SINGLE, 1), (5 * 10**6, 128, DOUBLE, 1), (50_000, 768, SINGLE, 100)],
}
ROUNDS = 3


def make_data(m: int, d: int, dtype: torch.dtype, k: int, device: str) -> tuple[Tensor, Tensor]:
    """Columns with condition number 1e3 and means from 1 to 5; noise of 0.1 in the target."""
    torch.manual_seed(0)
    with torch.device(device):
        rotation = torch.linalg.qr(torch.randn(d, d, dtype=DOUBLE)).Q
        mixing = torch.logspace(0, -3, d, dtype=DOUBLE)[:, None] * rotation
        means, w = 1 + 4 * torch.rand(d, dtype=DOUBLE), torch.randn(d, k, dtype=DOUBLE)
        X, y = torch.empty(m, d, dtype=dtype), torch.empty(m, k, dtype=dtype)
        for rows, targets in zip(X.split(10_000), y.split(10_000), strict=True):
            rows.copy_(torch.randn(rows.shape, dtype=DOUBLE) @ mixing + means)
            targets.copy_(rows.double() @ w + 3 + 0.1 * torch.randn(targets.shape, dtype=DOUBLE))
    return X, y.squeeze(1)


def reference(X: Tensor, y: Tensor) -> Tensor:
    """QR of the centred columns, in float64."""
    A, t = X.double() - X.double().mean(dim=0), y.double() - y.double().mean(dim=0)
    return torch.linalg.lstsq(A, t.reshape(len(t), -1), driver="gels").solution.T


def with_ones(X: Tensor) -> Tensor:
    return torch.nn.functional.pad(X, (0, 1), value=1.0)


def lstsq(X: Tensor, y: Tensor) -> Tensor:
    # The CPU's default driver, gelsy, is slower and takes these float32 columns for dependent.
    return torch.linalg.lstsq(with_ones(X), y.reshape(len(y), -1), driver="gels").solution[:-1].T


def normal_equations(X: Tensor, y: Tensor) -> Tensor:
    A = with_ones(X)
    return torch.linalg.solve(A.T @ A, A.T @ y)[:-1].t()


def solvers(device: str) -> dict[str, Callable[[Tensor, Tensor], Any]]:
    found = {"torch_linreg": lambda X, y: tl.fit(X, y, device=device).coef, "lstsq": lstsq}
    if device == "cpu":
        ridge = Ridge(alpha=0, solver="cholesky")
        found["LinearRegression"] = lambda X, y: LinearRegression().fit(X.numpy(), y.numpy()).coef_
        found["Ridge"] = lambda X, y: ridge.fit(X.numpy(), y.numpy()).coef_
        return found
    found["normal equations"] = normal_equations
    if importlib.util.find_spec("cuml"):
        from cuml import LinearRegression as Cuml

        found["cuML"] = lambda X, y: Cuml(output_type="numpy").fit(X, y).coef_
    return found


def seconds(work: Callable[..., Any], X: Tensor, *more: Tensor) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(X, *more)
    if X.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def extra_bytes(work: Callable[[Tensor, Tensor], Any], X: Tensor, y: Tensor) -> int:
    def peak() -> int:
        if X.is_cuda:
            return torch.cuda.max_memory_allocated()
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    if X.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    work(X, y)
    return peak() - before


def best_times(works: dict[str, Callable[..., Any]], X: Tensor, y: Tensor) -> dict[str, float]:
    """In alternating rounds, since a shared machine's speed drifts. Each has half a second."""
    best = dict.fromkeys(works, math.inf)
    for _ in range(ROUNDS):
        for name, work in works.items():
            time.sleep(0.3)  # the last solver's threads go on spinning for a while
            until = time.perf_counter() + 0.5
            while time.perf_counter() < until:
                best[name] = min(best[name], seconds(work, X, y)[0])
    return best


def label(m: int, d: int, dtype: torch.dtype, k: int) -> str:
    return f"{m:,} × {d:,} {str(dtype).removeprefix('torch.')}" + f", {k} targets" * (k > 1)


def compare(shape: tuple[int, int, torch.dtype, int], device: str) -> None:
    (X, y), works = make_data(*shape, device), solvers(device)
    truth = reference(X, y).cpu()
    errors = {
        name: (torch.as_tensor(solve(X, y)).cpu() - truth).abs().max() / truth.abs().max()
        for name, solve in works.items()
    }
    times = best_times(works, X, y)
    ours, memory = times.pop("torch_linreg"), extra_bytes(works["torch_linreg"], X, y) / X.nbytes
    cells = [label(*shape), f"{ours * 1000:,.1f}", f"{max(memory, 0):.2f}"]
    cells += [f"{errors['torch_linreg']:.0e}"]
    cells += [f"{taken / ours:.3g}× ({errors[name]:.0e})" for name, taken in times.items()]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    device = parser.parse_args().device
    warnings.filterwarnings("ignore", message=".*[Ii]ll-conditioned")
    heads = ["Shape", "Ours, ms", "Extra memory / X", "Error", *list(solvers(device))[1:]]
    print(f"| {' | '.join(heads)} |\n" + "| --- " * len(heads) + "|")
    for shape in SHAPES[device]:
        compare(shape, device)


if __name__ == "__main__":
    main()
