"""A function's slope along one line, by central differences at a step that the function chooses.

Steps are in units of the input's own size. Where a first guess does not settle it, a ladder of
steps runs from above that size down to its last digits. The finest rung that agrees with its
neighbours is the slope: a coarser one may have stepped over a kink.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..support.tensors import Floats

EPSILON = 2.0**-52
RELATIVE = 1e-6  # a claim this close to the slope is right
NO_SLOPE = 1e-12  # a claim this small passes where the function shows no slope at all
SAFETY = 4.0  # times the estimated error
GRID = 2.0**-42  # steps are multiples of this, so that adding one to the input does not round
RATIO = 3.7  # between rungs; not a power of two, which would line up with rounding


class Response(NamedTuple):
    """How the weighted output changes for a step each way, and how much of that may be rounding."""

    forward: float
    backward: float
    rounding: float


@dataclass(frozen=True)
class Slope:
    value: float
    tolerance: float  # a claim further than this from the value is wrong
    doubt: str | None = None  # why a claim within the tolerance is not thereby right

    def allows(self, claim: float) -> bool:
        return abs(claim - self.value) <= self.tolerance


KINK = "has a kink or a jump here, so it has no gradient. Check at a nearby point."
EDGE = "is not defined on both sides of this point. Check further from the edge."
NOISE = "changes by too little beside its rounding errors. Remove a large constant from it."


class Ladder:
    """Estimates from each three neighbouring steps, coarsest first."""

    def __init__(self, respond: Callable[[float], Response], top: float, rungs: int, ratio: float):
        h = np.round(top / ratio ** np.arange(rungs) / GRID) * GRID
        forward, backward, rounding = np.array([respond(float(step)) for step in h]).T
        slope, bend = (forward - backward) / (2 * h), (forward + backward) / h
        shrink = h[1:] / h[:-1]
        # A smooth function's one-sided slopes close up in step with h. Across a kink they do not.
        kink = np.abs(bend[1:] - shrink * bend[:-1])
        unsteady = np.abs(np.diff(slope)) + kink
        self.h, self.kink = h[2:], kink[1:]
        self.value = slope[2:] + np.diff(slope)[1:] * shrink[1:] ** 2 / (1 - shrink[1:] ** 2)
        self.rounding = rounding[2:] / h[2:]
        self.unsteady = np.maximum(unsteady[:-1] * shrink[1:], unsteady[1:])
        self.error = np.nan_to_num(self.unsteady + self.rounding, nan=np.inf, posinf=np.inf)
        # What a claim gains from the rounding of the point itself.
        self.conditioning = 64 * EPSILON * np.abs(bend / h)[2:]
        self.flat = ((forward == 0) & (backward == 0))[2:]
        one_sided = np.fmax(np.abs(forward), np.abs(backward)) / h
        self.steepness = next(iter(one_sided[np.isfinite(one_sided)]), 0.0)
        self.steepest = one_sided[np.isfinite(one_sided) & (h > 1e-2)].max(initial=0.0)

    def jumps(self) -> bool:
        """Whether the function leaps by far more than rounding, however short the step."""
        leaps, rounding = (self.unsteady * self.h)[-3:], (self.rounding * self.h)[-1]
        return bool(leaps[-1] > max(1e-9, 1e6 * rounding, leaps[0] / 2, 1e-9 * self.steepness))

    def precise(self) -> Slope | None:
        for rung in np.flatnonzero(self.error < RELATIVE * np.abs(self.value))[-1:]:
            return self.slope(rung, self.error[rung])
        return None

    def best(self) -> Slope:
        """For a slope that is zero, or too small to know to six digits."""
        # At the finest steps that move the function at all, the unsteadiness is its own noise.
        moving = np.flatnonzero(~self.flat & np.isfinite(self.error))
        leaps = (self.unsteady * self.h)[moving[-3:]]
        fading = len(leaps) == 3 and (leaps[:-1] > 10 * leaps[1:]).all()  # curvature, not noise
        noise = leaps[-1] if fading else leaps.max(initial=0.0)
        error: Floats = self.error + noise / self.h
        if not np.isfinite(error).any():
            return Slope(0.0, math.inf, EDGE)
        # A coarse rung counts only if every finer one bears it out.
        apart = np.abs(self.value[:, None] - self.value) > SAFETY * (error[:, None] + error)
        rung = int(np.where(np.triu(apart).any(axis=1), np.inf, error).argmin())
        negligible = 1e-12 * self.steepness
        # A kink keeps its size down to the finest steps that can show it. Curvature fades.
        finest = self.kink[self.kink > 10 * (self.rounding + noise / self.h)][-2:]
        lasts = len(finest) == 2 and finest.max() < min(2 * finest.min(), 3 * error[rung])
        if lasts and error[rung] > 1e-5 * self.steepness:
            return self.slope(rung, error[rung], KINK)
        known = error[rung] <= max(1e-4 * abs(self.value[rung]), RELATIVE * self.steepness)
        return self.slope(rung, error[rung] + negligible, None if known else NOISE)

    def slope(self, rung: int, error: float, doubt: str | None = None) -> Slope:
        tolerance = SAFETY * error + RELATIVE * abs(self.value[rung]) + self.conditioning[rung]
        return Slope(float(self.value[rung]), float(tolerance), doubt)


@np.errstate(all="ignore")
def measure(respond: Callable[[float], Response], size: float, claim: float) -> Slope:
    """The slope at step 0, for an input of this size, in the fewest calls that test the claim."""
    quick = Ladder(respond, 3e-4, 3, RATIO).precise()
    if quick and quick.allows(claim):
        return quick
    unit = min(max(1.0, 1 / size), 1e30)  # the step that is the input's size, or 1 if that is more
    slope = _judge(_ladder(respond, 0.4 * unit), claim)
    if slope.doubt != NOISE:
        return slope

    # The function barely moved, so step much further.
    ladder = _ladder(respond, 4e6 * unit)
    further = _judge(ladder, claim)
    sharper = further.doubt is None and further.tolerance < slope.tolerance
    if sharper and slope.allows(further.value):
        return further
    saturated = slope.tolerance < RELATIVE * ladder.steepest  # level here, beside slopes elsewhere
    level = abs(claim) * unit < NO_SLOPE
    return Slope(slope.value, slope.tolerance) if saturated or level else slope


def _ladder(respond: Callable[[float], Response], top: float) -> Ladder:
    span = top / (2 * GRID)
    rungs = min(math.ceil(math.log(span, RATIO)), 48)
    return Ladder(respond, top, rungs, span ** (1 / (rungs - 1)))


def _judge(ladder: Ladder, claim: float) -> Slope:
    if ladder.jumps():
        return Slope(0.0, math.inf, KINK)
    slope = ladder.precise() or ladder.best()
    long_flat = ladder.flat[ladder.h < 1e-3].all()  # longer than any cancellation explains
    seen = (slope.doubt is None and not long_flat) or slope.tolerance < abs(slope.value) / 2
    if seen or not ladder.flat[-3:].all():
        return slope
    # The function stands still nearby, and no longer step shows a slope that rounding has hidden.
    rung = int(np.flatnonzero(~ladder.flat).max(initial=-1)) + 1
    hidden = SAFETY * max(ladder.rounding[rung], EPSILON / ladder.h[rung])
    if slope.doubt == KINK and hidden > slope.tolerance / 100:
        return slope
    return Slope(0.0, float(hidden), None if claim == 0 and rung else NOISE)
