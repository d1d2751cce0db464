"""Errors for rows that are not independent: in clusters, or in a series."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, option
from ..support.tensors import Batch, Floats


class Scores(NamedTuple):
    """How each row pulls on one target's coefficients."""

    of: Callable[[Batch], Floats]  # (n, k·p), the gradient of each row's weighted cost
    to_moves: Floats  # (k·p, k·rank), from gradients to moves of the whitened coefficients


class Clusters(NamedTuple):
    """The scores added up by cluster; or with two columns, by each pair of their values."""

    keys: NDArray[np.int64]  # (groups, 1 or 2)
    sums: Floats

    @staticmethod
    def of(keys: NDArray[np.int64], scores: Floats) -> "Clusters":
        from scipy.sparse import csr_array

        order = np.lexsort(keys.T)
        starts = np.flatnonzero(np.r_[True, np.diff(keys[order], axis=0).any(axis=1)])
        members = csr_array((np.ones(len(keys)), order, np.r_[starts, len(keys)]))
        return Clusters(keys[order[starts]], members @ scores)

    def merge(self, other: "Clusters") -> "Clusters":
        return Clusters.of(np.r_[self.keys, other.keys], np.r_[self.sums, other.sums])

    def covariance(self, to_moves: Floats) -> tuple[Floats, list[int]]:
        """Of the whitened coefficients; and how many clusters each column has.

        Two columns give the sum of their covariances, less that of their pairs.
        """
        each = [Clusters.of(column[:, None], self.sums).sums for column in self.keys.T]
        if min(map(len, each)) < 2:
            raise InputError(
                f"All the rows used are in one cluster. Give {option('cluster')} a column that "
                "varies."
            )

        def of(sums: Floats) -> Floats:
            moves = sums @ to_moves
            return np.asarray(moves.T @ moves * len(sums) / (len(sums) - 1))

        found = of(each[0]) if len(each) == 1 else of(each[0]) + of(each[1]) - of(self.sums)
        return found, list(map(len, each))
