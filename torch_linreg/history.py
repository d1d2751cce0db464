"""What happened at each step of a run."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .support.tensors import Floats, to_floats


class History:
    """`cost[i]` is the cost of the batch that step i saw, at the values `parameters[name][i]`.

    Each array in `parameters` has one more entry than `cost`: where the run ended. `final_cost` is
    the cost there, over all rows. `len(history)` is the number of steps.
    """

    def __init__(self, parameters: Mapping[str, Tensor], most: float = math.inf) -> None:
        """The parameters' paths are kept unless they have more than `most` numbers in all."""
        self.cost: Floats = np.empty(0)
        self.parameters: dict[str, Floats] = {}
        self.final_cost = math.nan
        self._offered, self._most, self._costs = parameters, most, _Series()

    @cached_property
    def _paths(self) -> dict[str, tuple[Tensor, "_Series"]]:
        """Chosen when first needed, since a lazy module has no size until it has run."""
        few = sum(tensor.numel() for tensor in self._offered.values()) <= self._most
        return {name: (tensor.detach(), _Series()) for name, tensor in self._offered.items() if few}

    def record(self, loss: Tensor) -> None:
        self._costs.append(loss.detach().reshape(()))
        self._record_parameters()

    def latest_cost(self) -> float:
        return float((self._costs.recent or self._costs.read[-1].tolist())[-1])

    def so_far(self) -> tuple[Floats, dict[str, Floats]]:
        return self._costs.array(), {name: path.array() for name, (_, path) in self._paths.items()}

    def extend(self, cost: Floats, paths: Mapping[str, Floats]) -> None:
        """Take up the steps that a checkpoint recorded."""
        if len(cost):
            self._costs.read.append(cost)
            for name, path in paths.items():
                self._paths[name][1].read.append(path)

    def close(self, final_cost: float) -> None:
        """End the run: fill in the public attributes and let go of the model."""
        self._record_parameters()
        self.cost, self.parameters = self.so_far()
        self.final_cost = final_cost
        self._offered, self._costs, self._paths = {}, _Series(), {}

    def _record_parameters(self) -> None:
        for tensor, path in self._paths.values():
            path.append(tensor.clone())

    def __len__(self) -> int:
        return len(self.cost)

    def __repr__(self) -> str:
        return f"History({len(self)} steps, final cost {self.final_cost:.6g})"


class _Series:
    """A growing array. Its values stay on their device until read, so no step waits for a GPU."""

    def __init__(self) -> None:
        self.read: list[Floats] = []
        self.blocks: list[Tensor] = []
        self.recent: list[Tensor] = []

    def append(self, value: Tensor) -> None:
        if len(self.recent) == 1024:
            self._stack()
        self.recent.append(value)

    def array(self) -> Floats:
        self._stack()
        if self.blocks:
            self.read.append(to_floats(torch.cat(self.blocks)))
            self.blocks = []
        return np.concatenate(self.read or [np.empty(0)])

    def _stack(self) -> None:
        if self.recent:
            self.blocks.append(torch.stack(self.recent))
            self.recent = []
