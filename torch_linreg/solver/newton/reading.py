"""One pass over the rows for any cost. Autograd differentiates by h, and the chain rule by θ."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...rows.source import Rows
from ...rows.units import Units
from ...support.parallel import Add, Value, added
from ...support.tensors import (
    Batch,
    Floats,
    Native,
    beside,
    flattened,
    in_torch,
    library,
    native,
    on_host,
    to_numpy,
)
from ..coordinates import Coordinates
from ..derivatives import Totals, derivatives
from ..passes.choice import suits_kernels
from ..targets import Target
from ..vetting import NOT_CONVEX

GRAM_LIMIT = 1e3  # condition number up to which sums may be whitened in place of the rows
TASK = 2**21  # numbers that a kernel takes at a time, and still finds in the cache afterwards


class Reading(NamedTuple):
    """Weighted means over the rows, on the host."""

    cost: float
    gradient: Floats  # (k, p)
    slope: float  # a row's, as a root mean square
    curvature: float  # a row's. Like the Hessian, it is found only if asked for.
    hessian: Floats | None  # (k·rank, k·rank), in whitened coordinates


class Reader:
    def __init__(self, rows: Rows, units: Units, coordinates: Coordinates, target: Target) -> None:
        self.rows = rows
        self.units = units
        self.coordinates = coordinates
        self.target = target
        self.rotates = coordinates.method != "diagonal"
        self._suits_kernels = suits_kernels(rows) and target.outputs == 1
        self._rotates_rows = self.rotates and (
            coordinates.wild or coordinates.condition > GRAM_LIMIT
        )

    @cached_property
    def P(self) -> Floats:
        return to_numpy(self.coordinates.P)

    def on(self, rows: Rows) -> "Reader":
        """For some of the same rows."""
        reader = copy(self)
        reader.rows = rows
        return reader

    def whiten(self, gradient: Floats) -> Floats:
        return gradient @ self.P if self.rotates else gradient * self.P.diagonal()

    def unwhiten(self, move: Floats) -> Floats:
        return move @ self.P.T if self.rotates else move * self.P.diagonal()

    def read(self, totals: Totals, theta: Floats, curved: bool) -> Reading:
        def sums(batch: Batch) -> tuple[Native, ...]:
            Z = None if compiled else self.units.standardised(batch)
            h = self._predict(batch, theta) if Z is None else Z @ beside(theta.T, Z)
            y = self.target.of(batch)
            weights = batch.weights
            value, slope, curvature = derivatives(totals, in_torch(h), y, weights, curved)
            s = native(batch.weigh(slope))
            gradient = self._gather(batch, s) if Z is None else s.T @ Z
            found = native(value), gradient, (s * native(slope)).sum()
            if curvature is None:
                return found
            c = native(batch.weigh(curvature.flatten(1))).reshape(curvature.shape)
            own = c.diagonal(0, 1, 2)
            return *found, own.sum(), abs(own).sum(), self.products(Z, c)

        compiled = self._suits_kernels and not curved
        size = TASK // (len(theta.T) + 8) * compiled
        found = self.rows.total(sums, size=size, threaded=True)
        cost, gradient, squares, *second = (on_host(f) / self.rows.total_weight for f in found)
        if not curved:
            return Reading(float(cost), gradient, float(squares) ** 0.5, np.nan, None)
        curvature, size_of_it, products = second
        if size_of_it - curvature > 1e-3 * size_of_it + 1e-12 * squares**0.5:
            raise InputError(NOT_CONVEX)
        hessian = self.whitened(products)
        return Reading(float(cost), gradient, float(squares) ** 0.5, float(curvature), hessian)

    def total(
        self, theta: Floats, of: Callable[[Batch, Native, Tensor], Value], add: Add[Value] = added
    ) -> Value:
        """Of each batch, with its z and its h."""

        def with_predictions(batch: Batch) -> Value:
            Z = self.units.standardised(batch)
            return of(batch, Z, in_torch(Z @ beside(theta.T, Z)))

        return self.rows.total(with_predictions, add, threaded=True)

    def residuals(self, theta: Floats, batch: Batch) -> Tensor:
        Z = self.units.standardised(batch)
        return self.target.of(batch) - in_torch(Z @ beside(theta.T, Z))

    def products(self, Z: Native, c: Native) -> Native:
        """(k, k, ·, ·), Σ c z zᵀ for the rows' symmetric c (n, k, k). `whitened` finishes it."""
        U = Z @ native(self.coordinates.P) if self._rotates_rows else Z
        k = c.shape[1]
        blocks = {}
        for a, b in combinations_with_replacement(range(k), 2):
            if a == b:
                weighted = U * c[:, a, a, None].clip(0) ** 0.5
                blocks[a, a] = weighted.T @ weighted
            else:
                blocks[a, b] = blocks[b, a] = U.T @ (U * c[:, a, b, None])
        stacked = library(U).stack([blocks[at] for at in np.ndindex(k, k)])
        return stacked.reshape(k, k, *stacked.shape[1:])

    def whitened(self, products: Floats) -> Floats:
        if not self._rotates_rows:
            products = self.whiten(self.whiten(products).swapaxes(2, 3))
        size = len(products) * products.shape[2]
        return products.swapaxes(1, 2).reshape(size, size)

    def _predict(self, batch: Batch, theta: Floats) -> Floats:
        from .kernels import predict

        first = int(self.units.intercept)
        h = np.full(len(batch.X), theta[0, :first].sum())
        predict(*_flat(batch), self.units.shift, theta[0, first:] / self.units.scale, h)
        return h[:, None]

    def _gather(self, batch: Batch, s: Floats) -> Floats:
        from .kernels import gather

        sums = np.zeros(len(self.units.shift))
        gather(*_flat(batch), self.units.shift, s.ravel(), sums)
        return self.units.lead(sums / self.units.scale, s.sum())[None]


def _flat(batch: Batch) -> tuple[Floats, int, int]:
    return flattened((batch.X if batch.X.dtype == torch.float32 else batch.X.double()).numpy())
