"""The statistics of any cost but squares. Its family names the way to estimate its errors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import plain_memory_errors
from ..families import LikelihoodFamily
from ..families.builtin import NORMAL
from ..rows.operator import Block
from ..rows.order import quantiles
from ..solver.driver import Evaluation, Objective
from ..support.devices import autograd_on
from ..support.parallel import added_by_key
from ..support.tensors import Batch, Floats, quietly, to_device, to_numpy
from .covariance import CLASSICAL, HC0, Covariance, ErrorKind
from .residuals import Residuals
from .statistics import Slopes, Statistics

STEADY = 1.5  # times: how far a curvature may be from its mean over a standard error
SINGULAR = 1e-12  # of the largest curvature: a smaller one is known to fewer than four digits
ON_THE_LINE = 1e-9  # of the target's spread


class ConvexStatistics(Statistics):
    @property
    def _spread_of_h(self) -> float:
        return min(target.spread for target in self.targets) / 100

    def _totals(self, batch: Batch, h: Tensor) -> Tensor:
        each = zip(self.targets, h.tensor_split(len(self.targets), dim=1), strict=True)
        return torch.stack([t.family.totals(own, t.y(batch), batch.weights)[0] for t, own in each])

    def _each_target(self) -> Iterator[tuple[Objective, Tensor]]:
        """Yield each target's objective and its θ."""
        solution = self.solution
        operator = self.operator()
        preconditioner = solution.typical or solution.preconditioner
        thetas = self.theta.tensor_split(len(self.targets))
        for target, theta in zip(self.targets, thetas, strict=True):
            yield Objective(operator, target, solution.penalty, preconditioner), theta

    # Measures

    @cached_property
    @quietly
    def constants(self) -> list[Floats]:
        """Return each target's best h that uses no feature, less its shift."""
        return [target.family.best_constant(self.rows, target) for target in self.targets]

    def compared(self, at: int, h: Tensor, y: Tensor, weights: Tensor | None) -> dict[str, Floats]:
        """Return each measure's weighted totals, for h and for the best constant.

        h and y are without the target's shift.
        """
        measured = partial(self.targets[at].family.measured, y=y, weights=weights)
        are_trials = self.weighting.meaning == "precision"
        own = measured(h, are_trials=are_trials)
        base = {}
        if np.isfinite(self.constants[at]).all():
            constant = to_device(self.constants[at], h.device).expand_as(h)
            base = measured(constant, are_trials=are_trials)
        return {name: np.array([float(own[name]), float(base.get(name, np.nan))]) for name in own}

    @cached_property
    @autograd_on()
    @plain_memory_errors()
    @quietly
    def _means(self) -> dict[str, Floats]:
        """Return each measure's means, (2, targets): those of the fit, and of the best constant."""
        _ = self.constants  # a pass of its own, which all ranks must make before this one
        theta = self.theta

        def of(block: Block) -> dict[str, Floats]:
            batch = block.batch
            each = block.matvec(theta).tensor_split(len(self.targets), dim=1)
            found = [
                self.compared(at, h, target.y(batch), batch.weights)
                for at, (target, h) in enumerate(zip(self.targets, each, strict=True))
            ]
            return {name: np.stack([own[name] for own in found], axis=1) for name in found[0]}

        totals = self.operator().total(of, added_by_key, vectors=len(theta))
        return {name: total / self.rows.total_weight for name, total in totals.items()}

    @property
    @quietly
    def r2(self) -> Floats:
        """Return the share of the best constant's error that the features remove."""
        errors, baselines = next(iter(self._means.values()))
        return np.asarray(1 - errors / np.where(baselines > 0, baselines, np.nan))

    @property
    def measures(self) -> dict[str, Floats]:
        found = {name: own for name, (own, _) in self._means.items()}
        if "dispersion" in found:  # sampling weights do not say how much a row should vary
            is_a_survey = self.weighting.meaning == "sampling"
            found["dispersion"] = self._pearson * np.nan if is_a_survey else self._pearson
        return found

    @property
    def _pearson(self) -> Floats:
        """Return Pearson's χ² over its degrees of freedom."""
        freedom = self.weighting.observations if self.penalised else self.degrees_of_freedom
        return np.asarray(self._means["dispersion"][0] * self.weighting.total / (freedom or np.nan))

    @property
    def dispersion(self) -> Floats:
        """Return what the variances of a likelihood are multiplied by."""
        return np.ones(len(self.targets)) if self.family.has_known_dispersion else self._pearson

    @cached_property
    def log_likelihood(self) -> Floats:
        family = self.family
        weighting = self.weighting
        if not (self.has_likelihood and isinstance(family, LikelihoodFamily)):
            return np.full(len(self.targets), np.nan)
        dispersion = self.dispersion
        of_the_cost = -weighting.total * self.solution.cost / dispersion
        if family.needs_trials and weighting.meaning != "precision":
            return of_the_cost

        def of(batch: Batch) -> Tensor:
            copies = weighting.copies(batch)
            sizes = batch.weigh(weighting.unit / copies)
            pairs = zip(self.targets, dispersion.tolist(), strict=True)
            each = (family.log_constant(target.y(batch), sizes, own) for target, own in pairs)
            return torch.stack([(copies * constant).sum() for constant in each])

        return of_the_cost + to_numpy(self.rows.total(of))

    # Errors

    @autograd_on()
    @plain_memory_errors()
    @quietly
    def _estimate(self, kind: ErrorKind) -> list[Covariance]:
        reported = to_numpy(self.basis.P).copy()
        if self.units.intercept:
            reported[0] = self.units.origin @ reported
        classes = np.eye(self.targets[0].outputs)
        if self.has_reference:
            classes = classes[1:] - classes[0]
        return [
            Covariance(reported, own.usual() if kind == CLASSICAL else own.robust(), classes)
            for own in self._estimators()
        ]

    def _estimators(self) -> Iterator["_Sandwich"]:
        kind = ESTIMATORS[self.family.errors]
        return (kind(self, at, *each) for at, each in enumerate(self._each_target()))

    def _slopes_and_bread(self) -> tuple[Slopes, Floats]:
        first = next(self._estimators())
        is_known = np.isfinite(self.covariances(HC0)[0].inner).all()
        return first.slopes, first.bread if is_known else first.bread * np.nan

    @autograd_on()
    def residuals(self, at: int = 0) -> Residuals | None:
        target = self.targets[at]
        family = target.family
        weighting = self.weighting
        if target.outputs > 1:
            return None

        def raw_residuals(batch: Batch, h: Tensor) -> tuple[Tensor, Tensor | None]:
            y = target.y(batch)
            if family.of_residuals:
                return y - h, None
            variance = family.information(h) if isinstance(family, LikelihoodFamily) else None
            return -family.derivatives(h, y).slope, variance

        found = partial(Residuals, self.units, weighting, self.theta[at, None], raw_residuals)
        if family.is_likelihood:
            scale = math.sqrt(self.dispersion[at] / weighting.unit)
            inner = np.array(np.nan) if self.obstacle else self.covariances(CLASSICAL)[at].inner
            if not np.isfinite(inner).all():
                return found(scale, None)
            return found(scale, to_numpy(self.basis.P) @ np.linalg.cholesky(inner) / scale)

        weight = self.rows.total_weight
        scale = math.sqrt(weight / weighting.observations)
        if family.normal_error:  # take the deviation of normal residuals that have this error
            scale *= next(iter(self.measures.values()))[at] / family.normal_error
        hat = self.root / weight**0.5 if self.has_factor else None
        return found(scale, hat, has_distance=False, is_off_centre=family.quantile is not None)


@dataclass
class _Sandwich:
    """This estimates H⁻¹ (Σ s sᵀ) H⁻¹ for one target, and assumes nothing of how the rows vary.

    A covariance here is of the whitened coefficients. It is NaN where the cost has no curvature to
    measure it by.
    """

    statistics: ConvexStatistics
    at: int
    objective: Objective
    theta: Tensor

    def usual(self) -> Floats:
        return self.robust()

    def robust(self) -> Floats:
        (covariance,) = self.statistics.sandwiches(self.slopes, self.bread)
        return covariance if self._is_trustworthy(covariance) else covariance * np.nan

    def slopes(self, block: Block) -> list[Tensor]:
        target = self.objective.target
        found = target.family.derivatives(block.matvec(self.theta), target.y(block.batch))
        return [block.batch.weigh(found.slope)]

    @cached_property
    def bread(self) -> Floats:
        hessian = self._hessian()
        flat = self.objective.target.flat
        if flat is not None:
            held = hessian.diagonal().reshape(len(flat), -1).mean(axis=0)
            hessian = hessian + np.kron(to_numpy(flat @ flat.T), np.diag(held))
        # A wild row's axis can have far more curvature than the others, so all are scaled alike.
        scale = np.sqrt(hessian.diagonal())[:, None]
        hessian = hessian / scale / scale.T
        if not np.isfinite(hessian).all():
            return hessian * np.nan
        sizes, axes = np.linalg.eigh(hessian)
        axes = axes / scale
        return np.asarray(axes / np.where(sizes > SINGULAR * sizes[-1], sizes, np.nan) @ axes.T)

    def _hessian(self) -> Floats:
        return to_numpy(self._minimum[0].hessian)

    def _outer_mean(self, of: Callable[[Block, Block], list[Tensor]]) -> Floats:
        return self.statistics.outer_means(self.statistics.basis, of, len(self.theta))[0]

    @cached_property
    def _minimum(self) -> tuple[Evaluation, Tensor]:
        return self.objective.at(self.theta, curved=True)

    @cached_property
    def _gram_inverse(self) -> Floats:
        C = to_numpy(self.statistics.corrected(self.theta.new_ones(self._rank).diag()))
        return C @ C.T

    @property
    def _rank(self) -> int:
        return self.statistics.solution.rank.size

    def _is_trustworthy(self, covariance: Floats) -> bool:
        """Tell whether the minimum is at no kink, and the slope turns as the Hessian says.

        A fit pulls a few rows into a narrow bend. Their curvature is then no guide to its errors.
        So the slope is compared over a standard error each way.
        """
        found, gradient = self._minimum
        preconditioner = self.objective.preconditioner
        rounding = 1e-12 * found.curvatures[0] * self.theta.abs().max()
        is_level = preconditioner.whiten(gradient).norm() <= 1e-7 * found.slope + rounding
        if not (is_level and np.isfinite(covariance).all()):
            return False
        variances, axes = np.linalg.eigh(covariance)
        step = to_device(axes @ np.sqrt(variances.clip(0) / len(variances)), gradient.device)
        move = preconditioner.unwhiten(step.view(len(self.theta), -1))
        turn = self.objective.at(self.theta + move)[1] - self.objective.at(self.theta - move)[1]
        promised = step @ found.hessian @ step
        return bool(promised / STEADY <= (turn * move).sum() / 2 <= promised * STEADY)


class _Information(_Sandwich):
    """For a likelihood, the usual covariance is the inverse of Fisher's information."""

    def usual(self) -> Floats:
        statistics = self.statistics
        return self.bread * float(statistics.dispersion[self.at]) / statistics.weighting.total

    def _hessian(self) -> Floats:
        family = cast(LikelihoodFamily, self.objective.target.family)
        k = len(self.theta)

        def of(block: Block, _: Block) -> list[Tensor]:
            each = family.information(block.matvec(self.theta))
            return [block.batch.weigh(each.flatten(1)).view(-1, k, k)]

        return self._outer_mean(of)

    def _is_trustworthy(self, covariance: Floats) -> bool:
        return True


class _MEstimate(_Sandwich):
    def usual(self) -> Floats:
        """Use Huber's first form (Robust Statistics, 1981), with his correction for few rows."""
        found, _ = self._minimum
        slope = float(found.slope)
        inside = float(found.curvatures[0])
        count = self.statistics.weighting.observations
        rank = self._rank
        is_exact = slope < 1e-11 * self.objective.target.spread
        if is_exact or inside < min(0.5, 2 * rank / count):  # or the bend is all but a kink
            return self._gram_inverse * np.nan
        correction = 1 + rank / count * (1 - inside) / inside
        return self._gram_inverse * (correction * slope / inside) ** 2 / (count - rank)


class _Density(_Sandwich):
    """For a quantile, the residuals' density at zero takes the place of the curvature."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        target = self.objective.target
        self.q = cast(float, target.family.quantile)
        self.on_the_line = ON_THE_LINE * target.spread
        self.width = self._bandwidth()
        self.multipliers = self._multipliers()

    def usual(self) -> Floats:
        """Take the residuals to have one density, whatever the row."""
        total = self.objective.operator.total(lambda block: self._densities(block).sum())
        density = float(total) / self.statistics.rows.total_weight or math.nan
        return self.statistics.sandwiches(self.slopes, self._gram_inverse / density)[0]

    def _hessian(self) -> Floats:
        """This is Powell's, in which each row has its own."""
        return self._outer_mean(lambda block, _: [self._densities(block)[..., None]])

    def _is_trustworthy(self, covariance: Floats) -> bool:
        return True

    def slopes(self, block: Block) -> list[Tensor]:
        """A row on the line counts on the side to which it pulls, as it holds the others still."""
        r = self._residuals(block)
        r = torch.where(r.abs() <= self.on_the_line, block.matvec(self.multipliers), r)
        return [block.batch.weigh((r <= 0).double() - self.q)]

    def _residuals(self, block: Block) -> Tensor:
        return self.objective.target.y(block.batch) - block.matvec(self.theta)

    def _multipliers(self) -> Tensor:
        """Return the θ whose predictions for the rows on the line balance the other rows."""
        preconditioner = self.objective.preconditioner

        def of(block: Block) -> tuple[Tensor, Tensor]:
            r = self._residuals(block)
            is_on = r.abs() <= self.on_the_line
            U = preconditioner.whiten(block.Z)
            V = block.batch.weigh(U)
            return V.where(is_on, 0.0).T @ U, (self.q - (r < 0).double()).where(~is_on, 0.0).T @ V

        together, others = self.objective.operator.total(of)
        return -preconditioner.unwhiten(others @ together.pinverse())

    def _densities(self, block: Block) -> Tensor:
        """Use Epanechnikov's kernel."""
        share = self._residuals(block) / self.width
        return block.batch.weigh(0.75 * (1 - share**2).clamp(min=0) / self.width)

    def _bandwidth(self) -> float:
        """Use Hall and Sheather's. It is NaN if most residuals are zero."""
        rows = self.statistics.rows
        count = self.statistics.weighting.observations
        q = self.q
        z = NORMAL.inv_cdf(q)
        cubed = NORMAL.inv_cdf(0.975) ** 2 * 1.5 * NORMAL.pdf(z) ** 2 / (2 * z * z + 1) / count
        span = cubed ** (1 / 3)
        if span >= min(q, 1 - q):
            span = min(q, 1 - q) / 2

        place, part = np.divmod(np.array([0.25, 0.75]) * (count - 1), 1)
        shares = (np.r_[place, place + 1] + 0.5) / count
        residuals = partial(self.objective.residuals, self.theta)
        below, above = quantiles(rows, residuals, shares.tolist()).reshape(2, 2)
        lower, upper = below + part * (above - below)
        deviation = rows.sums().deviations[rows.schema.columns :][self.objective.target.columns]
        in_deviations = NORMAL.inv_cdf(q + span) - NORMAL.inv_cdf(q - span)
        width = min(deviation.item(), (upper - lower) / 1.34) * in_deviations
        return float(width) if width > self.on_the_line else math.nan


ESTIMATORS = {
    "sandwich": _Sandwich,
    "information": _Information,
    "m-estimate": _MEstimate,
    "density": _Density,
}
