"""A table as X and y: read, typed, selected and encoded."""

import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ...support.options import option
from ...support.ranks import ALONE, Ranks
from ...support.tensors import Floats
from ...support.text import listed
from ...support.threads import in_parallel
from ..cells.columns import Columns
from ..cells.totals import refuse_sums
from ..options import ReadOptions, Recipe
from ..read.folders import open_table
from ..read.formats import Data, rereadable
from ..read.store import spilling
from .encoding import learn
from .features import Numeric, encode
from .selection import Selection, find_all, refuse_too_wide

BLOCK = 2**22  # numbers encoded at a time
MAX_DENSE = 384 * 2**20  # bytes of X that are held in memory; more is streamed


class Block(NamedTuple):
    X: Floats
    y: Floats
    weights: Floats


class Design:
    def __init__(
        self, data: Data, target: str, recipe: Recipe, options: ReadOptions, ranks: Ranks = ALONE
    ) -> None:
        self.ranks = ranks
        self.path = data if isinstance(data, str | os.PathLike) else None
        data = rereadable(data)
        table = open_table(data, options, ranks, keep_text=bool(recipe.categorical))
        table.find(target)
        if not recipe.features and not recipe.drop:  # known without looking at a single cell
            refuse_too_wide(
                len(table.columns) - 1, table.source, f"Choose some with {option('features')}"
            )
        columns = Columns(table, options, find_all(table, recipe.categorical), ranks)
        if lost := columns.text_kept_as_numbers:
            table = open_table(data, options, ranks, keep_text=True)
            columns = Columns(table, options, [*columns.verbatim, *lost], ranks)
        self.recipe, self.selection = recipe, Selection(columns, target, recipe)
        if not table.typed and options.skip_footer is None:
            refuse_sums(self.selection)
        self.splits = list(self.selection) if columns.batches.in_memory else self.selection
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

    def __iter__(self) -> Iterator[Block]:
        return self.blocks()

    def blocks(self, held_out: bool = False) -> Iterator[Block]:
        """This rank's rows, encoded a bounded number at a time."""
        size = max(BLOCK // len(self.terms), 256)
        for split in self.splits:
            whole = split.held_out if held_out else split.training
            for start in range(0, len(whole.y), size):
                sample = whole.at(slice(start, start + size))
                X = np.zeros((len(sample.y), len(self.terms)), order="F")
                encode(self.features, sample.numbers, sample.labels, X)
                yield Block(X, sample.y, sample.weights)

    @property
    def in_memory(self) -> bool:
        fits = self.tally.used * len(self.terms) * 8 <= MAX_DENSE
        return fits and self.selection.columns.batches.in_memory

    def arrays(self) -> Block:
        """This rank's training rows at once: mapped from a nameless file if they are large."""
        if self.in_memory:
            samples = [split.training for split in self.splits]
            X = np.zeros((sum(len(sample.y) for sample in samples), len(self.terms)), order="F")
            places = np.split(X, np.cumsum([len(sample.y) for sample in samples], dtype=int)[:-1])

            def fill(index: int) -> None:
                encode(self.features, samples[index].numbers, samples[index].labels, places[index])

            list(in_parallel(fill, range(len(samples))))
            rest = [(sample.y, sample.weights) for sample in samples]
        else:
            with spilling(), tempfile.TemporaryFile() as file:
                rest = []
                for block in self:
                    file.write(block.X.tobytes())
                    rest.append((block.y.copy(), block.weights.copy()))
                file.flush()
                flat = np.memmap(file, np.float64, "r") if rest else np.empty(0)
            X = flat.reshape(-1, len(self.terms))
        y, weights = np.concatenate([np.empty((2, 0)), *rest], axis=1)
        return Block(X, y, weights)

    def variance(self, centre: Floats | None = None) -> Floats:
        """Each term's weighted mean square about `centre`, or else about its mean."""
        own = []
        for X, _, weights in self:
            origin = X[0].copy()  # so that a constant column gives exactly 0
            X -= origin
            offset = weights @ X / weights.sum()
            own.append((weights.sum(), origin + offset, weights @ np.square(X - offset)))
        parts = _pooled([part for found in self.ranks.gather(_pooled(own)) for part in found])
        weight, mean, squares = parts[0]
        return np.asarray(squares / weight + (0 if centre is None else (mean - centre) ** 2))

    def row_notices(self) -> list[str]:
        tally, notices = self.tally, []
        reasons = [f"{count:,} missing {name!r}" for name, count in tally.missing.most_common()]
        reasons += [f"{tally.weightless:,} of weight zero"] * bool(tally.weightless)
        if reasons:
            notices.append(f"Rows dropped: {tally.dropped:,} ({listed(reasons)}).")
        if filled := [f"{count:,} in {name!r}" for name, count in (+tally.filled).most_common()]:
            notices.append(f"Missing values filled with the column's mean: {listed(filled)}.")
        return notices


def _pooled(parts: list[tuple[float, Floats, Floats]]) -> list[tuple[float, Floats, Floats]]:
    """The weight, mean and sum of squares about the mean of several groups of rows, as one."""
    if not parts:
        return []
    weights, means, squares = map(np.array, zip(*parts, strict=True))
    mean = means[0] + weights @ (means - means[0]) / weights.sum()
    return [(weights.sum(), mean, squares.sum(axis=0) + weights @ (means - mean) ** 2)]
