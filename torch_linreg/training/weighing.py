"""How much a batch counts in a mean over several: what its cost divided by."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from ..costs import Cost
from ..support.compat import tree_leaves, tree_map_only
from ..support.devices import autograd_on, widest_float

BLANK = 0.3125  # a prediction that is a probability, and equal to no label


def counting(cost: Cost, counts: list[Tensor]) -> Cost:
    """`cost`, which also adds to `counts` a number in proportion to the targets that it scores."""

    def counted(prediction: Any, y: Any) -> Tensor:
        counts.append(_targets_scored(cost, prediction, y))
        return cost(prediction, y)

    return counted


def _targets_scored(cost: Cost, prediction: Any, y: Any) -> Tensor:
    """A cost may ignore some class labels, such as padding. Their predictions have no slope."""
    labels = tree_leaves(y)[0]
    count = torch.tensor(labels.numel(), device="cpu")
    if labels.is_floating_point():
        return count
    with autograd_on():
        blank = in_place_of(prediction, lambda h: torch.full_like(h, BLANK, requires_grad=True))
        leaves = [leaf for leaf in tree_leaves(blank) if getattr(leaf, "requires_grad", False)]
        if not leaves:
            return count
        weights = _ClassWeights()
        with weights:
            mean = cost(in_place_of(blank, torch.clone), y)
        if weights.total is not None:
            return weights.total
        slopes = torch.autograd.grad(mean * labels.numel(), leaves, materialize_grads=True)
    return torch.stack([slope.count_nonzero() for slope in slopes]).sum()


class _ClassWeights(TorchFunctionMode):
    """Under class weights, torch's mean divides by their total, which no slope shows."""

    total: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in (cross_entropy, nll_loss) and options["weight"] is not None:
            labels = args[1]
            weight = options["weight"].detach()
            if options["reduction"] == "mean" and not labels.is_floating_point():
                kept = labels != options["ignore_index"]
                wide = weight.to(widest_float(weight.device))
                self.total = (wide[labels.long() * kept] * kept).sum()
        return func(*args, **options)


def in_place_of(prediction: Any, make: Callable[[Tensor], Tensor]) -> Any:
    """With each tensor of floats in it replaced."""
    return tree_map_only(Tensor, lambda h: make(h) if h.is_floating_point() else h, prediction)
