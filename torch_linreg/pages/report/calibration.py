"""How often what a classifier expects comes true, from all of its rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from ...support.tensors import Floats
from ...tables.checking.holdout import places_of
from ...tables.encode.design import Design
from ...tables.encode.matrix import encoded
from ...tables.encode.splits import ValueBatch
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


def calibration(design: Design, model: TableModel, batches: Iterable[ValueBatch]) -> Calibration:
    """Under softmax it is of each row's likeliest class."""
    bins = np.zeros((5, len(EDGES) + 1))
    for X, part in (each for batch in batches for each in encoded(design, batch)):
        centred = model.line.centred(X)
        scored = ~model.dependencies.withheld(centred)
        each, part = model.expected(model.line.at(centred[scored])), part.where(scored)
        chance, y = each.max(axis=1), part.y
        if each.shape[1] > 1:
            y = places_of(design, model, y) == each.argmax(axis=1)
        at, v = np.searchsorted(EDGES, logit(chance)), part.weights
        bins += [np.bincount(at, own, len(EDGES) + 1) for own in (None, v, v**2, v * chance, v * y)]

    bins = bins[:, bins[0] > 0]
    count = np.clip(bins[0].sum() // MIN_GROUP, 2, MAX_GROUPS)
    group = (count * (np.cumsum(bins[1]) - bins[1] / 2) / bins[1].sum()).astype(int)
    _, weight, squares, predicted, observed = np.add.reduceat(
        bins, np.unique(group, return_index=True)[1], axis=1
    )
    share, pull = observed / weight, Z**2 * squares / weight**2
    middle = (share + pull / 2) / (1 + pull)
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Calibration(predicted / weight, share, middle - margin, middle + margin)
