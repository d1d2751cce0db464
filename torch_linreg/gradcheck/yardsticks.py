"""Whether a tensor computed in a narrow type is as near to the truth as that type allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..support.tensors import Floats
from .diagnosis import MAX_LISTED, Element, Verdict, by_share, one_factor
from .subject import Subject
from .variables import dot, length

Mask: TypeAlias = NDArray[np.bool_]
Index: TypeAlias = Callable[[int], tuple[int, ...]]  # of a position among the flat numbers

LARGEST = 6.0
MEAN = 2.0  # how many times the expected error a kernel may have
NOT_FINITE = (
    "It is NaN or infinite where the reference is not, or the reverse: does a step overflow in "
    "this type, or divide by zero?"
)
SLIGHT = (
    "It is off by {:.2g} of its size on average, where rounding explains {:.2g}: is a small term "
    "missing, or a step computed or saved in a narrower type than the reference uses?"
)
NO_TRUTH = "has a reference that gives NaN here, even in float64. Check at another point."
LOST = (
    "has a result that rounding in this type can swamp, even in the reference. Have the reference "
    "compute in float32, or check larger tensors or a wider type."
)


@dataclass(frozen=True)
class Yardstick:
    """The true numbers of one tensor, and the error to expect in each."""

    true: Floats
    epsilon: float
    sensitivity: Floats  # to the rounding of the inputs
    own_error: Floats  # the reference's, beyond the rounding of its result
    floor: float  # what is left where terms cancel
    flips: Mask  # at a kink or a tie, which rounding decides

    def verdict(self, claimed: Floats, subject: Subject, index: Index, truth: str) -> Verdict:
        def listed(positions: NDArray[np.intp]) -> list[Element]:
            chosen = positions[:MAX_LISTED]
            return [Element(index(k), float(claimed[k]), float(self.true[k])) for k in chosen]

        if np.isnan(self.true).any():
            return Verdict(doubt=NO_TRUTH)
        finite = np.isfinite(self.true) & np.isfinite(claimed)
        if len(broken := np.flatnonzero(~finite & (claimed != self.true))):
            return Verdict("nonfinite", NOT_FINITE, elements=listed(broken), finite=False)
        judged = finite & ~self.flips
        if unseen := int(self.flips.sum()) // 50:  # among so many, a few will have gone unnoticed
            judged[np.where(judged, np.abs(claimed - self.true), 0.0).argsort()[-unseen:]] = False
        found = np.where(judged, claimed, 0.0)
        true = np.where(judged, self.true, 0.0)
        rounding = self.epsilon * np.abs(true)
        sensitivity = self.sensitivity * judged
        if _is_within(found, true, rounding, sensitivity):
            return Verdict()

        expected = sensitivity + self.own_error * judged
        named = one_factor(found, true, 2 * rounding + LARGEST * expected.max(), subject, truth)
        if _is_within(found, true, rounding, expected):
            return Verdict(doubt=LOST if _swamps(expected, true) else None)
        if _is_within(found, true, rounding, floored := expected + self.floor * judged):
            return named or Verdict(doubt=LOST) if _swamps(floored, true) else Verdict()
        if named:
            return named

        error = np.abs(found - true)
        wrong = np.flatnonzero(error - rounding > floored + floored.mean())
        verdict = by_share(len(wrong) / len(true), listed(wrong[np.argsort(-error[wrong])]))
        if error.max() < 16 * subject.epsilon * np.abs(true).max():
            shares = (x.sum() / np.abs(true).sum() for x in (error, expected + rounding / 4))
            return replace(verdict, kind="mismatch", cause=SLIGHT.format(*shares))
        return verdict


def _is_within(found: Floats, true: Floats, rounding: Floats, expected: Floats) -> bool:
    """By the largest error, by the total error, and by the bias, in which rounding cancels."""
    error = found - true
    spread = rounding / 2 + expected
    if not error.any():
        return True
    beyond = np.maximum(np.abs(error) - rounding / 2, 0.0)
    return bool(
        (beyond - 1.5 * rounding).max() <= LARGEST * expected.max()
        and beyond.sum() <= MEAN * expected.sum() + 4 * length(spread)
        and abs(dot(error, true)) <= dot(rounding, np.abs(true)) + 4 * length(spread * true)
    )


def _swamps(expected: Floats, true: Floats) -> bool:
    """Whether a gross mistake would pass. There can be none in what is truly zero."""
    return bool(1e-6 * expected.sum() < np.abs(true).sum() < 8 * expected.sum())


def gap(found: Floats, true: Floats) -> Floats:
    return np.abs(np.nan_to_num(found - true, posinf=0.0, neginf=0.0))


def leaps(found: Floats, true: Floats, epsilon: float) -> Mask:
    """Which numbers differ by far more than a rounding to this epsilon smoothly explains."""
    sizes = gap(true, np.zeros(1))
    typical = length(sizes) / math.sqrt(max(1, int(np.count_nonzero(sizes))))
    share = max(1e-3, 6 * epsilon, min(64 * epsilon, 0.05))
    return gap(found, true) > share * np.maximum(sizes, typical)
