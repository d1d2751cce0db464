"""Judge a kernel, in its own type, by a plain implementation that runs in float64.

Two things say how far a right kernel may be from that: the error of the plain implementation in
the kernel's type, and the effect on its exact results of rounding the inputs once more.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..support.tensors import Floats, within_reach_of_float64
from .diagnosis import MAX_LISTED, Element, Verdict, by_share, one_factor
from .passes import backward, jvp
from .subject import RANDOM, Function, Inputs, Subject, Values, opened
from .variables import AS_GIVEN, DOUBLE, EPSILON32, dot, epsilon, flat, length, place, shaped

LARGEST, MEAN = 6.0, 2.0  # how many times the expected error a kernel may have
DRAWS = 3
NOT_FINITE = (
    "It is NaN or infinite where the reference is not, or the reverse: does a step overflow in "
    "this type, or divide by zero?"
)
NO_TRUTH = "has a reference that gives NaN here, even in float64. Check at another point."
LOST = (
    "has a reference that loses nearly all its digits in this type, which leaves no tolerance to "
    "judge by. Have the reference compute in float32, or check at another point."
)

# ("output", its number), ("jvp", an input's index), or (a row of weights, an input's index)
Readings: TypeAlias = dict[tuple[str | int, int], Floats]
Index: TypeAlias = Callable[[int], tuple[int, ...]]  # of a position among the flat numbers


@dataclass(frozen=True)
class Yardstick:
    """The true numbers of one tensor, and the error to expect in each."""

    true: Floats
    epsilon: float
    sensitivity: Floats  # to the rounding of the inputs
    own_error: Floats  # the reference's, beyond the rounding of its result

    def verdict(self, claimed: Floats, subject: Subject, index: Index) -> Verdict:
        def listed(positions: NDArray[np.intp]) -> list[Element]:
            chosen = positions[:MAX_LISTED]
            return [Element(index(k), float(claimed[k]), float(self.true[k])) for k in chosen]

        if np.isnan(self.true).any():
            return Verdict(doubt=NO_TRUTH)
        finite = np.isfinite(self.true) & np.isfinite(claimed)
        if len(broken := np.flatnonzero(~finite & (claimed != self.true))):
            return Verdict("nonfinite", NOT_FINITE, elements=listed(broken), finite=False)
        found, true = np.where(finite, claimed, 0.0), np.where(finite, self.true, 0.0)
        rounding, expected = self.epsilon * np.abs(true), self.sensitivity + self.own_error
        if _is_within(found, true, rounding, self.sensitivity):
            return Verdict()
        if _is_within(found, true, rounding, expected):
            lost = 1e-6 * expected.sum() < np.abs(true).sum() < 8 * expected.sum()
            return Verdict(doubt=LOST if lost else None)

        tolerance = 2 * rounding + LARGEST * expected.max()
        if named := one_factor(found, true, tolerance, subject, len(true)):
            return named
        excess = np.abs(found - true) - rounding
        share = np.mean(excess > expected + expected.mean())
        return by_share(float(share), listed(np.argsort(-excess)))


def _is_within(found: Floats, true: Floats, rounding: Floats, expected: Floats) -> bool:
    """By the largest error, by the mean error, and by the bias, in which rounding cancels."""
    error = found - true
    if not error.any():
        return True
    beyond = np.abs(error) - rounding / 2
    by_chance = 4 * length((rounding / 2 + expected) * true)
    return bool(
        (beyond - 1.5 * rounding).max() <= LARGEST * expected.max()
        and np.maximum(beyond, 0.0).sum()
        <= MEAN * expected.sum() + 4 * length(rounding / 2 + expected)
        and abs(dot(error, true)) <= dot(rounding, np.abs(true)) + by_chance
    )


class Reference:
    """The yardsticks for a kernel's outputs and derivatives."""

    def __init__(self, kernel: Subject, plain: Function, rows: list[int], forward: bool) -> None:
        self.kernel, self.rows, self.rng = kernel, rows, np.random.default_rng(2)
        checked = {i: kernel.variables[i].values for i in kernel.inputs.checked}
        self.directions = {i: self._direction(x) for i, x in checked.items() if forward}
        self.tensors = [*checked.values(), *kernel.outputs]
        self.epsilon = max(EPSILON32, *(epsilon(x.dtype) for x in self.tensors))
        self.kernel_outputs = kernel.per_output(kernel.value({}))  # unwatched, and so compiled
        inputs, modules = kernel.inputs, kernel.sandbox.modules
        reachable = {i: within_reach_of_float64(x) for i, x in inputs.tensors.items()}
        with opened(plain, Inputs(inputs.with_tensors(reachable)), modules, DOUBLE) as exact:
            _require_same_outputs(kernel, exact)
            true = self._read(exact, jitter=0.0)
            jittered = [self._read(exact, self.epsilon) for _ in range(DRAWS)]
        own = true
        # Not every operation exists in every type.
        with (
            suppress(RuntimeError, TypeError, ValueError),
            opened(plain, inputs, modules, AS_GIVEN) as narrow,
        ):
            own = self._read(narrow, jitter=0.0)

        self.yardsticks = {
            key: self._yardstick(
                numbers, own[key], [other[key] for other in jittered], self._floor(key, true)
            )
            for key, numbers in true.items()
        }

    def _yardstick(
        self, true: Floats, own: Floats, jittered: list[Floats], floor: float
    ) -> Yardstick:
        # A kernel may add its terms one by one, in float32, where torch adds them in pairs.
        terms = max(max(1, *x.shape, x.numel() / max(1, len(true))) for x in self.tensors)
        epsilon = max(self.epsilon, EPSILON32 * math.sqrt(terms) / 2)
        moves = np.sqrt(np.mean([_gap(other, true) ** 2 for other in jittered], axis=0))
        own_error = np.fmax(np.abs(_gap(own, true)) - epsilon / 2 * np.abs(true), 0.0)
        return Yardstick(true, epsilon, moves * epsilon / self.epsilon, own_error + floor)

    def _floor(self, key: tuple[str | int, int], true: Readings) -> float:
        """Terms that cancel exactly in the reference, as in one row of attention, may not here.

        That leaves a few errors in proportion to the other gradients, not to this one.
        """
        row, index = key
        if isinstance(row, str):
            return 0.0
        sizes = {i: _typical(self.kernel.point(i)) for i in self.kernel.inputs.checked}
        overall = max(_typical(true[row, i]) * size for i, size in sizes.items())
        share = max(EPSILON32, self.epsilon * min(1.0, 8 / max(1, len(true[key]))))
        return share * overall / (sizes[index] or 1.0)

    def _direction(self, like: Tensor) -> Floats:
        return flat(shaped(self.rng.normal(size=len(flat(like))), like))

    def _read(self, subject: Subject, jitter: float) -> Readings:
        def shaken(numbers: Floats) -> Floats:  # towards zero, to stay in the function's domain
            return numbers * (1 - jitter / 2 * self.rng.random(len(numbers)))

        moved: Values = {
            i: shaped(shaken(subject.point(i)), subject.variables[i].values).requires_grad_()
            for i in subject.inputs.checked
        }
        if jitter and not subject.is_defined_at(moved):
            moved = {}
        outputs = subject.per_output(subject.value(moved))
        readings: Readings = {("output", k): part for k, part in enumerate(outputs)}
        for row in self.rows:
            found = backward(subject, shaken(self.kernel.weights[row]), moved).gradients
            for index, gradient in found.items():
                if isinstance(gradient, Verdict):
                    raise InputError(f"The reference has no usable gradient. {gradient.cause}")
                readings[row, index] = flat(gradient)
        for index, direction in self.directions.items():
            tangent = jvp(subject, index, shaken(direction), moved)
            readings["jvp", index] = np.where(self.kernel.ignored, 0.0, tangent)
        return readings

    def on_output(self, number: int) -> Verdict:
        output, found = self.kernel.outputs[number], self.kernel_outputs[number]
        yardstick = self.yardsticks["output", number]
        verdict = yardstick.verdict(found, self.kernel, partial(place, tensor=output))
        cause = verdict.cause.replace("the true gradient", "the reference's")
        if verdict.kind == "missing":
            cause = "It is zero, where the reference's is not: does the kernel write its result?"
        return replace(verdict, cause=cause)


class ReferenceJudge:
    def __init__(self, reference: Reference, index: int) -> None:
        self.reference, self.kernel, self.index = reference, reference.kernel, index

    def gradient(self, claimed: Floats, row: int) -> Verdict:
        yardstick = self.reference.yardsticks[row, self.index]
        verdict = yardstick.verdict(claimed, self.kernel, self.kernel.variables[self.index].index)
        weights = self.kernel.weights[row]
        if len(weights) > 1 or row != RANDOM:
            return verdict
        elements = [
            Element(e.index, e.claimed / weights[0], e.true / weights[0]) for e in verdict.elements
        ]
        return replace(verdict, elements=elements)

    def jvp(self) -> Verdict:
        tangent = jvp(self.kernel, self.index, self.reference.directions[self.index])
        verdict = self.reference.yardsticks["jvp", self.index].verdict(
            tangent, self.kernel, lambda k: (k,)
        )
        return replace(verdict, elements=[])


def _typical(numbers: Floats) -> float:
    return float(np.abs(numbers[np.isfinite(numbers)]).sum()) / max(1, len(numbers))


def _gap(found: Floats, true: Floats) -> Floats:
    return np.nan_to_num(found - true, posinf=0.0, neginf=0.0)


def _require_same_outputs(kernel: Subject, plain: Subject) -> None:
    ours, theirs = ([(tuple(y.shape), y.is_complex()) for y in s.outputs] for s in (kernel, plain))
    if ours != theirs:
        raise InputError(
            f"The function returns tensors of shapes {[shape for shape, _ in ours]}, and the "
            f"reference {[shape for shape, _ in theirs]}. Have them return the same outputs, in "
            "the same order, both real or both complex."
        )
