"""Where a user's cost is called: beside its own tensors, and where it is safe for it to fail."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..costs import Cost
from ..errors import REFUSALS, plain_memory_errors
from ..support.compat import tree_map_only
from ..support.devices import CPU

FAR = 1e30  # a prediction outside any domain that has an end


class CostNeeds(NamedTuple):
    host: bool  # whether it must be called on the CPU
    domain: bool  # whether it raises an error for some predictions, as binary_cross_entropy does


class OnHost(TorchFunctionMode):
    """Every operation takes copies on the CPU, even of the tensors that a cost holds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class PlacedCost:
    """The cost, for h and y on any device. Outside its domain it is NaN, as a logarithm is."""

    cost: Cost
    needs: CostNeeds
    device: torch.device  # of the rows

    def __call__(self, h: Tensor, y: Tensor) -> Tensor:
        try:
            with plain_memory_errors():
                found = self._where_it_runs(h, y)
        except REFUSALS:
            if not self.needs.domain:
                raise
            return h.sum() * math.nan
        return found.to(h.device) if isinstance(found, Tensor) else found

    def _where_it_runs(self, h: Tensor, y: Tensor) -> Tensor:
        if self.needs.host and self.device != CPU:
            with OnHost():
                return self.cost(h.cpu(), y.cpu())
        return self.cost(h.to(self.device), y.to(self.device))


def needs_of(cost: Cost, guesses: list[Tensor], y: Tensor) -> CostNeeds:
    """It is tried on the CPU first. A GPU that fails one assertion fails every call after it."""

    def runs(h: Tensor, y: Tensor, on_host: bool = True) -> bool:
        try:
            with torch.enable_grad():
                PlacedCost(cost, CostNeeds(on_host, False), y.device)(
                    h.clone().requires_grad_(), y.clone()
                )
        except REFUSALS:
            return False
        return True

    taken = [h for h in guesses if runs(h, y)]
    if not taken:  # Either y is outside its domain, or it is written for a GPU alone.
        return CostNeeds(host=runs(guesses[0], torch.zeros_like(y)), domain=False)
    domain = len(taken) < len(guesses) or not all(runs(h * FAR, y) for h in guesses)
    return CostNeeds(host=domain or not runs(taken[0], y, on_host=False), domain=domain)
