"""The backward pass, for an objective that must see the gradients before the loop does."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..loop import in_use
from ..support.devices import autocasting, outside_autocast
from ..support.tensors import real_numbers

FIRST_SCALE = 2.0**16
LARGEST = 2.0**24
SMALLEST = 2.0**-24
CALM_STEPS = 200  # without an overflow, after which the scale is doubled


class Backward:
    """Under float16 autocast small gradients round to zero, so it runs on a multiple of the loss.

    No step is skipped: a pass that overflows is taken again at a smaller scale.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_scaled = torch.float16 in map(torch.get_autocast_dtype, autocasting(device))
        self.full_precision = outside_autocast(device)
        self.scale = FIRST_SCALE
        self.calm = 0

    def __call__(self, loss: Tensor, model: nn.Module) -> dict[Tensor, Tensor]:
        """The gradient of each parameter that has one."""
        if not self.is_scaled:
            return self._gradients(loss, model)
        if self.calm == CALM_STEPS:
            self.scale = min(2 * self.scale, LARGEST)
            self.calm = 0
        while True:
            found = self._gradients(loss * self.scale, model)
            finite = [real_numbers(gradient).isfinite().all() for gradient in found.values()]
            if torch.stack(finite).all() or self.scale <= SMALLEST:
                self.calm += 1
                return {parameter: gradient / self.scale for parameter, gradient in found.items()}
            self.scale = self.scale / 4
            self.calm = 0

    def _gradients(self, loss: Tensor, model: nn.Module) -> dict[Tensor, Tensor]:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with self.full_precision():
            found = torch.autograd.grad(
                loss, parameters, retain_graph=self.is_scaled, allow_unused=True
            )
        return dict(zip(*in_use(parameters, found), strict=True))


def with_gradients(value: Tensor, gradients: Mapping[Tensor, Tensor]) -> Tensor:
    """`value` as the whole of a loss, so that the loop's backward pass hands on these gradients."""
    apply: Callable[..., Tensor] = _Known.apply
    return apply(value.detach().reshape(()), list(gradients.values()), *gradients)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        """Nothing follows this node, so what comes back to it is 1."""
        return None, None, *vars(ctx).pop("gradients")
