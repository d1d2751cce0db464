"""Fused kernels as people write them, each beside a plain reference and with its usual mistakes.

A kernel computes in the type that `cast` gives it: float32, as is usual, or the inputs' own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

EPS = 1e-5


class Kernel(NamedTuple):
    shapes: Callable[[int, int], list[tuple[int, ...]]]  # of the inputs, given rows and columns
    reference: Callable[..., Tensor]
    forward: Callable[..., Tensor]
    backward: Callable[..., tuple[Tensor, ...]]  # of (mistake, grad_output, output, *inputs)
    mistakes: dict[str, str | None]  # and the kind of each, where that cannot be argued

    def inputs(self, rows: int, columns: int, dtype: torch.dtype, seed: int) -> list[Tensor]:
        torch.manual_seed(seed)
        return [
            torch.randn(shape).to(dtype).requires_grad_() for shape in self.shapes(rows, columns)
        ]

    def fused(self, mistake: str | None = None, upcast: bool = True) -> Callable[..., Tensor]:
        kernel = self

        def cast(tensors: Any) -> list[Tensor]:
            return [x.float() if upcast else x for x in tensors]

        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: Tensor) -> Tensor:
                output = kernel.forward(*cast(inputs)).to(inputs[0].dtype)
                ctx.save_for_backward(output, *inputs)
                return output

            @staticmethod
            def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
                found = kernel.backward(mistake, *cast([upstream, *ctx.saved_tensors]))
                return tuple(gradient.to(upstream.dtype) for gradient in found)

        return Fused.apply


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * w


def rms_norm_backward(mistake: str | None, g: Tensor, _: Tensor, x: Tensor, w: Tensor) -> Any:
    r = torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + EPS)
    h = g if mistake == "weight left out" else g * w
    inward = 0 if mistake == "term left out" else x * r**3 * (h * x).mean(-1, keepdim=True)
    by_w = g * x * r
    return r * h - inward, by_w.mean(0) if mistake == "mean for sum" else by_w.sum(0)


def layer_norm(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + EPS).sqrt()


def layer_norm_backward(mistake: str | None, g: Tensor, y: Tensor, x: Tensor) -> Any:
    r = torch.rsqrt(x.var(-1, correction=0, keepdim=True) + EPS)
    found = r * (g - g.mean(-1, keepdim=True) - y * (g * y).mean(-1, keepdim=True))
    if mistake == "last column masked":
        found[:, -1] = 0
    return (1.05 * found if mistake == "5% too large" else found,)


def softmax_backward(mistake: str | None, g: Tensor, y: Tensor, _: Tensor) -> Any:
    axis = 0 if mistake == "wrong axis" else -1
    found = y * (1 - y) * g if mistake == "diagonal only" else y * g - y * (g * y).sum(axis, True)
    return (found,)


def labels(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device) * 7 % x.shape[1]


def cross_entropy(x: Tensor) -> Tensor:
    return (x.logsumexp(-1) - x.gather(1, labels(x)[:, None])[:, 0]).mean()


def cross_entropy_backward(mistake: str | None, g: Tensor, _: Tensor, x: Tensor) -> Any:
    p, hot = (x - x.logsumexp(-1, True)).exp(), F.one_hot(labels(x), x.shape[1]).to(x.dtype)
    found = {"sign": hot - p, "probabilities left out": -hot}.get(mistake or "", p - hot)
    return (found * g / len(x),)


def gelu_backward(mistake: str | None, g: Tensor, _: Tensor, x: Tensor) -> Any:
    density = 0 if mistake == "term left out" else x * (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    return (g * ((1 + torch.erf(x / math.sqrt(2))) / 2 + density),)


def swiglu_backward(mistake: str | None, g: Tensor, _: Tensor, a: Tensor, b: Tensor) -> Any:
    s = a.sigmoid()
    by_a, by_b = g * b * s * (1 + a * (1 - s)), g * a * s
    return (by_b, by_a) if mistake == "gradients swapped" else (by_a, by_b)


def scores(q: Tensor, k: Tensor) -> Tensor:
    future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.T / math.sqrt(q.shape[1])).masked_fill(future, -math.inf)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = (scores(q, k) - scores(q, k).amax(-1, True)).exp()
    return weights @ v / weights.sum(-1, True)


def attention_backward(
    mistake: str | None, g: Tensor, y: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Any:
    p = scores(q, k).softmax(-1)
    by_scores = p * (g @ v.T - (g * y).sum(-1, True))
    by_scores = by_scores if mistake == "scale left out" else by_scores / math.sqrt(q.shape[1])
    return by_scores @ k, by_scores.T @ q, p.T @ g


def linear_backward(mistake: str | None, g: Tensor, _: Tensor, x: Tensor, w: Tensor) -> Any:
    by_w = torch.zeros_like(w, dtype=torch.promote_types(w.dtype, torch.float32))
    for row in range(len(x) - (mistake == "last row left out")):  # in order, as atomic adds might
        by_w += torch.outer(x[row], g[row])
    return g @ w.T, by_w.T if mistake == "transposed" else by_w


KERNELS = {
    "RMSNorm": Kernel(lambda m, n: [(m, n), (n,)], rms_norm, rms_norm, rms_norm_backward, {"weight left out": "mismatch", "term left out": None, "mean for sum": "scale"}),
    "LayerNorm": Kernel(lambda m, n: [(m, n)], lambda x: F.layer_norm(x, x.shape[1:], eps=EPS), layer_norm, layer_norm_backward, {"last column masked": "partial", "5% too large": "scale"}),
    "softmax": Kernel(lambda m, n: [(m, n)], lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True), softmax_backward, {"wrong axis": None, "diagonal only": None}),
    "cross-entropy": Kernel(lambda m, n: [(m, n)], lambda x: F.cross_entropy(x, labels(x)), cross_entropy, cross_entropy_backward, {"sign": "sign", "probabilities left out": None}),
    "GELU": Kernel(lambda m, n: [(m, n)], F.gelu, lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2, gelu_backward, {"term left out": "mismatch"}),
    "SwiGLU": Kernel(lambda m, n: [(m, n)] * 2, lambda a, b: F.silu(a) * b, lambda a, b: a * a.sigmoid() * b, swiglu_backward, {"gradients swapped": "mismatch"}),
    "attention": Kernel(lambda m, n: [(m, n)] * 3, lambda q, k, v: scores(q, k).softmax(-1) @ v, attention, attention_backward, {"scale left out": "scale"}),
    "linear": Kernel(lambda m, n: [(m, n), (n, n)], torch.matmul, torch.matmul, linear_backward, {"last row left out": None, "transposed": "transposed"}),
}  # fmt: skip
