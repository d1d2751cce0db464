"""What `train` was asked to do, and the parts that it passes to the loop."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..costs import Cost
from ..history import History
from ..loop import Objective
from ..steps import Step
from ..support.ranks import Ranks
from ..support.tensors import Batch
from .modes import is_least_squares
from .scoring import Score, score
from .settings import Settings
from .sources.contents import Contents
from .sources.feeding import Feed
from .sources.indexed import InMemory
from .sources.protocol import Supply
from .targets import DomainCheck

SCORED_ROWS = 2**16  # at a time, where that can make no difference


class Parts(NamedTuple):
    """The arguments of `descend`. A wrapper takes them, and gives them back with some replaced."""

    model: nn.Module
    objective: Objective[nn.Module, Any]
    batches: Iterable[Batch | None]  # None on a rank that has no rows for this step
    step: Step
    history: History


@dataclass(frozen=True)
class Task:
    model: nn.Module
    cost: Cost
    checked_cost: DomainCheck  # for the steps on a source, whose rows are not scored beforehand
    settings: Settings
    supply: Supply
    held_out: Supply | None
    feed: Feed
    ranks: Ranks
    contents: Contents | None  # of a source, if there is a checkpoint to hold it to
    held_out_contents: Contents | None

    @property
    def arrays(self) -> InMemory | None:
        return self.supply if isinstance(self.supply, InMemory) else None

    def score(self, supply: Supply | None = None, constant: float | None = None) -> Score:
        """Over all rows: by default those that are trained on. Or of predicting a `constant`."""
        supply = supply or self.supply
        instead = None if constant is None else partial(torch.full_like, fill_value=constant)
        if isinstance(supply, InMemory) and is_least_squares(self.model, self.cost):
            batches = supply.in_order(SCORED_ROWS)
        else:
            batches = supply.in_order()
        return score(self.model, self.cost, batches, self.ranks, instead)

    def glance(self, supply: Supply | None = None) -> Score:
        """The same for arrays. Any other source may be slow to read, so only its first batch."""
        supply = supply or self.supply
        if isinstance(supply, InMemory):
            return self.score(supply)
        return score(self.model, self.cost, self.first_batch(supply), self.ranks)

    def first_batch(self, supply: Supply) -> list[Batch]:
        """In a list, which is empty on a rank that has no rows."""
        return [self.feed(*supply.first, copy=True)] if supply.first else []
