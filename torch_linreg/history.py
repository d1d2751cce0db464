"""What happened at each step of a run."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .support.limits import LIMITS
from .support.tensors import Floats, to_floats

MAX_WATCHED = 1000  # parameters in a model whose path is kept


class History:
    """`cost[i]` is the cost of the batch that step i saw, at the values `parameters[name][i]`.

    Each array in `parameters` has one more entry than `cost`: where the run ended. `final_cost` is
    the cost there, over all rows, or NaN if whatever ran the loop does not know them.
    `validation[e]` is the held-out cost after epoch e. `len(history)` is the number of steps.
    """

    validation: Floats = np.empty(0)
    validated_at: Floats = np.empty(0)  # the steps that had been taken, for each of those
    score: Callable[[], float] | None = None  # finds `final_cost`, when that is first asked for

    def __init__(self, parameters: Mapping[str, Tensor], whole: bool = False) -> None:
        """Keep the parameters' paths if they are small, or wanted `whole`."""
        self._tracked = dict(parameters)
        self._whole = whole
        self._costs = _Series()
        self._paths = {name: _Series() for name in parameters}
        self._now: dict[str, Tensor] = {}

    @cached_property
    def cost(self) -> Floats:
        return self._costs.array()

    @cached_property
    def parameters(self) -> dict[str, Floats]:
        return {name: self._paths[name].array(then=now) for name, now in self._now.items()}

    @cached_property
    def final_cost(self) -> float:
        cost = self.score() if self.score else math.nan
        self.score = None  # which lets go of the model and the data
        return cost

    def record(self, loss: Tensor) -> None:
        """Note a step's cost, before the step is taken."""
        self._costs.append(loss.detach().squeeze() if loss.ndim else loss.detach())
        self.mark()
        for name, now in self._now.items():
            self._paths[name].append(now)

    def mark(self) -> None:
        """Note where the parameters are, as the end of their paths so far."""
        if self._costs.length > self._max_steps:
            self._tracked = {}
            self._paths = {}
        self._now = {name: tensor.detach().clone() for name, tensor in self._tracked.items()}
        for outdated in "cost", "parameters", "final_cost", "score":
            vars(self).pop(outdated, None)

    def latest_cost(self) -> float:
        return float((self._costs.recent or self.cost)[-1])

    def restore(self, cost: Floats, paths: Mapping[str, Floats]) -> None:
        """Start from the steps that a checkpoint recorded."""
        if len(cost):
            self._costs = _Series(cost)
            self._tracked = {name: self._tracked[name] for name in paths}
            self._paths = {name: _Series(path) for name, path in paths.items()}
        self.mark()

    @cached_property
    def _max_steps(self) -> float:
        """Return the most steps whose paths fit. Ask after a step, which sizes a lazy module."""
        if self._whole:
            return math.inf
        if any(is_lazy(t) or t.is_complex() or t.is_sparse for t in self._tracked.values()):
            return -1
        size = sum(tensor.numel() for tensor in self._tracked.values())
        return LIMITS.history_numbers / size if 0 < size <= MAX_WATCHED else -1

    def __len__(self) -> int:
        """Count the steps without reading the costs, which would take longer with every epoch."""
        return len(self.cost) if "cost" in vars(self) else self._costs.length

    def __repr__(self) -> str:
        known = vars(self).get("final_cost", math.nan)
        ending = "" if math.isnan(known) else f", final cost {known:.6g}"
        return f"History({len(self)} steps{ending})"

    def __getstate__(self) -> dict[str, Any]:
        arrays = "cost", "parameters", "validation", "validated_at"
        state = {name: getattr(self, name) for name in arrays} | {"final_cost": math.nan}
        with suppress(Exception):  # a source that has gone must not cost the user the rest
            state["final_cost"] = self.final_cost
        return state


class Unrecorded(History):
    """This is for a run that keeps its own record, or wants none."""

    def __init__(self) -> None:
        pass

    def record(self, loss: Tensor) -> None:
        pass

    def mark(self) -> None:
        pass


class _Series:
    """This array grows. Its values stay on their device until read, so no step waits for a GPU."""

    def __init__(self, *read: Floats) -> None:
        self.read = list(read)
        self.length = sum(map(len, read))
        self.blocks: list[Tensor] = []
        self.recent: list[Tensor] = []

    def append(self, value: Tensor) -> None:
        if len(self.recent) == 1024:
            self._stack()
        self.recent.append(value)
        self.length += 1

    def array(self, then: Tensor | None = None) -> Floats:
        self._stack()
        if self.blocks:
            self.read = [np.concatenate([*self.read, to_floats(torch.cat(self.blocks))])]
            self.blocks = []
        last = [] if then is None else [to_floats(then)[None]]
        return np.concatenate(self.read + last or [np.empty(0)])

    def _stack(self) -> None:
        if self.recent:
            self.blocks.append(torch.stack(self.recent))
            self.recent = []
