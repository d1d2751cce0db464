"""What row weights stand for. It makes no difference to the coefficients, only to their errors."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError, option
from ..families import Family
from ..rows.copies import Keys, row_keys
from ..rows.source import Rows
from ..support.tensors import Batch, to_floats
from .covariance import CLASSICAL, HC0, ErrorKind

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
    unit: float = 1.0  # a batch's weights times this are in observations of weight 1
    mean: float = 1.0  # an observation's precision on average, which is 1 under the other meanings
    log_total: float | None = None  # Σ log v, if that is known without a pass

    @property
    def total(self) -> float:
        return self.observations * self.mean

    @property
    def usual_errors(self) -> ErrorKind:
        return HC0 if self.meaning == "sampling" else CLASSICAL

    def copies(self, batch: Batch) -> Tensor:
        """Return how many observations each row is, (n, 1)."""
        if self.meaning == "counts":
            return batch.weights_or_ones * self.unit
        return batch._replace(weights=None).weights_or_ones


def weighting_of(
    rows: Rows, family: Family, asked: WeightsAre | None, log_total: float | None
) -> Weighting:
    """Take the weights in the meaning that was asked for, or else the likeliest."""
    if not rows.schema.weighted:
        raise InputError(f"{option('weights_are', asked)} needs weights. Add them.")
    if asked == "counts" and rows.at_hand and _fractions(rows)[0]:
        raise InputError(
            "The weights are not all whole numbers, so they cannot be counts. Give "
            f"{option('weights_are', 'sampling')} or {option('weights_are', 'precision')}."
        )
    meaning = asked or _likeliest(rows, family)
    unit = rows.weight_unit
    if meaning == "counts":
        return Weighting(meaning, round(rows.total_weight * unit), unit)
    if meaning == "sampling":  # whose scale says nothing of the sample's size
        return Weighting(meaning, rows.count, rows.count / rows.total_weight)
    return Weighting(meaning, rows.count, unit, rows.total_weight / rows.count * unit, log_total)


def _likeliest(rows: Rows, family: Family) -> WeightsAre:
    """If the dispersion is known, the weights' scale sets the errors, and must mean a size."""
    if not family.has_known_dispersion:
        return "precision"
    in_weights, in_targets, in_totals = _fractions(rows)
    if not in_targets:
        return "sampling" if in_weights else "counts"
    return "sampling" if in_weights and in_totals else "precision"


def _fractions(rows: Rows) -> list[bool]:
    """Tell whether any weight, any target, and any product of the two is not a whole number.

    For a rate or a share, that product is a count.
    """

    def counted(batch: Batch) -> Tensor:
        y = batch.y.double()
        weights = batch.weights_or_ones * rows.weight_unit
        totals = weights * y
        printing = (1e-4 * totals.abs()).clamp(max=0.01)  # of a rate with five digits or more
        each = weights.frac() != 0, y.frac() != 0, (totals - totals.round()).abs() > printing
        return torch.stack([fractional.sum() for fractional in each])

    return (rows.total(counted) > 0).tolist()


def refuse_cells(rows: Rows, weighting: Weighting, is_told: bool) -> None:
    """Refuse to leave out single rows, if each is all the observations of one cell of a table.

    The rest would then have the same features with only the other outcomes, and predict those.
    Rows that repeat whole show that the table is not one of counts, unless the user has said so.
    """
    if weighting.observations < 2 * rows.count or not rows.at_hand:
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
