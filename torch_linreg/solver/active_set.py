"""The step to the bottom of a quadratic plus Σ l1ⱼ |θⱼ|, by an active-set method.

It moves the active coefficients together, stops any that reaches zero, and lets in those that
break the optimality conditions. The others stay exactly zero. Each choice depends on the last, so
all this is on the host.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf, dpstrf, dtrtrs

from ..support.tensors import Floats
from .preconditioners import DAMPINGS

Indices = NDArray[np.intp]

DEPENDENT = 1e-11  # of the diagonal: a column with no more than this of its own adds nothing
MARGIN = 1e-13  # of the largest slope: a tie at the edge of the penalty stays at zero


class ActiveSet:
    """This keeps the factor of the active coefficients' Hessian from one step to the next."""

    active: Indices = np.empty(0, np.intp)
    R = np.zeros((0, 0))  # its first rows and columns are in use

    def __init__(self, hessian: Floats) -> None:
        diagonal = hessian.diagonal()
        self.scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1.0))
        self.hessian = hessian * self.scale
        self.hessian *= self.scale[:, None]

    def step(self, theta: Floats, gradient: Floats, l1: Floats) -> tuple[Floats, Floats]:
        """Return the move from θ, where the smooth part has this gradient, and the one after it."""
        start = theta / self.scale
        move, after = self._descend(start, gradient * self.scale, l1 * self.scale)
        return np.where(start + move == 0, -theta, move * self.scale), after / self.scale

    @property
    def least_pivot(self) -> float:
        """Return the least share of its variance that an active column owes to no others."""
        return float(self.R.diagonal()[: len(self.active)].min(initial=1.0) ** 2)

    def _descend(self, start: Floats, first_gradient: Floats, l1: Floats) -> tuple[Floats, Floats]:
        kinked = l1 > 0
        move = np.zeros(len(start))
        gradient = first_gradient
        limit = l1 + MARGIN * np.abs(gradient).max()
        signs = np.sign(start)
        solved = False
        doubtful = False
        self._keep((signs != 0) | ~kinked)
        for _ in range(20 * len(start) + 20):  # only rounding could go round in a circle
            excess = np.abs(gradient) - limit
            excess[self.active] = 0
            entering = np.flatnonzero(excess > 0)
            if solved and not len(entering):
                break
            alone = solved and doubtful  # then the worst alone is sure to move the right way
            if len(entering) and (solved or not doubtful):
                entering = entering[np.argsort(-excess[entering])]
                most = 1 if alone else 10 + len(self.active) // 2
                self._admit(entering[:most], at_least_one=solved)
                signs[entering] = -np.sign(gradient[entering])

            while True:
                at = self.active
                now = start[at] + move[at]
                change = -self._solve(gradient[at] + l1[at] * signs[at])
                inward = kinked[at] & (change * signs[at] < 0)
                stuck = inward & (now == 0)
                if not stuck.any():
                    break
                if alone:
                    return move, gradient
                self._drop(stuck)
            if solved:
                doubtful = not (kinked[at] & (now == 0)).any()

            reach = np.where(inward, -now / change, np.inf)
            share = reach.min(initial=1.0)
            move[at] += share * change
            zeroed = reach == share
            if zeroed.any():
                move[at[zeroed]] = -start[at[zeroed]]
                self._drop(zeroed)
            if not kinked.any():
                return move, np.zeros(len(move))
            solved = share == 1
            gradient = first_gradient + self._times(move)
        return move, gradient

    def _solve(self, values: Floats) -> Floats:
        if not len(values):
            return values
        R = self.R[:, : len(values)]
        return np.asarray(dtrtrs(R, dtrtrs(R, values, trans=1)[0])[0])

    def _keep(self, wanted: NDArray[np.bool_]) -> None:
        kept = wanted[self.active]
        if kept.all() and len(kept) == np.count_nonzero(wanted):
            return
        self._drop(~kept)
        wanted[self.active] = False
        self._append(np.flatnonzero(wanted))

    def _drop(self, leaving: NDArray[np.bool_]) -> None:
        """Those before the first to leave keep their rows of the factor."""
        if leaving.any():
            first = int(leaving.argmax())
            R = self.R
            places = first + np.flatnonzero(~leaving[first:])
            later = self.active[places]
            self.active = self.active[:first]
            self._append(later, R[:first, places])

    def _append(self, more: Indices, above: Floats | None = None) -> None:
        if len(more):
            above = self._above(more) if above is None else above
            own = self._own(more, above)
            for damping in DAMPINGS:  # a flat direction gets a long step, and not an infinite one
                own.flat[:: len(own) + 1] += damping
                corner, failed = dpotrf(own.T)
                if not failed:
                    break
            self._extend(more, above, corner)

    def _admit(self, more: Indices, at_least_one: bool) -> None:
        """Let in as many as are independent. A dependent one will take another's place."""
        above = self._above(more)
        own = self._own(more, above)
        if own.diagonal().max() > DEPENDENT:
            R, order, rank, _ = dpstrf(own, tol=DEPENDENT)
            chosen = order[:rank] - 1
            self._extend(more[chosen], above[:, chosen], R[:rank, :rank])
        elif at_least_one:
            self._append(more[:1], above[:, :1])

    def _above(self, more: Indices) -> Floats:
        shared = self._block(more, self.active).T
        return dtrtrs(self.R[:, : len(shared)], shared, trans=1)[0] if len(shared) else shared

    def _own(self, more: Indices, above: Floats) -> Floats:
        """Return their Hessian, less what the active ones account for."""
        own = self._block(more, more)
        return np.asarray(own - above.T @ above) if len(above) else own

    def _extend(self, more: Indices, above: Floats, corner: Floats) -> None:
        first = len(self.active)
        end = len(self.active) + len(more)
        if end > len(self.R):
            room = min(2 * end, len(self.scale))
            self.R = np.asfortranarray(np.pad(self.R, (0, room - len(self.R))))
        self.R[:first, first:end] = above
        self.R[first:end, first:end] = corner
        self.active = np.concatenate([self.active, more])

    def _times(self, move: Floats) -> Floats:
        return self.hessian @ move

    def _block(self, rows: Indices, columns: Indices) -> Floats:
        return self.hessian.take(rows, 0).take(columns, 1)


class WideActiveSet(ActiveSet):
    """Its Hessian is that of squares on some weighted rows, and is never written out."""

    def __init__(self, columns: Floats, shares: Floats, intercept: bool) -> None:
        """The columns, (p, rows), are each of about unit variance. The shares add up to 1."""
        self.columns = columns
        self.shares = shares
        self.centring = shares * intercept
        self.scale = np.ones(len(columns))

    def weighed(self, values: Floats) -> Floats:
        """Centre values of the rows, which are the last axis, and multiply them by the shares."""
        return np.asarray((values - (values @ self.centring)[..., None]) * self.shares)

    def predictions(self, theta: Floats) -> Floats:
        used = np.flatnonzero(theta)
        return theta[used] @ self.columns[used]

    def _times(self, move: Floats) -> Floats:
        return self.columns @ self.weighed(self.predictions(move))

    def _block(self, rows: Indices, columns: Indices) -> Floats:
        return self.weighed(self.columns[rows]) @ self.columns[columns].T
