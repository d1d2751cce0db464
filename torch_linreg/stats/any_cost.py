"""The statistics of a cost other than squares."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..costs import Likelihood, OfResiduals, Poisson, Quantile, RowCost, Softmax
from ..errors import InputError, plain_memory_errors
from ..rows.source import Rows
from ..solver.derivatives import derivatives, totals_of
from ..solver.newton.reading import Reader
from ..solver.solution import Solution
from ..solver.targets import Target
from ..support.devices import autograd_on
from ..support.parallel import added_by_key
from ..support.tensors import Batch, Floats, Native, quietly, to_numpy
from .columns import CHANGED, ColumnSums
from .covariance import NORMAL, Covariance
from .factored import Factored
from .measures import best_constant, compared, log_constant
from .residuals import Residuals
from .sandwiches import Scores
from .variances import CLASSICAL, HC0, ErrorKind, Variances
from .weights import Weighting


class OfAnyCost(Variances):
    def __init__(
        self, solution: Solution, rows: Rows, targets: list[Target], weighting: Weighting
    ) -> None:
        self._targets = targets
        self.is_normal = not isinstance(targets[0].cost, Quantile)
        self.knows_its_variance = isinstance(targets[0].cost, Likelihood)
        self.has_reference = isinstance(targets[0].cost, Softmax) and not solution.penalty
        self.costs = [t.cost if isinstance(t.cost, RowCost) else None for t in targets]
        super().__init__(ColumnSums(solution, rows), weighting)

    def __getstate__(self) -> dict[str, Any]:
        """A user's cost is left behind with the rows, since it may be no more than a lambda."""
        return super().__getstate__() | {"_targets": []}

    def _read_rows(self) -> None:
        _ = self.scores, self.errors(CLASSICAL), self.sums.gram, self.vif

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
        found = {name: np.array([own[name][0] for own in self.scores]) for name in self.scores[0]}
        if "dispersion" in found:  # Pearson's χ² over its degrees of freedom
            freedom = self.observations if self.penalised else self.degrees_of_freedom
            found["dispersion"] *= self._total_weight / (freedom or np.nan)
            if self.weighting.meaning == "sampling":  # which do not say how much a row should vary
                found["dispersion"] *= np.nan
        return found

    @autograd_on()
    @plain_memory_errors()
    @quietly
    def _factor(self, kind: ErrorKind) -> list[Factored]:
        found = []
        for reader, theta in self._fits():
            covariance = Covariance(reader, theta, self.weighting)
            inner = covariance.usual() if kind == CLASSICAL else covariance.sandwich()
            reported = reader.P.copy()
            classes = np.eye(len(theta))
            if self.units.intercept:
                reported[0] = self.units.origin @ reader.P
            if self.has_reference:
                classes = classes[1:] - classes[0]
            found.append(Factored(reported, inner, classes))
        return found

    @autograd_on()
    @quietly
    def row_scores(self) -> Scores:
        reader, theta = self._fits()[0]
        covariance = Covariance(reader, theta, self.weighting)

        @autograd_on()
        def of(batch: Batch) -> Floats:
            Z = np.asarray(self.units.standardised(batch))
            slope = to_numpy(covariance.slopes(batch, torch.from_numpy(Z @ theta.T)))
            return np.asarray(slope[:, :, None] * Z[:, None]).reshape(len(Z), -1)

        known = np.isfinite(self.factored(HC0)[0].inner).all()
        bread = covariance.robust_bread * (1 if known else np.nan) / reader.rows.total_weight
        return Scores(of, np.kron(np.eye(len(theta)), reader.P) @ bread)

    @autograd_on()
    def residuals(self, at: int) -> Residuals | None:
        (reader, theta) = self._fits()[at]
        cost = self.costs[at]
        rows = self.sums.rows
        if len(theta) > 1:
            return None

        @autograd_on()
        def misses(batch: Batch, h: Floats) -> tuple[Floats, Floats | float]:
            y = reader.target.of(batch)
            predicted = torch.from_numpy(h[:, None])
            if isinstance(cost, OfResiduals):
                return to_numpy(y - predicted)[:, 0], 1.0
            totals = totals_of(reader.target.cost)
            _, slope, curvature = derivatives(totals, predicted, y, second=cost is not None)
            return -to_numpy(slope)[:, 0], 1.0 if curvature is None else to_numpy(curvature).ravel()

        if not isinstance(cost, Likelihood):
            hat = None if self.penalised else to_numpy(self.sums.root) / rows.total_weight**0.5
            scale = self._typical_miss(at) * (rows.total_weight / self.observations) ** 0.5
            off_centre = isinstance(cost, Quantile)
            return Residuals(
                self.units,
                self.weighting,
                theta[0],
                misses,
                scale,
                hat,
                has_distance=False,
                off_centre=off_centre,
            )
        hat = None
        unit = self.weighting.unit**0.5
        if not self.obstacle and np.isfinite(inner := self.factored(CLASSICAL)[at].inner).all():
            hat = reader.P @ np.linalg.cholesky(inner) * unit
        return Residuals(
            self.units, self.weighting, theta[0], misses, 1 / unit, hat, has_distance=True
        )

    def _typical_miss(self, at: int) -> float:
        """The standard deviation of normal residuals that have this error."""
        cost = self.costs[at]
        (error, _) = next(iter(self.scores[at].values()))
        if isinstance(cost, Quantile):
            return error / NORMAL.pdf(NORMAL.inv_cdf(cost.q))
        return error / (2 * NORMAL.pdf(0)) if cost else 1.0

    @property
    def log_likelihood(self) -> Floats:
        if not (self.has_likelihood and isinstance(self.costs[0], Likelihood)):
            return np.full(len(self.costs), np.nan)
        return self._log_constants - self._total_weight * self.sums.solution.cost

    @property
    def _total_weight(self) -> float:
        return self.observations * self.weighting.mean

    @cached_property
    def _log_constants(self) -> Floats:
        """For each target, this is the part of the log likelihood that the cost leaves out."""
        cost = self.costs[0]
        if not isinstance(cost, Poisson) and not self._are_trials:
            return np.zeros(len(self.costs))

        def total(batch: Batch) -> Tensor:
            copies = self.weighting.copies(batch)
            sizes = batch.weigh(self.weighting.unit / copies)
            each = (log_constant(t.cost, t.of(batch), sizes) for t in self._targets)
            return torch.stack([(copies * constant).sum() for constant in each])

        return to_numpy(self.sums.rows.total(total))

    @property
    def _are_trials(self) -> bool:
        return self.weighting.meaning == "precision"

    def _fits(self) -> list[tuple[Reader, Floats]]:
        """Large arrays are not copied, so this also checks that they still give the fit's cost."""
        rows = self.sums.rows
        solution = self.sums.solution
        found = []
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
            y = target.of(batch)
            return compared(
                target.cost, constant - target.shift, h, y, batch.weights, self._are_trials
            )

        found = reader.total(theta, totals, added_by_key)
        return {
            name: tuple((pair / reader.rows.total_weight).tolist()) for name, pair in found.items()
        }
