"""A batch of problems in one layout, and how a message names them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..support.compat import is_vectorised
from ..support.text import listed

NAMED = 5  # problems in a message


class Problems(NamedTuple):
    """All these have the same number of leading axes, which broadcast.

    The last of those is for the targets that are fitted one by one. X and y keep their own types,
    and the weights and the penalty are in float64.
    """

    X: Tensor  # (…, m, d)
    y: Tensor  # (…, m, k), or (…, m, 1) with the place of each row's class
    weights: Tensor  # (…, m, 1), which add up to 1; or (…, 1, 1) if they are all the same
    l2: Tensor  # (…, 1, d) or (…, 1, 1)
    held: tuple[Tensor, ...]  # each (…, 1, its size): those that the cost closes over

    @staticmethod
    def of(X: Tensor, y: Tensor, weights: Tensor, l2: Tensor, *held: Tensor) -> "Problems":
        return Problems(X, y, weights, l2, held)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.X, self.y, self.weights, self.l2, *self.held

    @property
    def shape(self) -> tuple[int, ...]:
        """Return that of the leading axes."""
        return leading_shape(self.tensors)


def leading_shape(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(tensor.shape[:-2] for tensor in tensors), strict=True)))


@dataclass(frozen=True)
class Layout:
    """A layout has what is left to know of the user's call."""

    intercept: bool
    is_flat: bool  # whether the coefficients have no axis of targets or classes
    dtype: torch.dtype  # of the results
    device: torch.device  # of the results
    precision: float  # the relative rounding that X came with


def uncentred(theta: Tensor, centre: Tensor) -> Tensor:
    """Return θ with the intercept, which is h at x = 0, in place of the level at the centre."""
    w = theta[..., 1:]
    intercept = theta[..., :1] - (w * centre).sum(dim=-1, keepdim=True)
    return torch.cat([intercept, w], dim=-1)


def predictions(X: Tensor, theta: Tensor, centre: Tensor) -> Tensor:
    """Return h = θ₀ + w·(x − centre), (…, m, k), with no copy of X for each problem."""
    line = uncentred(theta, centre)
    return (torch.einsum("...kd,...md->...km", line[..., 1:], X.double()) + line[..., :1]).mT


def along_a_move(X: Tensor, theta: Tensor, u: Tensor, centre: Tensor) -> Sequence[Tensor]:
    """Return h, and its change along u. One product finds both, unless u is vectorised."""
    if is_vectorised(u):
        return predictions(X, theta, centre), predictions(X, u, centre)
    return predictions(X, torch.cat([theta, u], dim=-2), centre).chunk(2, dim=-1)


def stand_in(values: Tensor, lost: Tensor, weights: Tensor) -> Tensor:
    """Put the values of each problem's heaviest row in place of those of its lost rows."""
    heaviest = values.take_along_dim(weights.argmax(dim=-2, keepdim=True), dim=-2)
    return torch.where(lost, heaviest, values)


def in_problems(failed: Tensor) -> str:
    """Return words such as " in problem 3" for flags on the leading axes, if there are any."""
    if not failed.ndim:
        return ""
    places = failed.nonzero().tolist()
    names = [str(place[0] if failed.ndim == 1 else tuple(place)) for place in places]
    return f" in problem{'s' if len(names) > 1 else ''} {listed(names, NAMED)}"


def refuse(values: Tensor, bad: Tensor, name: str, advice: str, present: Any = True) -> None:
    """Raise an error that locates the first bad value, if there is one in a row that is present."""
    if not bad.any():
        return
    rows = bad.any(dim=-1, keepdim=True) & present
    if not rows.any():
        return
    *problem, row, _ = rows.nonzero()[0].tolist()
    first = (*problem, row)
    shape = (*rows.shape[:-1], -1)
    column = int(bad.expand(shape)[first].nonzero()[0])
    value = float(values.expand(shape)[first][column])
    place = f"row {row}, column {column}" if values.shape[-1] > 1 else f"row {row}"
    failed = in_problems(rows.any(dim=(-2, -1)))
    raise InputError(
        f"{name} has {'NaN' if math.isnan(value) else f'{value:g}'}{failed}, first at {place} "
        f"(counting from 0). {advice}."
    )
