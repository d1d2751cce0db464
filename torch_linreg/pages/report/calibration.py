"""How often what a classifier expects comes true, from all of its rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from ...support.tensors import Floats
from ...tables.checking.holdout import scorable
from ...tables.encode.design import Design
from ...tables.model import TableModel

EDGES = np.linspace(-20, 20, 4001)  # in log odds: fine bins, which are then joined into groups
MAX_GROUPS = 10
MIN_GROUP = 10  # rows
Z = 1.959964  # standard errors, for 95%


class Calibration(NamedTuple):
    """Of groups of about equal weight, from the least probable up."""

    predicted: Floats
    observed: Floats
    lower: Floats  # Wilson's bounds on that share
    upper: Floats


def calibration(design: Design, model: TableModel, held_out: bool) -> Calibration:
    """Under softmax it is of each row's likeliest class."""
    bins = np.zeros((5, len(EDGES) + 1))
    for X, part in scorable(design, model, held_out):
        each = model.expected(model.line.predict(X))
        v = part.weights
        chance = each.max(axis=1)
        y = part.y == each.argmax(axis=1) if model.is_softmax else part.y
        at = np.searchsorted(EDGES, logit(chance))
        summed = None, v, v * chance, v * y, v * v
        bins += [np.bincount(at, own, len(EDGES) + 1) for own in summed]

    bins = bins[:, bins[0] > 0]
    count = np.clip(bins[0].sum() // MIN_GROUP, 2, MAX_GROUPS)
    group = (count * (np.cumsum(bins[1]) - bins[1] / 2) / bins[1].sum()).astype(int)
    _, weight, predicted, observed, squares = np.add.reduceat(
        bins, np.unique(group, return_index=True)[1], axis=1
    )
    size = weight**2 / squares if model.weights_are == "sampling" else weight  # Kish's, of a survey
    share = observed / weight
    pull = Z**2 / size
    middle = (share + pull / 2) / (1 + pull)
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Calibration(predicted / weight, share, middle - margin, middle + margin)
