"""Time, extra memory and error of `fit` beside direct solvers, in one process on the same data.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python scripts/bench_fit.py [--device cuda] [--more]

Host memory is read from /proc, so this needs Linux.
"""

import argparse
import importlib.util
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
SHAPES = {
    "cpu": [(10**6, 100, SINGLE), (10**6, 100, DOUBLE), (10**5, 1000, SINGLE)],
    "cuda": [(5 * 10**6, 128, SINGLE), (5 * 10**6, 128, DOUBLE), (244_000, 1024, SINGLE)],
}
MORE = [(10**5, 100, SINGLE), (10**7, 5, DOUBLE), (10**4, 2000, DOUBLE), (10**4, 20, DOUBLE)]
MORE += [(100, 5, DOUBLE)]


def make_data(m: int, d: int, dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    """Columns with condition number 1e3 and means from 1 to 5; noise of 0.1 in the target."""
    torch.manual_seed(0)
    with torch.device(device):
        rotation = torch.linalg.qr(torch.randn(d, d, dtype=DOUBLE)).Q
        mixing = torch.logspace(0, -3, d, dtype=DOUBLE)[:, None] * rotation
        means, w = 1 + 4 * torch.rand(d, dtype=DOUBLE), torch.randn(d, dtype=DOUBLE)
        X, y = torch.empty(m, d, dtype=dtype), torch.empty(m, dtype=dtype)
        for rows, targets in zip(X.split(10_000), y.split(10_000), strict=True):
            rows.copy_(torch.randn(rows.shape, dtype=DOUBLE) @ mixing + means)
            targets.copy_(rows.double() @ w + 3 + 0.1 * torch.randn(len(rows), dtype=DOUBLE))
    return X, y


def reference(X: Tensor, y: Tensor) -> Tensor:
    """QR of the centred columns, in float64."""
    A, t = X.double() - X.double().mean(dim=0), y.double() - y.double().mean()
    return torch.linalg.lstsq(A, t[:, None], driver="gels").solution[:, 0]


def with_ones(X: Tensor) -> Tensor:
    return torch.nn.functional.pad(X, (0, 1), value=1.0)


def lstsq(X: Tensor, y: Tensor) -> Tensor:
    # The CPU's default driver, gelsy, is slower and takes these float32 columns for dependent.
    return torch.linalg.lstsq(with_ones(X), y[:, None], driver="gels").solution[:-1, 0]


def normal_equations(X: Tensor, y: Tensor) -> Tensor:
    A = with_ones(X)
    return torch.linalg.solve(A.T @ A, A.T @ y)[:-1]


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


def compare(m: int, d: int, dtype: torch.dtype, device: str) -> None:
    X, y = make_data(m, d, dtype, device)
    truth, shape = reference(X, y).cpu(), f"{m:,} × {d} {str(dtype).removeprefix('torch.')}"
    for name, solve in solvers(device).items():
        time.sleep(0.3)  # the last solver's threads go on spinning for a while
        first, coef = seconds(solve, X, y)
        warm = min(seconds(solve, X, y)[0] for _ in range(2 if first > 2.2 else 9))
        error = (torch.as_tensor(coef).cpu() - truth).abs().max() / truth.abs().max()
        memory = extra_bytes(solve, X, y) / X.nbytes
        if name == "torch_linreg":
            ours, result = warm, tl.fit(X, y, device=device)
            passes = result.steps + (-1 if result.evidence.factor == "sample" else 2)
            reads = warm / min(seconds(torch.sum, X)[0] for _ in range(5))
            relative = f"{passes} passes, {reads:.0f} reads of X"
        else:
            relative = f"{warm / ours:.2g}×"
        times = f"{first * 1000:,.1f} | {warm * 1000:,.1f}"
        print(
            f"| {shape} | {name} | {times} | {relative} | {max(memory, 0):.2f} | {error:.0e} |",
            flush=True,
        )
        shape = ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--more", action="store_true", help="small, narrow and wide shapes instead")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*[Ii]ll-conditioned")
    print("| Shape | Solver | First, ms | Warm, ms | Against ours | Extra memory / X | Error |")
    print("| --- " * 7 + "|")
    for shape in MORE if arguments.more else SHAPES[arguments.device]:
        compare(*shape, arguments.device)


if __name__ == "__main__":
    main()
