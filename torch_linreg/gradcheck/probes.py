"""Put a claimed gradient to the test: element by element, or in blocks if there are many."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .slopes import EPSILON, Response, Slope, measure
from .subject import Subject

BLOCKS = 48


@dataclass(frozen=True)
class Probe:
    """The numerical slope along one direction through some elements of an input."""

    elements: Tensor  # flat indices
    direction: Tensor
    slope: Slope

    def claim(self, gradient: Tensor) -> float:
        return float(gradient.flatten()[self.elements] @ self.direction)

    def refutes(self, gradient: Tensor) -> bool:
        return not self.slope.allows(self.claim(gradient))


class Prober:
    """Probes Σ weights·fn(inputs) by one input. Its own arithmetic is on the CPU."""

    def __init__(
        self, subject: Subject, index: int, weights: Tensor, generator: torch.Generator
    ) -> None:
        self.subject, self.index, self.weights, self.generator = subject, index, weights, generator
        self.input: Tensor = subject.point[index]
        self.sizes = self.input.flatten().abs().cpu().nan_to_num(posinf=0.0)
        self.centre = subject.value()

    def cover(self, gradient: Tensor, one_by_one: int) -> list[Probe]:
        """Probes that take in every element. A block holds elements of like size."""
        if len(self.sizes) <= one_by_one:
            return [self.probe(at, gradient) for at in torch.arange(len(self.sizes))[:, None]]
        return [self.probe(block, gradient) for block in self.sizes.argsort().tensor_split(BLOCKS)]

    def probe(self, elements: Tensor, gradient: Tensor) -> Probe:
        size = math.ldexp(1.0, math.frexp(float(self.sizes[elements].max()))[1])
        # Random signs and lengths, so that errors cannot cancel; ten bits, so that steps are exact.
        lengths = torch.randint(512, 1024, (len(elements),), generator=self.generator, device="cpu")
        signs = torch.randint(2, (len(elements),), generator=self.generator, device="cpu") * 2 - 1
        direction = (signs * lengths).double() * (size / 1024)
        move = torch.zeros_like(self.sizes).index_put_((elements,), direction)
        move = move.view(self.input.shape).to(self.input.device)
        claim = float(gradient.flatten()[elements] @ direction)
        return Probe(elements, direction, measure(lambda h: self._respond(h * move), size, claim))

    def culprit(self, probe: Probe, gradient: Tensor) -> Probe:
        """Halve a refuting block down to one element, or as far as the halves still refute."""
        while len(probe.elements) > 1:
            halves = (self.probe(half, gradient) for half in probe.elements.tensor_split(2))
            half = next((half for half in halves if half.refutes(gradient)), None)
            if half is None:
                break
            probe = half
        return probe

    def _respond(self, move: Tensor) -> Response:
        try:
            ahead, behind = (self.subject.value({self.index: step}) for step in (move, -move))
        except (RuntimeError, ValueError, ArithmeticError, IndexError, AssertionError):
            return Response(math.nan, math.nan, math.nan)  # the step left the function's domain
        if not ahead.shape == behind.shape == self.centre.shape:
            return Response(math.nan, math.nan, math.nan)
        # Outputs are subtracted before they are summed, so that the sum adds no rounding.
        rounding = EPSILON * (self.weights * torch.maximum(ahead.abs(), behind.abs())).norm()
        changes = torch.stack([ahead, behind]).sub_(self.centre) @ self.weights
        return Response(float(changes[0]), float(changes[1]), float(rounding))
