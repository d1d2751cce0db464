"""A function's slope along one line, by central differences at a step that suits the function.

Steps are in units of the input's own size. Where two guesses do not settle it, a table of steps
runs from above that size down to its last digits. The finest row that agrees with its neighbours is
the slope: a coarser one may have stepped over a kink.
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
RATIO = 3.7  # between steps; not a power of two, which would line up with rounding

KINK = "has a kink or a jump here, so it has no gradient. Check at a nearby point."
EDGE = "is not defined on both sides of this point. Check further from the edge."
NOISE = "changes by too little beside its rounding errors. Remove a large constant from it."


class Response(NamedTuple):
    """This is the weighted output's change for a step each way, and how much may be rounding."""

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
    """Return the slope for an input of this size, in the fewest calls that test the claim.

    It is enough to confirm the claim to six digits of `scale`.
    """
    unit = _unit(size)
    quick = _quick_slope(respond, claim, scale, unit)
    if quick:
        return quick
    table = _full_table(respond, 0.4 * unit)
    slope = _slope_from(table, claim)
    if slope.doubt != NOISE or abs(slope.value) > max(10 * slope.margin, 1e3 * table.steepness):
        return slope

    # The function barely moved, so step much further.
    table = _full_table(respond, 4e6 * unit)
    further = _slope_from(table, claim)
    sharper = further.doubt is None and further.tolerance < slope.tolerance
    if sharper and slope.allows(further.value):
        return further
    saturated = slope.tolerance < RELATIVE * table.steepest  # level here, beside slopes elsewhere
    if abs(claim) * unit < NO_SLOPE:
        return Slope(slope.value, max(slope.margin, 0.0 if slope.value else abs(claim)))
    return Slope(slope.value, slope.margin) if saturated else slope


def measure_coarsely(respond: Callable[[float], Response], size: float) -> Slope:
    """Return the slope in float32, where few steps are of use and errors are taken generously."""
    top = 0.4 * min(_unit(size), 1e3)
    table = _DifferenceTable(respond, top, math.ceil(math.log(top * 2**15, 2.3)), 2.3)
    # Rounding within a function can exceed that of its value, but not by just any amount.
    noise = min(table.noise(), 64 * EPSILON32) if not table.flat.all() else EPSILON32
    rounding = table.rounding + noise / table.h
    # A finer step's error beyond its rounding is from a kink or pole that coarser ones blur.
    unexplained = np.fmax.accumulate((table.unsteady - SAFETY * rounding)[::-1])[::-1]
    unsteady = np.maximum(table.unsteady, np.append(table.unsteady[1:], 0.0))
    error = np.fmin(np.maximum(unsteady, unexplained) + rounding, np.inf)
    if not np.isfinite(error).any():
        return Slope(0.0, math.inf, EDGE)
    row = table.best_row(error)
    return table.slope(row, error[row] + 1e-5 * abs(table.value[row]))


def _quick_slope(
    respond: Callable[[float], Response], claim: float, scale: float, unit: float
) -> Slope | None:
    """Try three steps that suit most functions, then the finest three that rounding allows."""
    first = _DifferenceTable(respond, FIRST_STEP, 3, RATIO)
    slope = first.precise(scale)
    if slope and slope.allows(claim):
        return slope
    slope = first.slope(0, first.error[0])
    if slope.allows(claim) and scale < 1e3 * slope.margin:
        # The claim is of little or no slope. A long step shows what that is small beside.
        far = respond(_on_grid(0.4 * unit))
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
    aimed = _DifferenceTable(respond, top, 3, RATIO)
    found = aimed.precise(scale)
    if found is None:
        return None
    confirmed = abs(found.value - first.value[0]) <= found.tolerance + SAFETY * first.error[0]
    if top > FIRST_STEP and not confirmed:
        return None
    return found if found.allows(claim) or (confirmed and aimed.precise()) else None


# Richardson extrapolation over many steps


class _DifferenceTable:
    """Each row estimates the slope from three neighbouring steps. The coarsest comes first."""

    def __init__(self, respond: Callable[[float], Response], top: float, rows: int, ratio: float):
        h = np.array([_on_grid(top / ratio**row) for row in range(rows)])
        forward, backward, rounding = np.array([respond(float(step)) for step in h]).T
        slope = (forward - backward) / (2 * h)
        slope_gap = (forward + backward) / h  # between the two one-sided slopes
        shrink = h[1:] / h[:-1]
        # A smooth function's one-sided slopes close up in step with h. Across a kink they do not.
        kink = np.abs(slope_gap[1:] - shrink * slope_gap[:-1])
        unsteady = np.abs(np.diff(slope)) + kink
        self.h = h[2:]
        self.kink = kink[1:]
        self.value = slope[2:] + np.diff(slope)[1:] * shrink[1:] ** 2 / (1 - shrink[1:] ** 2)
        self.rounding = rounding[2:] / h[2:]
        self.unsteady = np.maximum(unsteady[:-1] * shrink[1:], unsteady[1:])
        self.error = np.fmin(self.unsteady + self.rounding, np.inf)
        # What a claim gains from the rounding of the point itself.
        self.conditioning = 64 * EPSILON * np.abs(slope_gap / h)[2:]
        change = np.fmax(np.abs(forward), np.abs(backward))
        self.change = change[2:]
        self.flat = ((forward == 0) & (backward == 0))[2:]
        one_sided = change / h
        self.steepness = next(iter(one_sided[np.isfinite(one_sided)]), 0.0)
        self.steepest = one_sided[np.isfinite(one_sided) & (h > 1e-2)].max(initial=0.0)

    def jumps(self) -> bool:
        """Tell whether the function changes by far more than rounding, however short the step."""
        changes = (self.unsteady * self.h)[-3:]
        rounding = (self.rounding * self.h)[-1]
        return bool(changes[-1] > max(1e-9, 1e6 * rounding, changes[0] / 2, 1e-9 * self.steepness))

    def is_a_step_function(self) -> bool:
        """Tell whether the function's least change is too great for rounding, even float32's."""
        moving = np.flatnonzero(~self.flat & np.isfinite(self.error))[-1:]
        return bool((self.change > 1e-9 + 1e10 * self.rounding * self.h)[moving].any())

    def precise(self, scale: float = 0.0) -> Slope | None:
        """Return the finest estimate that is known to six digits: of its own, or of this scale."""
        rows = np.flatnonzero(self.error < RELATIVE * np.fmax(np.abs(self.value), scale))
        if not len(rows):
            return None
        return self.slope(rows[-1], self.error[rows[-1]])

    def noise(self) -> float:
        """Return the function's noise: its unsteadiness at the finest steps that move it at all."""
        moving = np.flatnonzero(~self.flat & np.isfinite(self.error))
        changes = (self.unsteady * self.h)[moving[-3:]]
        # Changes that fade come from curvature, and not from noise.
        fading = len(changes) == 3 and (changes[:-1] > 10 * changes[1:]).all()
        return float(changes[-1] if fading else changes.max(initial=0.0))

    def best_row(self, error: Floats) -> int:
        """Return the row of least error. A coarse one counts only if every finer one agrees."""
        apart = np.abs(self.value[:, None] - self.value) > SAFETY * (error[:, None] + error)
        return int(np.where(np.triu(apart).any(axis=1), np.inf, error).argmin())

    def best(self) -> Slope:
        """Return the best estimate of a slope that is zero, or too small to know to six digits."""
        noise = self.noise()
        error: Floats = self.error + noise / self.h
        if not np.isfinite(error).any():
            return Slope(0.0, math.inf, EDGE)
        row = self.best_row(error)
        negligible = 1e-12 * self.steepness
        # A kink keeps its size down to the finest steps that can show it. Curvature fades.
        finest = self.kink[self.kink > 10 * (self.rounding + noise / self.h)][-2:]
        lasts = len(finest) == 2 and finest.max() < min(2 * finest.min(), 3 * error[row])
        if lasts and error[row] > 1e-5 * self.steepness:
            return self.slope(row, error[row], KINK)
        known = error[row] <= max(1e-4 * abs(self.value[row]), RELATIVE * self.steepness)
        return self.slope(row, error[row] + negligible, None if known else NOISE)

    def slope(self, row: int, error: float, doubt: str | None = None) -> Slope:
        margin = SAFETY * error + self.conditioning[row]
        return Slope(float(self.value[row]), float(margin), doubt)


def _full_table(respond: Callable[[float], Response], top: float) -> _DifferenceTable:
    """Return a table whose steps run from `top` down to the finest on the grid."""
    span = top / (2 * GRID)
    rows = min(math.ceil(math.log(span, RATIO)), 48)
    return _DifferenceTable(respond, top, rows, span ** (1 / (rows - 1)))


def _slope_from(table: _DifferenceTable, claim: float) -> Slope:
    """Read the slope from a full table, allowing for jumps and for flat stretches."""
    if table.jumps():
        return Slope(0.0, math.inf, KINK)
    slope = table.precise() or table.best()
    long_flat = table.flat[table.h < 1e-3].all()  # longer than any cancellation explains
    seen = (slope.doubt is None and not long_flat) or slope.tolerance < abs(slope.value) / 2
    if (seen and (claim or not table.is_a_step_function())) or not table.flat[-3:].all():
        return slope
    # The function stands still nearby, and no longer step shows a slope that rounding has hidden.
    row = int(np.flatnonzero(~table.flat).max(initial=-1)) + 1
    hidden = SAFETY * max(table.rounding[row], EPSILON / table.h[row])
    if slope.doubt == KINK and hidden > slope.tolerance / 100:
        return slope
    return Slope(0.0, float(hidden), None if claim == 0 and row else NOISE)


def _on_grid(step: float) -> float:
    return round(step / GRID) * GRID


def _unit(size: float) -> float:
    """Return the step that moves the input by its size, or by 1 if that is more."""
    return min(max(1.0, 1 / size), 1e30)
