"""Hand autograd gradients that were found some other way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def with_gradients(value: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """`value`, as a number whose gradients by `inputs` are these."""
    apply: Callable[..., Tensor] = _Known.apply
    return apply(value.detach().requires_grad_(), gradients, *inputs)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: Sequence[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * upstream.reshape(()) for gradient in ctx.gradients)
