"""A table as X and y: read, typed, selected and encoded."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..arrays import Floats
from ..errors import listed
from ..threads import in_parallel
from .columns import Columns
from .features import Numeric, encode
from .learning import learn
from .reading import Data, read_table
from .selection import Recipe, Sample, Selection, find_all, refuse_too_wide
from .table import ReadOptions
from .totals import refuse_sums


class Block(NamedTuple):
    X: Floats
    y: Floats
    weights: Floats


class Design:
    def __init__(self, data: Data, recipe: Recipe, options: ReadOptions) -> None:
        table = read_table(data, options, keep_text=bool(recipe.categorical))
        table.find(recipe.target)
        self.path = data if isinstance(data, str | os.PathLike) else None
        if not recipe.features and not recipe.drop:  # known without looking at a single cell
            refuse_too_wide(len(table.columns) - 1, table.source, "Choose some with --features")
        columns = Columns(table, options, verbatim=find_all(table, recipe.categorical))
        self.recipe, self.selection = recipe, Selection(columns, recipe)
        if table.may_have_totals and options.skip_footer is None:
            refuse_sums(self.selection)
        self.splits = list(self.selection.splits())
        self.features, self.tally = learn(self.selection, self.splits)
        self.terms = [term for feature in self.features for term in feature.terms]
        self.notices = self.selection.columns.notices

    @property
    def precision(self) -> torch.Tensor:
        """For each term, the relative rounding error of the column it comes from."""
        profiles = self.selection.columns.profiles
        each = [
            profiles[feature.name].precision if isinstance(feature, Numeric) else 0.0
            for feature in self.features
            for _ in feature.terms
        ]
        return torch.tensor(each, dtype=torch.float64)

    def blocks(self, held_out: bool = False) -> Iterator[Block]:
        for split in self.splits:
            sample: Sample = split.held_out if held_out else split.training
            X = np.zeros((len(sample.y), len(self.terms)), order="F")
            encode(self.features, sample.numbers, sample.labels, X)
            yield Block(X, sample.y, sample.weights)

    def arrays(self) -> Block:
        """All the training rows."""
        X = np.zeros((self.tally.used, len(self.terms)), order="F")
        samples = [split.training for split in self.splits]
        places = np.split(X, np.cumsum([len(sample.y) for sample in samples])[:-1])

        def fill(index: int) -> None:
            encode(self.features, samples[index].numbers, samples[index].labels, places[index])

        list(in_parallel(fill, range(len(samples))))
        y, weights = zip(*((sample.y, sample.weights) for sample in samples), strict=True)
        return Block(X, np.concatenate(y), np.concatenate(weights))

    def variance(self) -> Floats:
        """Each term's weighted variance over the training rows."""
        origin, sums = None, np.zeros((2, len(self.terms)))
        for X, _, weights in self.blocks():
            if len(X):
                origin = X[0].copy() if origin is None else origin  # so a constant gives exactly 0
                X -= origin
                sums += weights @ X, weights @ np.square(X)
        mean, square = sums / self.tally.weight
        return np.asarray(np.maximum(square - mean**2, 0))

    def row_notices(self) -> list[str]:
        tally, notices = self.tally, []
        reasons = [f"{count:,} missing {name!r}" for name, count in tally.missing.most_common()]
        reasons += [f"{tally.weightless:,} of weight zero"] * bool(tally.weightless)
        if reasons:
            notices.append(f"Rows dropped: {tally.dropped:,} ({listed(reasons)}).")
        if filled := [f"{count:,} in {name!r}" for name, count in (+tally.filled).most_common()]:
            notices.append(f"Missing values filled with the column's mean: {listed(filled)}.")
        return notices
