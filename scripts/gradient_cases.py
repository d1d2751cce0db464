"""Hard cases for a gradient checker, half of them wrong on purpose.

Each has the closed form of its true gradient. A test proves every label against that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    draw: Callable[[], list[Tensor]]  # the first input is the one to check
    fn: Function
    truth: Function  # the gradient of the output's sum
    formula: Function | None = None
    kind: str | None = None  # None if right; "any" if wrong in a way whose name could be argued

    def inputs(self, seed: int) -> list[Tensor]:
        torch.manual_seed(seed)
        first, *rest = self.draw()
        return [first.requires_grad_(), *rest]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def positive(*shape: int) -> Tensor:
    return torch.rand(shape, dtype=torch.float64) + 0.5


def with_backward(fn: Function, backward: Function) -> Function:
    """`fn` as an autograd.Function whose gradient is backward(grad_output, *inputs)."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return fn(*inputs)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            inputs = ctx.saved_tensors
            return backward(upstream, *inputs), *[None] * (len(inputs) - 1)

    return Custom.apply


def squares(w: Tensor, X: Tensor, y: Tensor) -> Tensor:
    return ((X @ w - y) ** 2).mean() / 2


def squares_slope(w: Tensor, X: Tensor, y: Tensor) -> Tensor:
    return X.T @ (X @ w - y) / len(y)


def regression(x_unit: float = 1, y_unit: float = 1) -> list[Tensor]:
    return [normal(8) * y_unit / x_unit, normal(30, 8) * x_unit, normal(30) * y_unit]


def at_minimum(noise: float) -> list[Tensor]:
    w, X, y = regression(1e3, 1e5)
    y = X @ w + noise * y
    return [torch.linalg.lstsq(X, y).solution, X, y]


def elementwise(draw: Callable[[], Tensor], f: Function, slope: Function) -> Case:
    return Case(lambda: [draw()], lambda x: f(x).sum(), slope, slope)


def changed_at(values: Tensor, index: int, factor: float) -> Tensor:
    return values * torch.where(torch.arange(len(values)) == index, factor, 1.0)


def times(case: Case, factor: float, kind: str) -> Case:
    return replace(case, formula=lambda *inputs: factor * case.truth(*inputs), kind=kind)


def least_squares(draw: Callable[[], list[Tensor]]) -> Case:
    return Case(draw, squares, squares_slope, squares_slope)


def ridge_slope(w: Tensor, X: Tensor, y: Tensor) -> Tensor:
    return squares_slope(w, X, y) + changed_at(w, 0, 0.0)


RIGHT = {
    "least squares": least_squares(regression),
    "float32": least_squares(lambda: [x.float() for x in regression()]),
    "dollars": least_squares(lambda: regression(3e3, 5e5)),
    "dollars from zero": least_squares(lambda: [0 * normal(8), *regression(3e3, 5e5)[1:]]),
    "at a minimum": least_squares(lambda: at_minimum(1.0)),
    "at an exact fit": least_squares(lambda: at_minimum(0.0)),
    "near 1e-9": least_squares(lambda: regression(1e9)),
    "near 1e9": least_squares(lambda: regression(1e-9)),
    "ridge": Case(regression, lambda w, X, y: squares(w, X, y) + (w[1:] ** 2).sum() / 2, ridge_slope, ridge_slope),
    "relu by its kink": elementwise(lambda: 1e-7 * normal(6).sign(), torch.relu, lambda x: (x > 0) * 1.0),
    "abs by a kink at 1": elementwise(lambda: 1 + 1e-7 * normal(6).sign(), lambda x: (x - 1).abs(), lambda x: (x - 1).sign()),
    "log by its edge": elementwise(lambda: 1e-7 * positive(5), torch.log, lambda x: 1 / x),
    "root by an edge at 2": elementwise(lambda: 2 + 1e-7 * positive(5), lambda x: (x - 2).sqrt(), lambda x: 0.5 / (x - 2).sqrt()),
    "saturated sigmoid": elementwise(lambda: 40 * positive(8) * normal(8).sign(), torch.sigmoid, lambda x: 0.25 / (x / 2).cosh() ** 2),
    "naive softplus": elementwise(lambda: -20 * positive(5), lambda x: (1 + x.exp()).log(), torch.sigmoid),
    "fast wave": elementwise(lambda: normal(5), lambda x: (1e4 * x).sin(), lambda x: 1e4 * (1e4 * x).cos()),
    "sine of 1e9": elementwise(lambda: 1e9 * positive(4), torch.sin, torch.cos),
    "steep exponential": elementwise(lambda: 100 * positive(1), torch.exp, torch.exp),
    "cube at zero": elementwise(lambda: 0 * normal(3), lambda x: x**3, lambda x: 3 * x**2),
    "tiny slope": elementwise(lambda: normal(4), lambda x: 1 + 1e-8 * x, lambda x: 1e-8 + 0 * x),
    "huge constant": elementwise(lambda: normal(3), lambda x: 1e14 + x, torch.ones_like),
    "100,000 elements": elementwise(lambda: normal(100_000), torch.sin, torch.cos),
    "unused input": Case(lambda: [normal(3), normal(3)], lambda x, z: z.sum(), lambda x, z: 0 * x, lambda x, z: 0 * x),
    "harmless detach": Case(lambda: [normal(6)], lambda x: (x - x.max().detach()).exp().sum().log() + x.max().detach(), lambda x: x.softmax(0)),
    "non-contiguous": Case(lambda: [normal(5, 6)[:, ::2].T], lambda x: x**3, lambda x: 3 * x**2),
    "integer indices": Case(lambda: [normal(5), torch.randint(5, (9,))], lambda x, i: x[i], lambda x, i: i.bincount(minlength=5) * 1.0),
    "bilinear": Case(lambda: [normal(4, 4), normal(4), normal(4)], lambda W, a, b: a @ W @ b, lambda W, a, b: a.outer(b), lambda W, a, b: a.outer(b)),
    "custom backward": Case(lambda: [normal(7)], with_backward(torch.sin, lambda g, x: g * x.cos()), torch.cos),
}  # fmt: skip


def mistaken(name: str, kind: str, **changes: Function | None) -> Case:
    return replace(RIGHT[name], kind=kind, **changes)


WRONG = {
    "dropped half": times(RIGHT["least squares"], 2, "scale"),
    "sum for mean": times(RIGHT["float32"], 30, "scale"),
    "m - 1 for m": times(RIGHT["dollars"], 30 / 29, "scale"),
    "1.0005": times(RIGHT["least squares"], 1.0005, "scale"),
    "1.0005 in float32": times(RIGHT["float32"], 1.0005, "scale"),
    "1.0005 in dollars": times(RIGHT["dollars from zero"], 1.0005, "scale"),
    "1.0005 near 1e-9": times(RIGHT["near 1e-9"], 1.0005, "scale"),
    "1.0005 by an edge": times(RIGHT["root by an edge at 2"], 1.0005, "scale"),
    "sign near 1e9": times(RIGHT["near 1e9"], -1, "sign"),
    "sign of 1e-8": times(RIGHT["tiny slope"], -1, "sign"),
    "sign by a kink": times(RIGHT["abs by a kink at 1"], -1, "sign"),
    "double under a constant": times(RIGHT["huge constant"], 2, "scale"),
    "half of 100,000": times(RIGHT["100,000 elements"], 0.5, "scale"),
    "zero for a small slope": times(RIGHT["naive softplus"], 0, "missing"),
    "transposed": mistaken("bilinear", "transposed", formula=lambda W, a, b: b.outer(a)),
    "column for vector": mistaken("least squares", "shape", formula=lambda *x: squares_slope(*x)[:, None]),
    "broadcast": mistaken("least squares", "mismatch", formula=lambda w, X, y: X.T @ (X @ w[:, None] - y).mean(1) / 30),
    "penalised intercept": mistaken("ridge", "partial", formula=lambda w, X, y: squares_slope(w, X, y) + w),
    "offset at a minimum": mistaken("at a minimum", "any", formula=lambda *x: squares_slope(*x) + 1e3),
    "one in 100,000": mistaken("100,000 elements", "partial", formula=lambda x: x.cos() + 0.1 * (torch.arange(len(x)) == 61_803)),
    "sine for cosine": mistaken("100,000 elements", "mismatch", formula=torch.sin),
    "relu without its mask": replace(elementwise(lambda: -0.1 * positive(4), torch.relu, torch.zeros_like), formula=torch.ones_like, kind="any"),
    "detach": mistaken("least squares", "missing", formula=None, fn=lambda w, X, y: squares(w.detach(), X, y)),
    "item": mistaken("least squares", "missing", formula=None, fn=lambda *x: torch.tensor(squares(*x).item())),
    "half detached": mistaken("non-contiguous", "scale", fn=lambda x: x * x.detach() ** 2),
    "ignores grad_output": mistaken("custom backward", "any", fn=with_backward(torch.sin, lambda g, x: x.cos())),
    "scalar ignores grad_output": mistaken("least squares", "any", formula=None, fn=with_backward(squares, lambda g, *x: squares_slope(*x))),
    "NaN through where": Case(lambda: [-positive(4)], lambda x: torch.where(x > 0, x.sqrt(), 2 * x), lambda x: 2 + 0 * x, kind="nonfinite"),
}  # fmt: skip
