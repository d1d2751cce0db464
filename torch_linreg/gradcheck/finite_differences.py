"""A function's slope along one line, by central differences at a step that the function chooses.

Steps are in units of the input's own size. Where two guesses do not settle it, a ladder of
steps runs from above that size down to its last digits. The finest rung that agrees with its
neighbours is the slope: a coarser one may have stepped over a kink.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..support.tensors import Floats
from .tensors import EPSILON, EPSILON32

RELATIVE = 1e-6  # a claim this close to the slope is right
NO_SLOPE = 1e-12  # a claim this small passes where the function shows no slope at all
SAFETY = 4.0  # times the estimated error
GRID = 2.0**-42  # steps are multiples of this, so that adding one to the input does not round
FIRST_STEP = 3e-4
RATIO = 3.7  # between rungs; not a power of two, which would line up with rounding


KINK = "has a kink or a jump here, so it has no gradient. Check at a nearby point."
EDGE = "is not defined on both sides of this point. Check further from the edge."
NOISE = "changes by too little beside its rounding errors. Remove a large constant from it."


class Response(NamedTuple):
    """How the weighted output changes for a step each way, and how much of that may be rounding."""

    forward: float
    backward: float
    rounding: float


@dataclass(frozen=True)
class Slope:
    value: float
    margin: float  # the true slope is within this of the value
    doubt: str | None = None  # why a claim within the tolerance is not thereby right

    @property
    def tolerance(self) -> float:
        return self.margin + RELATIVE * abs(self.value)

    def allows(self, claim: float) -> bool:
        return abs(claim - self.value) <= self.tolerance


def measure(respond: Callable[[float], Response], size: float, claim: float, scale: float) -> Slope:
    """The slope at step 0, for an input of this size, in the fewest calls that test the claim.

    It is enough to confirm the claim to six digits of `scale`.
    """
    unit = _unit(size)
    if quick := _guess(respond, claim, scale, unit):
        return quick
    slope = _judge(ladder := _ladder(respond, 0.4 * unit), claim)
    if slope.doubt != NOISE or abs(slope.value) > max(10 * slope.margin, 1e3 * ladder.steepness):
        return slope

    # The function barely moved, so step much further.
    ladder = _ladder(respond, 4e6 * unit)
    further = _judge(ladder, claim)
    sharper = further.doubt is None and further.tolerance < slope.tolerance
    if sharper and slope.allows(further.value):
        return further
    saturated = slope.tolerance < RELATIVE * ladder.steepest  # level here, beside slopes elsewhere
    if abs(claim) * unit < NO_SLOPE:
        return Slope(slope.value, max(slope.margin, 0.0 if slope.value else abs(claim)))
    return Slope(slope.value, slope.margin) if saturated else slope


def measure_coarsely(respond: Callable[[float], Response], size: float) -> Slope:
    """The same in float32, where few steps are of any use and errors must be taken generously."""
    top = 0.4 * min(_unit(size), 1e3)
    ladder = Ladder(respond, top, math.ceil(math.log(top * 2**15, 2.3)), 2.3)
    # Rounding within a function can exceed that of its value, but not by just any amount.
    noise = min(ladder.noise(), 64 * EPSILON32) if not ladder.flat.all() else EPSILON32
    rounding = ladder.rounding + noise / ladder.h
    # What unsettles a finer step, beyond its rounding, is a kink or pole that coarser ones blur.
    unexplained = np.fmax.accumulate((ladder.unsteady - SAFETY * rounding)[::-1])[::-1]
    unsteady = np.maximum(ladder.unsteady, np.append(ladder.unsteady[1:], 0.0))
    error = np.fmin(np.maximum(unsteady, unexplained) + rounding, np.inf)
    if not np.isfinite(error).any():
        return Slope(0.0, math.inf, EDGE)
    rung = ladder.steadiest(error)
    return ladder.slope(rung, error[rung] + 1e-5 * abs(ladder.value[rung]))


def _guess(
    respond: Callable[[float], Response], claim: float, scale: float, unit: float
) -> Slope | None:
    """By three steps that suit most functions, then by the finest three that rounding allows."""
    first = Ladder(respond, FIRST_STEP, 3, RATIO)
    if (slope := first.precise(scale)) and slope.allows(claim):
        return slope
    if (slope := first.slope(0, first.error[0])).allows(claim) and scale < 1e3 * slope.margin:
        far = respond(_on_grid(0.4 * unit))  # the claim is of little or no slope: beside what?
        change = max(abs(far.forward), abs(far.backward))
        if max(change, scale * unit) < NO_SLOPE and change <= 100 * far.rounding:
            return slope
        if first.error[0] < 1e-9 * change / (0.4 * unit) < math.inf:
            return slope
    slope = first.precise()
    rounding = (
        respond(0.0).rounding if np.isnan(first.rounding[0]) else first.rounding[0] * first.h[0]
    )
    expected = abs(slope.value) if slope else scale
    top = max(30 * rounding / (RELATIVE * expected) if expected else math.inf, 2 * GRID) * RATIO**2
    if not top < 0.4 * unit:
        return None
    top = FIRST_STEP * RATIO ** round(math.log(top / FIRST_STEP, RATIO))  # to meet known steps
    aimed = Ladder(respond, top, 3, RATIO)
    if (found := aimed.precise(scale)) is None:
        return None
    borne_out = abs(found.value - first.value[0]) <= found.tolerance + SAFETY * first.error[0]
    if top > FIRST_STEP and not borne_out:
        return None
    return found if found.allows(claim) or (borne_out and aimed.precise()) else None


# Richardson extrapolation over many steps


class Ladder:
    """Estimates from each three neighbouring steps, coarsest first."""

    def __init__(self, respond: Callable[[float], Response], top: float, rungs: int, ratio: float):
        h = np.array([_on_grid(top / ratio**rung) for rung in range(rungs)])
        forward, backward, rounding = np.array([respond(float(step)) for step in h]).T
        slope = (forward - backward) / (2 * h)
        bend = (forward + backward) / h
        shrink = h[1:] / h[:-1]
        # A smooth function's one-sided slopes close up in step with h. Across a kink they do not.
        kink = np.abs(bend[1:] - shrink * bend[:-1])
        unsteady = np.abs(np.diff(slope)) + kink
        self.h = h[2:]
        self.kink = kink[1:]
        self.value = slope[2:] + np.diff(slope)[1:] * shrink[1:] ** 2 / (1 - shrink[1:] ** 2)
        self.rounding = rounding[2:] / h[2:]
        self.unsteady = np.maximum(unsteady[:-1] * shrink[1:], unsteady[1:])
        self.error = np.fmin(self.unsteady + self.rounding, np.inf)
        # What a claim gains from the rounding of the point itself.
        self.conditioning = 64 * EPSILON * np.abs(bend / h)[2:]
        change = np.fmax(np.abs(forward), np.abs(backward))
        self.change = change[2:]
        self.flat = ((forward == 0) & (backward == 0))[2:]
        one_sided = change / h
        self.steepness = next(iter(one_sided[np.isfinite(one_sided)]), 0.0)
        self.steepest = one_sided[np.isfinite(one_sided) & (h > 1e-2)].max(initial=0.0)

    def jumps(self) -> bool:
        """Whether the function leaps by far more than rounding, however short the step."""
        leaps = (self.unsteady * self.h)[-3:]
        rounding = (self.rounding * self.h)[-1]
        return bool(leaps[-1] > max(1e-9, 1e6 * rounding, leaps[0] / 2, 1e-9 * self.steepness))

    def has_stairs(self) -> bool:
        """Whether the function's least change is too great for rounding, even float32's."""
        moving = np.flatnonzero(~self.flat & np.isfinite(self.error))[-1:]
        return bool((self.change > 1e-9 + 1e10 * self.rounding * self.h)[moving].any())

    def precise(self, scale: float = 0.0) -> Slope | None:
        """The finest rung that is known to six digits: of its own, or of this scale."""
        for rung in np.flatnonzero(self.error < RELATIVE * np.fmax(np.abs(self.value), scale))[-1:]:
            return self.slope(rung, self.error[rung])
        return None

    def noise(self) -> float:
        """At the finest steps that move the function at all, the unsteadiness is its own noise."""
        moving = np.flatnonzero(~self.flat & np.isfinite(self.error))
        leaps = (self.unsteady * self.h)[moving[-3:]]
        fading = len(leaps) == 3 and (leaps[:-1] > 10 * leaps[1:]).all()  # curvature, not noise
        return float(leaps[-1] if fading else leaps.max(initial=0.0))

    def steadiest(self, error: Floats) -> int:
        """The rung of least error. A coarse one counts only if every finer one bears it out."""
        apart = np.abs(self.value[:, None] - self.value) > SAFETY * (error[:, None] + error)
        return int(np.where(np.triu(apart).any(axis=1), np.inf, error).argmin())

    def best(self) -> Slope:
        """For a slope that is zero, or too small to know to six digits."""
        noise = self.noise()
        error: Floats = self.error + noise / self.h
        if not np.isfinite(error).any():
            return Slope(0.0, math.inf, EDGE)
        rung = self.steadiest(error)
        negligible = 1e-12 * self.steepness
        # A kink keeps its size down to the finest steps that can show it. Curvature fades.
        finest = self.kink[self.kink > 10 * (self.rounding + noise / self.h)][-2:]
        lasts = len(finest) == 2 and finest.max() < min(2 * finest.min(), 3 * error[rung])
        if lasts and error[rung] > 1e-5 * self.steepness:
            return self.slope(rung, error[rung], KINK)
        known = error[rung] <= max(1e-4 * abs(self.value[rung]), RELATIVE * self.steepness)
        return self.slope(rung, error[rung] + negligible, None if known else NOISE)

    def slope(self, rung: int, error: float, doubt: str | None = None) -> Slope:
        margin = SAFETY * error + self.conditioning[rung]
        return Slope(float(self.value[rung]), float(margin), doubt)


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
    if (seen and (claim or not ladder.has_stairs())) or not ladder.flat[-3:].all():
        return slope
    # The function stands still nearby, and no longer step shows a slope that rounding has hidden.
    rung = int(np.flatnonzero(~ladder.flat).max(initial=-1)) + 1
    hidden = SAFETY * max(ladder.rounding[rung], EPSILON / ladder.h[rung])
    if slope.doubt == KINK and hidden > slope.tolerance / 100:
        return slope
    return Slope(0.0, float(hidden), None if claim == 0 and rung else NOISE)


def _on_grid(step: float) -> float:
    return round(step / GRID) * GRID


def _unit(size: float) -> float:
    """The step that moves the input by its size, or by 1 if that is more."""
    return min(max(1.0, 1 / size), 1e30)
