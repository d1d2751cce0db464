"""The cost of a batch, and of many."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..errors import REFUSALS, InputError, plain_memory_errors
from ..support.matching import row_by_row
from ..support.ranks import Ranks
from ..support.tensors import Batch
from .modes import evaluating
from .randomness import draws_undone
from .refusals import LESS_MEMORY, LONE_ROW, cannot_take
from .targets import DomainCheck
from .weighing import counting, in_place_of


class Score(NamedTuple):
    cost: float  # a mean, or NaN if there was nothing to score
    targets: float  # in proportion to the number scored, or to their class weights


def cost_of_batch(cost: Cost, model: nn.Module, batch: Batch) -> Tensor:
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
    """A mean of no labels is NaN. If there is no count for another reason, batches weigh alike."""
    return Score(cost, count or int(not math.isnan(cost)))


def mean_of(scores: Iterable[Score]) -> Score:
    scored = [found for found in scores if found.targets]
    total = sum(cost * n for cost, n in scored)
    targets = sum(n for _, n in scored)
    return Score(total / targets if targets else math.nan, targets)


def score(
    model: nn.Module,
    cost: Cost,
    batches: Iterable[Batch],
    ranks: Ranks,
    instead: Callable[[Tensor], Tensor] | None = None,
) -> Score:
    """In eval mode, of the model's predictions, or of what `instead` makes of them."""
    costs: list[Tensor] = []
    counts: list[Tensor] = []
    checked = DomainCheck(cost)
    counted = counting(checked, counts)
    with evaluating(model), draws_undone(next(model.parameters()).device):
        for batch in batches:
            try:
                with plain_memory_errors(LESS_MEMORY):
                    prediction = model(batch.X)
                    prediction = in_place_of(prediction, instead) if instead else prediction
                    costs.append(cost_of_prediction(counted, prediction, batch.y))
            except REFUSALS as error:
                raise cannot_take([(batch, error)]) from error
    checked.verify()
    on_host = (torch.stack(found).flatten().tolist() if found else [] for found in (costs, counts))
    return mean_of(ranks.gather(mean_of(map(score_of, *on_host))))
