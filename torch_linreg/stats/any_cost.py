"""The statistics of a cost other than squares."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..costs import Quantile, RowCost, Softmax
from ..errors import InputError, plain_memory_errors
from ..rows.source import Rows
from ..solver.derivatives import totals_of
from ..solver.newton.reading import Reader
from ..solver.solution import Solution
from ..solver.targets import Target
from ..support.devices import autograd_on
from ..support.merging import added_by_key
from ..support.native import Native, quietly
from ..support.tensors import Batch, Floats
from .columns import CHANGED, ColumnSums
from .covariance import Covariance
from .intervals import CoefficientTable
from .measures import best_constant, compared
from .variances import Robust, Variances

MANY = 1e12  # degrees of freedom, at which t is normal


class OfAnyCost(Variances):
    def __init__(self, solution: Solution, rows: Rows, targets: list[Target]) -> None:
        self._targets, self._errors = targets, dict[Robust, Floats]()
        self.is_normal = not isinstance(targets[0].cost, Quantile)
        self.has_reference = isinstance(targets[0].cost, Softmax) and not solution.penalty
        self.costs = [t.cost if isinstance(t.cost, RowCost) else None for t in targets]
        super().__init__(ColumnSums(solution, rows))

    def __getstate__(self) -> dict[str, Any]:
        """A user's cost is left behind with the rows, since it may be no more than a lambda."""
        return super().__getstate__() | {"_targets": []}

    def _read_rows(self) -> None:
        _ = self.scores, self.errors(None), self.sums.gram, self.vif

    @cached_property
    @quietly
    def constants(self) -> list[Floats]:
        """For each target, the best h that uses no feature."""
        rows = self.sums.rows
        return [best_constant(rows, target) + target.shift for target in self._targets]

    @cached_property
    @autograd_on()
    @plain_memory_errors()
    def scores(self) -> list[dict[str, tuple[float, float]]]:
        """For each target and each measure: its value, and that of the best constant."""
        return [
            self._scores(*each, h) for each, h in zip(self._fits(), self.constants, strict=True)
        ]

    @property
    @quietly
    def r2(self) -> Floats:
        """The share of the best constant's error that the features remove."""
        errors, baselines = np.array([next(iter(found.values())) for found in self.scores]).T
        return np.asarray(1 - errors / np.where(baselines > 0, baselines, np.nan))

    @property
    def measures(self) -> dict[str, Floats]:
        return {name: np.array([own[name][0] for own in self.scores]) for name in self.scores[0]}

    @autograd_on()
    @plain_memory_errors()
    def errors(self, robust: Robust) -> Floats:
        if self.obstacle:
            return np.full((len(self.units.y_scale), len(self.scale)), np.nan)
        kind: Robust = robust and "HC0"
        if kind not in self._errors:
            self._errors[kind] = np.concatenate(
                [self._by_target(*each, kind) for each in self._fits()]
            )
        return self._errors[kind] * math.sqrt(
            self.count / self.degrees_of_freedom if robust == "HC1" else 1
        )

    @quietly
    def table(
        self, terms: list[str], estimate: Floats, robust: Robust, level: float
    ) -> CoefficientTable:
        self.require_kind(robust)
        stderr, freedom = self.errors(robust), MANY if self.is_normal else self.degrees_of_freedom
        return CoefficientTable.of(terms, estimate, stderr, estimate / stderr, freedom, level)

    def _fits(self) -> list[tuple[Reader, Floats]]:
        """Large arrays are not copied, so this also checks that they still give the fit's cost."""
        rows, solution, found = self.sums.rows, self.sums.solution, []
        thetas = np.split(solution.theta.high, len(self._targets))
        for at, (target, theta) in enumerate(zip(self._targets, thetas, strict=True)):
            reader = Reader(rows, self.units, solution.coordinates, target)
            if self.converged and not rows.streamed:
                now = reader.read(totals_of(target.cost), theta, curved=False)
                cost = now.cost + solution.penalty.of_target(at)(theta).sum()
                shaken = 1e-9 * (np.abs(theta).max() + target.spread)  # in h
                allowed = 1e-7 * abs(cost) + shaken * (now.slope + shaken)
                if not abs(cost - solution.cost[at]) <= allowed:
                    raise InputError(CHANGED)
            found.append((reader, theta))
        return found

    @quietly
    def _scores(
        self, reader: Reader, theta: Floats, constant: Floats
    ) -> dict[str, tuple[float, float]]:
        target = reader.target

        def totals(batch: Batch, _: Native, h: Tensor) -> dict[str, Floats]:
            return compared(
                target.cost, constant - target.shift, h, target.of(batch), batch.weights
            )

        found = reader.total(theta, totals, added_by_key)
        return {
            name: tuple((pair / reader.rows.total_weight).tolist()) for name, pair in found.items()
        }

    @quietly
    def _by_target(self, reader: Reader, theta: Floats, robust: Robust) -> Floats:
        covariance, k = Covariance(reader, theta), len(theta)
        found = (covariance.sandwich() if robust else covariance.usual()).reshape(
            k, self.rank, k, -1
        )
        own = found[np.arange(k), :, np.arange(k)]
        if self.has_reference:
            own = own + own[0] - found[:, :, 0] - found[0].swapaxes(0, 1)
        reported = reader.P.copy()
        if self.units.intercept:
            reported[0] = self.units.origin @ reader.P
        stderr = np.sqrt(((reported @ own) * reported).sum(axis=2)) / self.scale
        stderr[: self.has_reference] = np.nan
        return np.where(self.undetermined | (stderr == 0), np.nan, stderr)
