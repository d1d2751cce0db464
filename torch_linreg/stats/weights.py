"""What row weights stand for. It makes no difference to the coefficients, only to their errors."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..costs import Cost, Likelihood
from ..errors import InputError, option
from ..rows.copies import Keys, row_keys
from ..rows.source import Rows, at_hand
from ..support.tensors import Batch, to_floats

WeightsAre: TypeAlias = Literal["counts", "sampling", "precision"]

MOST_COMPARED = 2**16  # rows, in looking for the cells of a table of counts

MEANINGS: dict[WeightsAre, str] = {
    "counts": "counts: each row stands for that many identical rows",
    "sampling": "sampling weights: each row is one observation, standing for that many others",
    "precision": "precision: each row is a mean over that much exposure, or that many trials",
}


@dataclass(frozen=True)
class Weighting:
    """This holds all that the statistics need to know of the weights."""

    meaning: WeightsAre | None  # None if there are no weights
    observations: int  # the rows; or with counts, their sum
    unit: float  # a batch's weights times this are in observations of weight 1
    mean: float  # an observation's precision on average, which is 1 under the other meanings

    @staticmethod
    def of(rows: Rows, cost: Cost, asked: WeightsAre | None) -> "Weighting":
        """Take the meaning that was asked for, or else the likeliest."""
        if not rows.schema.weighted:
            if asked:
                raise InputError(f"{option('weights_are', asked)} needs weights. Add them.")
            return Weighting(None, rows.count, 1.0, 1.0)
        if asked == "counts" and at_hand(rows) and _Fractions.of(rows).in_weights:
            raise InputError(
                "The weights are not all whole numbers, so they cannot be counts. Give "
                f"{option('weights_are', 'sampling')} or {option('weights_are', 'precision')}."
            )
        meaning = asked or _likeliest(rows, cost)
        if meaning == "counts":
            return Weighting(
                meaning, round(rows.total_weight * rows.weight_unit), rows.weight_unit, 1
            )
        if meaning == "sampling":  # whose scale says nothing of the sample's size
            return Weighting(meaning, rows.count, rows.count / rows.total_weight, 1.0)
        mean = rows.total_weight / rows.count * rows.weight_unit
        return Weighting(meaning, rows.count, rows.weight_unit, mean)

    def copies(self, batch: Batch) -> Tensor:
        """Give, as (n, 1), how many observations each row is."""
        if self.meaning == "counts" and batch.weights is not None:
            return batch.weights * self.unit
        return torch.ones((len(batch.X), 1), dtype=torch.float64, device=batch.X.device)


def refuse_cells(rows: Rows, weighting: Weighting, is_told: bool) -> None:
    """Refuse to leave out single rows, if each is all the observations of one cell of a table.

    The rest would then have the same features with only the other outcomes, and predict those.
    Rows that repeat whole show that the table is not one of counts, unless the user has said so.
    """
    if weighting.observations < 2 * rows.count or not at_hand(rows):
        return
    stride = rows.count // MOST_COMPARED + 1

    def sampled(batch: Batch) -> list[Keys]:
        features = row_keys(to_floats(batch.X))
        whole = features ^ (row_keys(to_floats(batch.y)) >> 1)
        return [np.stack([features, whole])[:, features % stride == 0]]

    features, whole = np.hstack(rows.total(sampled))
    cells = _recur(features) if is_told else _recur(features) & ~_recur(whole)
    if cells.sum() > len(cells) / 2:
        raise InputError(
            "The weights are taken as counts, so a fold or a holdout would take every observation "
            "of a cell away together, and misjudge the model. Repeat each row by its count, or "
            "give the penalty as a number and hold nothing out. If the weights are a survey's, "
            f"give {option('weights_are', 'sampling')}."
        )


def _recur(keys: Keys) -> NDArray[np.bool_]:
    _, at, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(counts[at] > 1)


def _likeliest(rows: Rows, cost: Cost) -> WeightsAre:
    """Under a likelihood the weights' scale sets the errors, so it must be shown to mean a size."""
    if not isinstance(cost, Likelihood):
        return "precision"
    fractions = _Fractions.of(rows)
    if not fractions.in_targets:
        return "sampling" if fractions.in_weights else "counts"
    return "sampling" if fractions.in_weights and fractions.in_totals else "precision"


@dataclass(frozen=True)
class _Fractions:
    """This says where some rows have numbers that are not whole."""

    in_weights: bool
    in_targets: bool
    in_totals: bool  # of weight × target, which for a rate or a share is a count

    @staticmethod
    def of(rows: Rows) -> "_Fractions":
        def counted(batch: Batch) -> Tensor:
            y = batch.y.double()
            weights = batch.weigh(torch.ones_like(y)) * rows.weight_unit
            totals = weights * y
            printing = (1e-4 * totals.abs()).clamp(max=0.01)  # of a rate with five digits or more
            each = (
                weights != weights.round(),
                y != y.round(),
                (totals - totals.round()).abs() > printing,
            )
            return torch.stack([fractional.sum() for fractional in each])

        return _Fractions(*(count > 0 for count in rows.total(counted).tolist()))
