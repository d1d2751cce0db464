"""Find whether a function's values can be trusted, and to how many digits."""

from typing import NamedTuple

import numpy as np
import torch

from ..support.tensors import Floats
from .autodiff import backward
from .subject import RANDOM, Subject, Values
from .tensors import AS_GIVEN, DOUBLE, EPSILON, EPSILON32, epsilon, flat, length, shaped

NO_OUTPUT = "returns no floating-point numbers, so it has no gradient. Return a tensor."
NOT_FINITE = "is NaN or infinite here. Check at another point."
IS_RANDOM = (
    "is random, or changes from call to call, as dropout does. Set each dropout "
    "probability to 0, or set the seed inside the function."
)
TOO_COARSE = (
    "computes in 16 bits or fewer, which is too coarse for numerical differences. "
    "Give a plain implementation as reference=."
)


class InconclusiveError(Exception):
    """Numbers cannot decide anything about this function, for the reason given."""


class _Float32Noise(NamedTuple):
    """This describes a function that has float32's digits, and not float64's."""

    in_gradients: dict[int, Floats]  # how far autograd's stray by their own rounding
    steepness: float  # how much the outputs change when all the inputs change by their size


class Noise(NamedTuple):
    level: Floats  # how far each output strays, beside the rounding of its own value
    coarse: _Float32Noise | None = None


def noise_of(subject: Subject) -> Noise:
    """Estimate the noise in the outputs, or raise if it leaves nothing to check.

    float32 may be at work where no cast is seen: in NumPy, or in a compiled kernel.
    """
    centre = subject.centre[~subject.marked]
    if np.isnan(centre).any() or (len(centre) and np.isinf(centre).all()):
        raise InconclusiveError(NOT_FINITE)
    spread = require_repeatable(subject)
    observed = subject.sandbox.observed
    line = _Line(subject)
    near = line.changes(2.0**-20, 3)
    values = (subject.centre + near)[:, ~subject.ignored]
    in_32_bits = _fit_in(values, torch.float32)
    in_16_bits = in_32_bits and (_fit_in(values, torch.bfloat16) or _fit_in(values, torch.float16))
    hidden = in_16_bits and values.any() and observed.custom and subject.epsilon > EPSILON32
    if hidden or subject.sandbox.width == AS_GIVEN:
        raise InconclusiveError(TOO_COARSE)
    if subject.sandbox.width != DOUBLE or (in_32_bits and not in_16_bits):
        return Noise(spread + line.roughness(2.0**-16), line.float32_noise())

    # Rounding is as rough over long steps as over short ones. Curves and kinks are rougher. A
    # logarithm's pole is as rough at every scale, so the short steps start away from the point.
    floor = 1e3 * EPSILON * max(1.0, length(subject.sizes))
    if length(near[2] - 3 * near[1] + 3 * near[0]) > floor:
        short = line.roughness(2.0**-20, start=2.0**-14)
        long = line.roughness(2.0**-16)
        travel = length(line.changes(2.0**-10, 1)[0])
        if floor < length(long) < min(4 * length(short), travel / 300):
            return Noise(spread + long, line.float32_noise())
    return Noise(spread)


def require_repeatable(subject: Subject) -> Floats:
    """Return how much the outputs vary between calls, or raise if that is more than rounding.

    They may vary a little where sums are taken in any order.
    """
    if not subject.outputs:
        raise InconclusiveError(NO_OUTPUT)
    state = subject.sandbox.torch_random_state()
    spread: Floats = np.maximum(np.abs(subject.change({})), np.abs(subject.change({})))
    if state != subject.sandbox.torch_random_state():
        raise InconclusiveError(IS_RANDOM)
    if spread.any() and not spread.max() <= _most_by_rounding(subject):
        raise InconclusiveError(IS_RANDOM)
    return spread


def _most_by_rounding(subject: Subject) -> float:
    """Bound the rounding of the outputs, or of the inputs if they nearly cancel in the outputs."""
    own = max(epsilon(part.dtype) for part in subject.outputs)
    point = np.abs(np.concatenate([subject.point(index) for index in subject.inputs.checked]))
    by_inputs = 256 * min(own, EPSILON32) * point[np.isfinite(point)].max(initial=0.0)
    return float(max(256 * EPSILON32, 4 * own) * subject.sizes.max() + by_inputs)


class _Line:
    """This is a line from the point towards zero, on which few functions' domains end."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.moves = {}
        rng = np.random.default_rng(1)
        for index in subject.inputs.checked:
            x = np.nan_to_num(subject.point(index), posinf=0.0, neginf=0.0)
            move = (-x if x.any() else x + 1) * rng.uniform(0.5, 1, len(x))
            self.moves[index] = shaped(move, subject.variables[index].values)

    def moved(self, distance: float) -> Values:
        variables = self.subject.variables
        return {i: variables[i].values.add(move, alpha=distance) for i, move in self.moves.items()}

    def changes(self, spacing: float, steps: int, start: float = 0.0) -> Floats:
        distances = (start + k * spacing for k in range(1, steps + 1))
        return np.array([self.subject.change(self.moved(distance)) for distance in distances])

    def float32_noise(self) -> _Float32Noise:
        weights = self.subject.weights[RANDOM]
        ranges = {}
        points = filter(self.subject.is_defined_at, (self.moved(k * 2.0**-20) for k in range(4)))
        passes = [backward(self.subject, weights, point) for point in points]
        for index in self.moves:
            gradients = (each.gradients[index] for each in passes)
            found = [flat(g) for g in gradients if isinstance(g, torch.Tensor)]
            ranges[index] = np.nan_to_num(np.ptp(found or [self.subject.point(index) * 0], axis=0))
        far = np.nan_to_num(weights * self.changes(0.5, 1)[0], posinf=0.0, neginf=0.0)
        return _Float32Noise(ranges, 2 * length(far))

    def roughness(self, spacing: float, start: float = 0.0) -> Floats:
        """Estimate each output's noise by third differences. Their median passes over a kink."""
        third = np.abs(np.diff(self.changes(spacing, 9, start), 3, axis=0))
        return np.asarray(np.nan_to_num(np.median(third, axis=0), posinf=0.0) / 3)


def _fit_in(values: Floats, dtype: torch.dtype) -> bool:
    """Tell whether a sample of the values is exactly representable in this type."""
    some = torch.from_numpy(values[:, :: 1 + values.shape[1] // 1000])
    return torch.equal(some, some.to(dtype).double())
