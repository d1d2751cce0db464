"""What each optional path of `fit` gains, and what reading the rows only once costs.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python scripts/bench_paths.py
"""

import math
from typing import Any
from unittest import mock

from bench_fit import DOUBLE, SINGLE, best_times, label, make_data
from torch import Tensor

import torch_linreg as tl

TALL, NARROW, PROBE = (10**6, 20, DOUBLE, 1), (10**7, 5, DOUBLE, 1), (50_000, 768, SINGLE, 100)
SAMPLED, WIDE = (10**6, 100, SINGLE, 1), (10**5, 1000, SINGLE, 1)
WITHOUT = [  # a path, a shape, and what to put in its place
    ("The sampled factor", SAMPLED, "solver.squares.factorised_sample", lambda *_: None),
    ("The sampled factor", WIDE, "solver.squares.factorised_sample", lambda *_: None),
    ("Both kernels", TALL, "support.limits.LIMITS.compiled_numbers", math.inf),
    ("Condensing in NumPy", (10**5, 60, DOUBLE, 1), "rows.arrays.threaded_sums", lambda *_: None),
    ("The kernel for products", TALL, "rows.operator.MAX_VECTORS", 0),
    ("The kernel for products", NARROW, "rows.operator.MAX_VECTORS", 0),
]


def without(path: str, shape: Any, name: str, stand_in: Any) -> None:
    def other(X: Tensor, y: Tensor) -> None:
        with mock.patch(f"torch_linreg.{name}", stand_in):
            tl.fit(X, y)

    usual, slower = best_times(
        {"usual": tl.fit, "other": other}, *make_data(*shape, "cpu")
    ).values()
    print(f"| {path} | {label(*shape)} | {slower / usual:.2g}× |", flush=True)


def in_batches(shape: Any) -> None:
    def batches(X: Tensor, y: Tensor) -> Any:
        return zip(X.split(4096), y.split(4096), strict=True)

    def added(X: Tensor, y: Tensor) -> None:
        rows = tl.Condensed()
        for batch in batches(X, y):
            rows.add(*batch)
        tl.fit(rows)

    works = {"arrays": tl.fit, "list": lambda X, y: tl.fit(list(batches(X, y)))}
    works |= {"generator": lambda X, y: tl.fit(batches(X, y)), "Condensed": added}
    arrays, *others = best_times(works, *make_data(*shape, "cpu")).values()
    print(f"| {label(*shape)} | {' | '.join(f'{t / arrays:.2g}×' for t in others)} |", flush=True)


if __name__ == "__main__":
    print("| Path | Shape | Time without it |\n| --- | --- | --- |")
    for case in WITHOUT:
        without(*case)
    print("\n| Time over that of arrays | List | Generator | `Condensed` |\n" + "| --- " * 4 + "|")
    for shape in TALL, PROBE:
        in_batches(shape)
