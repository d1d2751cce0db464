"""Loss scaling, without which small gradients round to zero under float16 autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..loop import in_use
from ..support.devices import autocasting, outside_autocast
from ..support.gradients import with_gradients
from ..support.tensors import real_numbers
from .task import Parts

FIRST_SCALE, LARGEST, SMALLEST = 2.0**16, 2.0**24, 2.0**-24
CALM_STEPS = 200  # without an overflow, after which the scale is doubled


class LossScale:
    """The backward pass runs on a multiple of the loss: the largest that does not overflow.

    No step is skipped. A backward pass that overflows is taken again at a smaller scale.
    """

    def __init__(self) -> None:
        self.scale, self.calm = FIRST_SCALE, 0

    def applied(self, parts: Parts, device: torch.device) -> Parts:
        if torch.float16 not in map(torch.get_autocast_dtype, autocasting(device)):
            return parts

        def objective(model: nn.Module, batch: Any) -> Tensor:
            loss = parts.objective(model, batch)
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
            with outside_autocast(device):
                return with_gradients(loss, *self._gradients(loss, parameters))

        return parts._replace(objective=objective)

    def _gradients(
        self, loss: Tensor, parameters: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if self.calm == CALM_STEPS:
            self.scale, self.calm = min(2 * self.scale, LARGEST), 0
        while True:
            scaled = loss * self.scale
            found = torch.autograd.grad(scaled, parameters, retain_graph=True, allow_unused=True)
            used, gradients = in_use(parameters, found)
            finite = [real_numbers(gradient).isfinite().all() for gradient in gradients]
            if not used or torch.stack(finite).all() or self.scale <= SMALLEST:
                self.calm += 1
                return used, [gradient / self.scale for gradient in gradients]
            self.scale, self.calm = self.scale / 4, 0
