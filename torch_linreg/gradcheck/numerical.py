"""Check a claimed gradient by numerical differences: all at once, and in parts if that fails.

A probe compares the claim with the measured slope along one random line through some elements of an
input. One line through all of them confirms most right gradients. Lines through blocks, and then
through single elements, show where a wrong one is wrong.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..support.devices import autograd_on
from ..support.tensors import Floats
from .autodiff import jvp
from .finite_differences import SAFETY, Response, Slope, measure, measure_coarsely
from .noise import Noise, noise_of
from .report import MAX_LISTED, NONFINITE, Element, Verdict, by_share, one_factor
from .subject import RANDOM, SUMMED, Function, Inputs, Subject, open_subject
from .tensors import DOUBLE, EPSILON, EPSILON32, dot, length, shaped

Elements: TypeAlias = NDArray[np.intp]  # positions among an input's flat numbers

ONE_BY_ONE = 64  # an input with more elements than this is taken in blocks
BLOCKS = 48
COARSE_BLOCKS = 16  # in float32, where a larger block stands out better from the rounding
SAMPLED = 40  # elements of a large input, to tell whether most are wrong or few
ENOUGH = 12  # probes, if nearly all refute the claim
ROUGH = (
    "computes in float32, and is too rough there for numerical differences. Check a smaller "
    "part of it, or give check_gradients a plain implementation as reference=."
)


# Slopes along lines through some elements of one input


class _Claim(NamedTuple):
    """This is what is claimed for the slope of one weighted sum of the outputs."""

    row: int  # of the subject's weights
    terms: Callable[[Elements, Floats], Floats]  # to be added, along a direction through elements
    rounding: Floats  # how far it may be off in each element, though it is right


@dataclass(frozen=True)
class _Probe:
    """A probe has the claimed terms and the measured slope along one line."""

    elements: Elements
    direction: Floats
    terms: Floats
    slope: Slope

    @property
    def claim(self) -> float:
        return float(self.terms.sum())

    @property
    def refutes(self) -> bool:
        return not self.slope.allows(self.claim)


class Prober:
    """A prober remembers each response, so that a second claim costs few further calls."""

    def __init__(self, subject: Subject, index: int, noise: Noise) -> None:
        self.subject = subject
        self.index = index
        self.noise = noise
        self.sizes = np.abs(subject.point(index))
        self.sizes[~np.isfinite(self.sizes)] = 0.0
        # Random signs and lengths, so that errors cannot cancel.
        lengths = np.random.default_rng(index).uniform(-0.5, 0.5, len(self.sizes))
        self.lengths = lengths + np.copysign(0.5, lengths)
        self.responses: dict[tuple[bytes, int], dict[float, list[Response]]] = {}

    def claim(self, gradient: Floats, row: int) -> _Claim:
        if self.noise.coarse:
            rounding = self.noise.coarse.in_gradients[self.index]
        else:  # a small element may be what is left when large terms cancel
            largest = np.abs(gradient).max(initial=0.0)
            largest_term = np.abs(gradient * self.sizes).max(initial=0.0)
            rounding = 100 * EPSILON * np.fmin(largest, largest_term / self.sizes)
        return _Claim(row, lambda elements, direction: gradient[elements] * direction, rounding)

    def probe(self, claim: _Claim, elements: Elements, bits: int = 10, leeway: float = 1) -> _Probe:
        """Measure the slope along a line on which each element moves by its own size.

        Lengths of few bits make even tiny steps exact.
        """
        sizes = self.sizes[elements]
        sizes = np.ldexp(1.0, np.frexp(np.maximum(sizes, sizes.max() / 1024))[1])
        direction = np.round(self.lengths[elements] * 2**bits) / 2**bits * sizes
        known = self.responses.setdefault((elements.tobytes(), bits), {})
        move = cache(lambda: shaped(self.spread(elements, direction), self.values))

        def respond(step: float) -> Response:
            if step not in known:
                known[step] = self._respond(move(), step)
            return known[step][claim.row]

        terms = claim.terms(elements, direction)
        size = float(sizes.max())
        if self.noise.coarse:
            slope = measure_coarsely(respond, size)
        else:
            slope = measure(respond, size, float(terms.sum()), leeway * length(terms))
        margin = slope.margin + SAFETY * length(claim.rounding[elements] * direction)
        return _Probe(elements, direction, terms, replace(slope, margin=margin))

    def measured(self, elements: Elements, row: int) -> _Probe:
        """Measure a slope with nothing claimed."""
        return self.probe(self.claim(np.zeros_like(self.sizes), row), elements)

    @property
    def values(self) -> Tensor:
        return self.subject.variables[self.index].values

    def spread(self, elements: Elements, direction: Floats) -> Floats:
        """Return the direction over the whole input, with zeros at the other elements."""
        whole = np.zeros_like(self.sizes)
        whole[elements] = direction
        return whole

    def _respond(self, move: Tensor, step: float) -> list[Response]:
        subject = self.subject
        steps = (step, -step)
        changes = np.array(
            [subject.change({self.index: self.values.add(move, alpha=h)}) for h in steps]
        )
        epsilon = EPSILON32 if self.noise.coarse else EPSILON
        rounding = epsilon * (subject.sizes + np.abs(changes).max(axis=0)) + 2 * self.noise.level
        sums = np.einsum("wn,sn->ws", subject.weights, changes).tolist()
        roundings = (length(weights * rounding) for weights in subject.weights)
        return [
            Response(up, down, total) for (up, down), total in zip(sums, roundings, strict=True)
        ]


# The verdict on a claim


class NumericalOracle:
    """This oracle takes the true derivatives by one input from numerical differences."""

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.subject = prober.subject
        self.everything = np.arange(len(prober.sizes))

    def gradient(self, claimed: Floats, row: int) -> Verdict:
        return self._verdict(self.prober.claim(claimed, row), claimed)

    def jvp(self) -> Verdict:
        def terms(elements: Elements, direction: Floats) -> Floats:
            tangent = jvp(self.subject, self.prober.index, self.prober.spread(elements, direction))
            return np.atleast_1d(dot(self.subject.weights[RANDOM], tangent))

        whole = np.broadcast_to(terms(self.everything, self.prober.lengths), self.everything.shape)
        return self._verdict(self.prober.claim(whole, RANDOM)._replace(terms=terms), whole)

    def _verdict(self, claim: _Claim, claimed: Floats) -> Verdict:
        probe = partial(self.prober.probe, claim)
        if not np.isfinite(claimed).all():
            return self._not_finite(claimed, claim.row)
        if not len(claimed):
            return Verdict()
        jointly = partial(probe, bits=30)  # so many bits that no two errors cancel, even by chance
        whole = jointly(self.everything)
        if not self.prober.noise.coarse and _confirms(whole, partial(jointly, leeway=20)):
            return Verdict()

        probes = _until_enough(map(probe, self._parts()))
        if not any(part.refutes for part in probes):
            return Verdict(doubt=self._doubt(probes))
        adds_to_them = whole.slope.doubt is None and len(claimed) > 1
        claims, true, tolerance = _table([whole, *probes] if adds_to_them else probes)
        named = one_factor(claims, true, tolerance, self.subject)
        return named or self._by_elements(probes, probe)

    def _parts(self) -> list[Elements]:
        """Split all the elements into blocks of like size, in a random order."""
        n = len(self.everything)
        count = n if n <= ONE_BY_ONE else BLOCKS
        if self.prober.noise.coarse:
            count = min(count, COARSE_BLOCKS)
        parts = np.array_split(self.prober.sizes.argsort(), count)
        return [parts[k] for k in np.random.default_rng(0).permutation(len(parts))]

    def _doubt(self, probes: list[_Probe]) -> str | None:
        """Return the reason, if any, why probes that refute nothing do not confirm the claim."""
        doubt = next((part.slope.doubt for part in probes if part.slope.doubt), None)
        coarse = self.prober.noise.coarse
        if doubt or not coarse:
            return doubt
        claim, slope, tolerance = np.abs(_table(probes)).mean(axis=1)
        known = tolerance <= max(slope / 10, 1e-3 * coarse.steepness)
        return None if known or not (claim or slope) else ROUGH

    def _by_elements(self, probes: list[_Probe], probe: Callable[[Elements], _Probe]) -> Verdict:
        """Find the share of the elements that are wrong, and list a few."""
        n = len(self.everything)
        sample = probes
        in_blocks = any(len(part.elements) > 1 for part in probes)
        if in_blocks and _share(probes) >= 1 / 4:  # a block is wrong if any element is
            chosen = np.random.default_rng(0).choice(n, min(n, SAMPLED), replace=False)
            sample = _until_enough(map(probe, chosen[:, None]))
        wrong = [part for part in sample if part.refutes] or [p for p in probes if p.refutes]
        wrong.sort(key=lambda part: (len(part.elements), part.elements[0]))
        limit = MAX_LISTED if len(wrong[0].elements) == 1 else 3
        narrowed = [_bisect(part, probe) for part in wrong[:limit]]
        return by_share(_share(sample), self._listed(narrowed))

    def _not_finite(self, claimed: Floats, row: int) -> Verdict:
        """Call NaN or infinity a mistake only where the function is smooth."""
        broken = np.flatnonzero(~np.isfinite(claimed))[:MAX_LISTED, None]
        probes = [self.prober.measured(at, row) for at in broken]
        smooth = [
            replace(p, terms=claimed[p.elements] * p.direction) for p in probes if not p.slope.doubt
        ]
        if np.isposinf(self.subject.centre).any():
            return Verdict(doubt="overflows here. Check at another point.", finite=False)
        if not smooth:
            return Verdict(doubt=probes[0].slope.doubt, finite=False)
        return Verdict("nonfinite", NONFINITE, elements=self._listed(smooth), finite=False)

    def _listed(self, probes: list[_Probe]) -> list[Element]:
        index = self.subject.variables[self.prober.index].index
        units = [(p, float(p.direction[0])) for p in probes if len(p.elements) == 1]
        return [
            Element(index(p.elements[0]), p.claim / unit, p.slope.value / unit) for p, unit in units
        ]


def _confirms(found: _Probe, probe: Callable[[Elements], _Probe]) -> bool:
    """Tell whether one line confirms the claim, and others do through terms too small for it."""
    slope = found.slope
    sizes = np.abs(found.terms)
    scale = length(found.terms)
    if slope.doubt or abs(found.claim - slope.value) > slope.margin + 1e-9 * scale:
        return False
    small = sizes < 1e4 * slope.margin / max(1.0, math.sqrt(len(sizes) / ONE_BY_ONE))
    groups = [small] if small.any() else []
    if small.all():  # a tiny term may be spoiling the line for the larger ones
        tiny = sizes < sizes.max() / 30
        groups = [tiny, ~tiny] if tiny.any() and scale > 1e3 * slope.margin else []
    return all(_confirms(probe(found.elements[group]), probe) for group in groups)


def _until_enough(probes: Iterable[_Probe]) -> list[_Probe]:
    """Take all the probes, or only the first few if nearly all of those refute the claim."""
    taken = []
    for probe in probes:
        taken.append(probe)
        if len(taken) == ENOUGH and _share(taken) > 3 / 4:
            break
    return taken


def _table(probes: list[_Probe]) -> Floats:
    """Return the claims, the slopes and their tolerances, as three rows."""
    return np.array([(p.claim, p.slope.value, p.slope.tolerance) for p in probes]).T


def _share(probes: list[_Probe]) -> float:
    return sum(probe.refutes for probe in probes) / len(probes)


def _bisect(found: _Probe, probe: Callable[[Elements], _Probe]) -> _Probe:
    """Halve a refuting block down to one element, or as far as the halves still refute."""
    while len(found.elements) > 1:
        halves = map(probe, np.array_split(found.elements, 2))
        half = next((half for half in halves if half.refutes), None)
        if half is None:
            break
        found = half
    return found


# Gradients to be shown


@autograd_on()
@np.errstate(all="ignore")
def numerical_gradients(fn: Function, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradients of a float64 function's sum, with NaN where they are in doubt."""
    found = []
    with open_subject(fn, Inputs(tensors), [], DOUBLE) as subject:
        noise = noise_of(subject)
        for index, x in enumerate(tensors):
            prober = Prober(subject, index, noise)
            probes = (prober.measured(at, SUMMED) for at in np.arange(x.numel())[:, None])
            slopes = [np.nan if p.slope.doubt else p.slope.value / p.direction[0] for p in probes]
            found.append(shaped(np.array(slopes), x))
    return found
