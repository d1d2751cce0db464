"""Refuse targets that a cost would misread, and so turn into a wrong answer."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..costs import Cost, RowCost, Softmax
from ..errors import InputError
from ..support.matching import TARGET_CHECK, RefusedStepError

SHARES_SLACK = 0.01  # in their sum, which may have been rounded to 16 bits
ONE_OUTPUT = (
    "The cost takes a softmax over classes, but the model has one output. Give the model one "
    "output per class, or for two classes use cost=tl.costs.logistic."
)


class Domain(NamedTuple):
    low: float
    high: float
    refusal: str  # with a place for the value


class DomainCheck:
    """`cost`, with each built-in cost that it calls held to its domain.

    On the host a bad target is refused at once. On a device that would take a wait, so the least
    and most are kept there until `verify`.
    """

    def __init__(self, cost: Cost) -> None:
        self.cost = cost
        self.extremes: dict[Domain, tuple[Tensor, Tensor]] = {}

    def __call__(self, prediction: Any, y: Any) -> Tensor:
        token = TARGET_CHECK.set(self._noted)
        try:
            return self.cost(prediction, y)
        finally:
            TARGET_CHECK.reset(token)

    def verify(self) -> None:
        while self.extremes:
            domain, (least, most) = self.extremes.popitem()
            for value in least.item(), most.item():
                if value < domain.low or value > domain.high:  # NaN is reported with its row
                    raise RefusedStepError(domain.refusal.format(value))

    def _noted(self, cost: RowCost, h: Tensor, y: Tensor) -> Tensor:
        if not y.numel():
            return y
        for domain, values in _domains(cost, h, y.detach()):
            least, most = values.aminmax()
            if before := self.extremes.get(domain):
                least = torch.minimum(least, before[0])
                most = torch.maximum(most, before[1])
            self.extremes[domain] = least, most
        if y.is_cpu:
            self.verify()
        elif isinstance(cost, Softmax) and y.ndim == 1:
            return y.clamp(0, h.shape[1] - 1)  # an index out of range would disable the device
        return y


def _domains(cost: RowCost, h: Tensor, y: Tensor) -> Iterator[tuple[Domain, Tensor]]:
    """Each range that the cost needs, beside the values that must lie in it."""
    low, high = cost.domain
    if isinstance(cost, Softmax) and y.ndim == 1:
        last = h.shape[1] - 1
        refusal = (
            f"y has the class {{}}, but the model's outputs are for the classes 0 to {last}. "
            "Number the classes from 0, and give the model an output for each."
        )
        yield Domain(0, last, refusal), y
    elif isinstance(cost, Softmax):
        refusal = (
            "With a column for each class, softmax needs shares that are zero or more and add up "
            "to 1 in each row, not {:g}. If a row may be in several classes, use costs.logistic."
        )
        yield Domain(0, math.inf, refusal), y
        yield Domain(1 - SHARES_SLACK, 1 + SHARES_SLACK, refusal), y.sum(dim=1)
    elif (low, high) != RowCost.domain:
        needs = f"from {low:g} to {high:g}" if high < math.inf else f"of {low:g} or more"
        advice = "Code no as 0 and yes as 1" if (low, high) == (0, 1) else "Correct it"
        name = type(cost).__name__.lower()
        refusal = f"The {name} cost needs a target {needs}, not {{:g}}. {advice}, or use another."
        yield Domain(low, high, refusal), y


class SoftmaxCheck(TorchFunctionMode):
    """Watch a cost for a softmax that is not over classes.

    A one-column prediction arrives flat, and whole numbers of its shape arrive as floats. torch
    would then take the rows for one row's classes, and labels for their probabilities.
    """

    def __init__(self, prediction: Any, y: Any) -> None:
        """Both are as they were before they were matched."""
        super().__init__()
        self.flat = self.reshaped = self.labels = False
        if isinstance(prediction, Tensor) and isinstance(y, Tensor):
            self.flat = y.ndim == 1 and prediction.numel() == len(y)
            self.reshaped = self.flat and prediction.shape != y.shape
            self.labels = not y.is_floating_point()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "cross_entropy":
            self._check_cross_entropy(*args[:2])
        elif name in ("softmax", "log_softmax") and self.reshaped and args and args[0].ndim == 1:
            axis = args[1] if len(args) > 1 else options.get("dim")
            if axis != 0:  # which asks for the rows
                raise InputError(ONE_OUTPUT)
        return func(*args, **options)

    def _check_cross_entropy(self, h: Tensor, y: Tensor) -> None:
        axis = min(h.ndim - 1, 1)
        if h.ndim and h.shape[axis] == 1:
            raise InputError(ONE_OUTPUT)
        if h.shape != y.shape:
            return
        are_shares = bool(((y.sum(dim=axis) - 1).abs() <= SHARES_SLACK).all())
        if self.flat and h.ndim == 1 and (self.reshaped or self.labels or not are_shares):
            raise InputError(ONE_OUTPUT)
        if self.labels and y.is_floating_point() and not are_shares:
            raise InputError(
                f"y has the prediction's shape {tuple(h.shape)}, so cross_entropy would take its "
                "labels for probabilities. Give the prediction an axis of classes after the rows."
            )
