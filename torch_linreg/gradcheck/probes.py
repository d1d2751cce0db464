"""Measure slopes along lines through some elements of one input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..support.devices import autograd_on
from ..support.tensors import Floats
from .noise import Noise, noise_of
from .slopes import SAFETY, Response, Slope, measure, measure_coarsely
from .subject import SUMMED, Function, Inputs, Subject, opened
from .variables import DOUBLE, EPSILON, EPSILON32, length, shaped

Elements: TypeAlias = NDArray[np.intp]  # positions among an input's flat numbers


class Claim(NamedTuple):
    """What is claimed for the slope of one weighted sum of the outputs."""

    row: int  # of the subject's weights
    terms: Callable[[Elements, Floats], Floats]  # to be added, along a direction through elements
    rounding: Floats  # how far it may be off in each element, though it is right


@dataclass(frozen=True)
class Probe:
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
    """Remembers each response, so that a second claim costs few further calls."""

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

    def claim(self, gradient: Floats, row: int) -> Claim:
        if coarse := self.noise.coarse:
            rounding = coarse.in_gradients[self.index]
        else:  # a faint element may be what is left when large terms cancel
            large, weighty = (np.abs(x).max(initial=0.0) for x in (gradient, gradient * self.sizes))
            rounding = 100 * EPSILON * np.fmin(large, weighty / self.sizes)
        return Claim(row, lambda elements, direction: gradient[elements] * direction, rounding)

    def probe(self, claim: Claim, elements: Elements, bits: int = 10, leeway: float = 1) -> Probe:
        """Each element moves by its own size. Lengths of few bits make even tiny steps exact."""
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
        return Probe(elements, direction, terms, replace(slope, margin=margin))

    def measured(self, elements: Elements, row: int) -> Probe:
        """With nothing claimed."""
        return self.probe(self.claim(np.zeros_like(self.sizes), row), elements)

    @property
    def values(self) -> Tensor:
        return self.subject.variables[self.index].values

    def spread(self, elements: Elements, direction: Floats) -> Floats:
        """The direction over the whole input."""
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


@autograd_on()
@np.errstate(all="ignore")
def numerical_gradients(fn: Function, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Of a float64 function's sum, element by element, to be shown. NaN where it is in doubt."""
    found = []
    with opened(fn, Inputs(tensors), [], DOUBLE) as subject:
        noise = noise_of(subject)
        for index, x in enumerate(tensors):
            prober = Prober(subject, index, noise)
            probes = (prober.measured(at, SUMMED) for at in np.arange(x.numel())[:, None])
            slopes = [np.nan if p.slope.doubt else p.slope.value / p.direction[0] for p in probes]
            found.append(shaped(np.array(slopes), x))
    return found
