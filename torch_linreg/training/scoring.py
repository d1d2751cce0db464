"""The cost of a batch and the mean cost of many, with the checks that keep them meaningful."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from ..costs import Cost, RowCost
from ..errors import REFUSALS, InputError, LinregError, plain_memory_errors
from ..support.compat import tree_leaves, tree_map_only, upstream
from ..support.devices import autograd_on, widest_float
from ..support.matching import TARGET_CHECK, RefusedStepError, row_by_row
from ..support.ranks import Ranks
from ..support.tensors import Batch, require_finite
from .state import evaluating, random_state_restored

LESS_MEMORY = "a smaller batch_size or model"
LONE_ROW = (
    "A batch has one row, and BatchNorm needs at least two to train on. Use another batch_size, "
    "or give the DataLoader drop_last=True."
)


class Score(NamedTuple):
    """A score is a mean cost, with the weight that it has in a mean over several."""

    cost: float  # a mean, or NaN if there was nothing to score
    targets: float  # in proportion to the number scored, or to their class weights


def score(
    model: nn.Module,
    cost: Cost,
    batches: Iterable[Batch],
    ranks: Ranks,
    instead: Callable[[Tensor], Tensor] | None = None,
) -> Score:
    """Return the mean cost of the predictions in eval mode, or of what `instead` makes of them."""
    costs: list[Tensor] = []
    counts: list[Tensor] = []
    checked = DomainCheck(cost)
    counted = counting(checked, counts)
    with evaluating(model), random_state_restored(next(model.parameters()).device):
        for batch in batches:
            try:
                with plain_memory_errors(LESS_MEMORY):
                    prediction = model(batch.X)
                    if instead:
                        prediction = _map_floats(prediction, instead)
                    costs.append(cost_of_prediction(counted, prediction, batch.y))
            except REFUSALS as error:
                raise cannot_take([(batch, error)]) from error
    checked.verify()
    own = mean_of(map(score_of, _as_numbers(costs), _as_numbers(counts)))
    return mean_of(ranks.gather(own))


def _as_numbers(values: list[Tensor]) -> list[float]:
    """Read them from their device in one transfer."""
    return torch.stack(values).flatten().tolist() if values else []


def cost_of_batch(cost: Cost, model: nn.Module, batch: Batch) -> Tensor:
    """Return the cost of the model's prediction, and explain BatchNorm's error for a lone row."""
    try:
        return cost_of_prediction(cost, model(batch.X), batch.y)
    except ValueError as error:
        if "more than 1 value per channel" in str(error):
            raise InputError(LONE_ROW) from error
        raise


def cost_of_prediction(cost: Cost, prediction: Any, y: Any) -> Tensor:
    if isinstance(prediction, Tensor) and isinstance(y, Tensor):
        prediction, y = row_by_row(prediction, y)
    return cost(prediction, y)


def score_of(cost: float, count: float) -> Score:
    """Return a batch's score. Its cost is NaN if it has no labels, and then it has no weight.

    If there is no count for another reason, batches weigh alike.
    """
    if count:
        return Score(cost, count)
    return Score(cost, 0 if math.isnan(cost) else 1)


def mean_of(scores: Iterable[Score]) -> Score:
    scored = [found for found in scores if found.targets]
    total = sum(cost * n for cost, n in scored)
    targets = sum(n for _, n in scored)
    return Score(total / targets if targets else math.nan, targets)


# The weight of a batch in a mean, which is what its cost divided by


DUMMY_PREDICTION = 0.3125  # a prediction that is a probability, and equal to no label


def counting(cost: Cost, counts: list[Tensor]) -> Cost:
    """Wrap `cost` so that it adds to `counts` a number in proportion to the targets it scores."""

    def counted(prediction: Any, y: Any) -> Tensor:
        counts.append(_targets_scored(cost, prediction, y))
        return cost(prediction, y)

    return counted


def _targets_scored(cost: Cost, prediction: Any, y: Any) -> Tensor:
    """Count the targets that a cost does not ignore, as it may the class labels of padding.

    The predictions for those that it ignores have no gradient.
    """
    labels = tree_leaves(y)[0]
    count = torch.tensor(labels.numel(), device="cpu")
    if labels.is_floating_point():
        return count
    with autograd_on():
        dummy = _map_floats(
            prediction, lambda h: torch.full_like(h, DUMMY_PREDICTION, requires_grad=True)
        )
        leaves = [leaf for leaf in tree_leaves(dummy) if getattr(leaf, "requires_grad", False)]
        if not leaves:
            return count
        weights = _ClassWeights()
        with weights:
            mean = cost(_map_floats(dummy, torch.clone), y)
        if weights.total is not None:
            return weights.total
        gradients = torch.autograd.grad(mean * labels.numel(), leaves, materialize_grads=True)
    return torch.stack([gradient.count_nonzero() for gradient in gradients]).sum()


class _ClassWeights(TorchFunctionMode):
    """This finds the total of the class weights, which torch's mean divides by.

    No gradient shows that total.
    """

    total: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in (cross_entropy, nll_loss) and options["weight"] is not None:
            labels = args[1]
            weight = options["weight"].detach()
            if options["reduction"] == "mean" and not labels.is_floating_point():
                kept = labels != options["ignore_index"]
                wide = weight.to(widest_float(weight.device))
                classes = labels.long().where(kept, 0)  # an ignored label may be no valid index
                self.total = wide[classes].where(kept, 0.0).sum()
        return func(*args, **options)


def _map_floats(prediction: Any, make: Callable[[Tensor], Tensor]) -> Any:
    """Return the prediction with `make` applied to each tensor of floats in it."""
    return tree_map_only(Tensor, lambda h: make(h) if h.is_floating_point() else h, prediction)


# Targets that a cost would misread, and so turn into a wrong answer


SHARES_SLACK = 0.01  # in their sum, which may have been rounded to 16 bits
ONE_OUTPUT = (
    "The cost takes a softmax over classes, but the model has one output. Give the model one "
    "output per class, or for two classes use cost=tl.costs.logistic."
)


class _Domain(NamedTuple):
    low: float
    high: float
    refusal: str  # with a place for the value


class DomainCheck:
    """This wraps `cost`, and holds the targets of each built-in cost that it calls to its domain.

    On the host a bad target is refused at once. On a device that would take a wait, so the least
    and most are kept there until `verify`.
    """

    def __init__(self, cost: Cost) -> None:
        self.cost = cost
        self.extremes: dict[_Domain, tuple[Tensor, Tensor]] = {}

    def __call__(self, prediction: Any, y: Any) -> Tensor:
        token = TARGET_CHECK.set(self._check_targets)
        try:
            return self.cost(prediction, y)
        finally:
            TARGET_CHECK.reset(token)

    def verify(self) -> None:
        """Raise an error if any target since the last call was outside its domain."""
        while self.extremes:
            domain, (least, most) = self.extremes.popitem()
            for value in least.item(), most.item():
                if value < domain.low or value > domain.high:  # NaN is reported with its row
                    raise RefusedStepError(domain.refusal.format(value))

    def _check_targets(self, cost: RowCost, h: Tensor, y: Tensor) -> Tensor:
        if not y.numel():
            return y
        for domain, values in _domains(cost, h, y.detach()):
            least, most = values.aminmax()
            before = self.extremes.get(domain)
            if before:
                least = torch.minimum(least, before[0])
                most = torch.maximum(most, before[1])
            self.extremes[domain] = least, most
        if y.is_cpu:
            self.verify()
        elif cost.takes_classes and y.ndim == 1:
            return y.clamp(0, h.shape[1] - 1)  # an index out of range would disable the device
        return y


def _domains(cost: RowCost, h: Tensor, y: Tensor) -> Iterator[tuple[_Domain, Tensor]]:
    """Yield each range that the cost needs, beside the values that must lie in it."""
    low, high = cost.domain
    if cost.takes_classes and y.ndim == 1:
        last = h.shape[1] - 1
        refusal = (
            f"y has the class {{}}, but the model's outputs are for the classes 0 to {last}. "
            "Number the classes from 0, and give the model an output for each."
        )
        yield _Domain(0, last, refusal), y
    elif cost.takes_classes:
        refusal = (
            "With a column for each class, softmax needs shares that are zero or more and add up "
            "to 1 in each row, not {:g}. If a row may be in several classes, use costs.logistic."
        )
        yield _Domain(0, math.inf, refusal), y
        yield _Domain(1 - SHARES_SLACK, 1 + SHARES_SLACK, refusal), y.sum(dim=1)
    elif (low, high) != RowCost.domain:
        needs = f"from {low:g} to {high:g}" if high < math.inf else f"of {low:g} or more"
        advice = "Code no as 0 and yes as 1" if (low, high) == (0, 1) else "Correct it"
        name = type(cost).__name__.lower()
        refusal = f"The {name} cost needs a target {needs}, not {{:g}}. {advice}, or use another."
        yield _Domain(low, high, refusal), y


class SoftmaxCheck(TorchFunctionMode):
    """Watch a cost for a softmax that is not over classes.

    A one-column prediction arrives flat, and whole numbers of its shape arrive as floats. torch
    would then take the rows for one row's classes, and labels for their probabilities.
    """

    def __init__(self, prediction: Any, y: Any) -> None:
        """Take the prediction and y as they were before they were matched."""
        super().__init__()
        self.flat = False
        self.reshaped = False
        self.labels = False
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


# Errors for a model, a cost and a batch that do not go together


def cannot_take(refusals: Sequence[tuple[Batch, Exception]]) -> LinregError:
    """Return an error with each different reason, beside the first form of batch that met it."""
    reasons: dict[str, str] = {}
    for batch, error in refusals:
        form = f"X of {_form(batch.X)} and y of {_form(batch.y)}"
        reasons.setdefault(str(error).rstrip("."), form)
    _, first = refusals[0]
    if len(reasons) == 1 and isinstance(first, LinregError):
        return type(first)(str(first))
    tried = "; nor ".join(f"{form}: {reason}" for reason, form in reasons.items())
    return InputError(
        f"The model and the cost function cannot take {tried}. Check their sizes and types."
    )


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)} in {str(value.dtype).removeprefix('torch.')}"
    return f"type {type(value).__name__}"


def require_finite_batches(batches: Iterable[Batch]) -> None:
    """Raise an error that locates a NaN or infinity, in case that is why a cost is not finite."""
    for number, batch in enumerate(batches):
        for part, values in ("X", batch.X), ("y", batch.y):
            for leaf in tree_leaves(values):
                if isinstance(leaf, Tensor):
                    require_finite(leaf.to_dense(), f"Batch {number}'s {part}")


def refusing_reentrant_checkpoints(cost: Cost) -> Cost:
    """Wrap `cost` so that it checks its first graphs: autograd.grad cannot see into some parts."""
    remaining = 2  # calls to check: the first may be at a dummy prediction, to count its labels

    def checked(prediction: Any, y: Any) -> Tensor:
        nonlocal remaining
        loss = cost(prediction, y)
        if remaining:
            remaining -= 1
            kinds = {type(node).__name__ for node in upstream([loss.grad_fn])}
            if "CheckpointFunctionBackward" in kinds:
                raise InputError(
                    "The model uses reentrant activation checkpointing, whose layers would not be "
                    "trained. Give torch.utils.checkpoint use_reentrant=False."
                )
        return loss

    return checked
