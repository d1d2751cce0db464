"""Check a kernel, in its own type, against a plain implementation that runs in float64.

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
from ..support.tensors import Floats, on_float64_device
from .autodiff import backward, jvp
from .noise import InconclusiveError, require_repeatable
from .report import GRADIENT, MAX_LISTED, Element, Verdict, by_share, one_factor
from .subject import Function, Inputs, Subject, Values, open_subject
from .tensors import AS_GIVEN, DOUBLE, EPSILON32, count, dot, epsilon, flat, length, place, shaped

Mask: TypeAlias = NDArray[np.bool_]
Index: TypeAlias = Callable[[int], tuple[int, ...]]  # of a position among the flat numbers

# How many times the expected error a kernel may have: in its worst element, and on average.
LARGEST = 6.0
MEAN = 2.0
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


# The error that a narrow type allows in one tensor


@dataclass(frozen=True)
class _ExpectedError:
    """These are the true numbers of one tensor, and the error to expect in each."""

    true: Floats
    epsilon: float
    sensitivity: Floats  # to the rounding of the inputs
    own_error: Floats  # the reference's, beyond the rounding of its result
    floor: float  # what is left where terms cancel
    at_kinks: Mask  # at a kink or a tie, which rounding decides

    def verdict(self, claimed: Floats, subject: Subject, index: Index, truth: str) -> Verdict:
        """Check whether the claimed numbers are as near to the truth as their type allows."""

        def listed(positions: NDArray[np.intp]) -> list[Element]:
            chosen = positions[:MAX_LISTED]
            return [Element(index(k), float(claimed[k]), float(self.true[k])) for k in chosen]

        if np.isnan(self.true).any():
            return Verdict(doubt=NO_TRUTH)
        finite = np.isfinite(self.true) & np.isfinite(claimed)
        broken = np.flatnonzero(~finite & (claimed != self.true))
        if len(broken):
            return Verdict("nonfinite", NOT_FINITE, elements=listed(broken), finite=False)
        compared = finite & ~self.at_kinks
        # Among so many kinks, a few will have gone unnoticed.
        unseen = int(self.at_kinks.sum()) // 50
        if unseen:
            gaps = np.where(compared, np.abs(claimed - self.true), 0.0)
            compared[gaps.argsort()[-unseen:]] = False
        found = np.where(compared, claimed, 0.0)
        true = np.where(compared, self.true, 0.0)
        rounding = self.epsilon * np.abs(true)
        sensitivity = np.where(compared, self.sensitivity, 0.0)
        if _is_within(found, true, rounding, sensitivity):
            return Verdict()

        expected = sensitivity + np.where(compared, self.own_error, 0.0)
        named = one_factor(found, true, 2 * rounding + LARGEST * expected.max(), subject, truth)
        if _is_within(found, true, rounding, expected):
            return Verdict(doubt=LOST if _swamps(expected, true) else None)
        floored = expected + np.where(compared, self.floor, 0.0)
        if _is_within(found, true, rounding, floored):
            if not _swamps(floored, true):
                return Verdict()
            return named or Verdict(doubt=LOST)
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
    """Test the largest error, the total error, and the bias, in which rounding cancels."""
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
    """Tell whether a gross mistake would pass. There can be none in what is truly zero."""
    return bool(1e-6 * expected.sum() < np.abs(true).sum() < 8 * expected.sum())


def _gap(found: Floats, true: Floats) -> Floats:
    return np.abs(np.nan_to_num(found - true, posinf=0.0, neginf=0.0))


def _jumps(found: Floats, true: Floats, epsilon: float) -> Mask:
    """Mark the numbers that differ by far more than rounding to this epsilon smoothly explains."""
    sizes = _gap(true, np.zeros(1))
    typical = length(sizes) / math.sqrt(max(1, int(np.count_nonzero(sizes))))
    share = max(1e-3, 6 * epsilon, min(64 * epsilon, 0.05))
    return _gap(found, true) > share * np.maximum(sizes, typical)


# The true values, and the errors to expect


# ("output", its number), ("jvp", an input's index), or (a row of weights, an input's index)
Key: TypeAlias = tuple[str | int, int]
Results: TypeAlias = dict[Key, Floats]

ROUNDINGS = (-0.5, -0.5, 0.5)  # the most that each draw shrinks or grows an input, in epsilons
SEARCH = (-1.5, 1.5) * 4  # further draws, to find all the kinks if there are any
TINY = 1e-150  # takes a zero off a kink


class Reference:
    """A reference has the true values and expected errors of a kernel's outputs and derivatives."""

    def __init__(self, kernel: Subject, plain: Function, rows: list[int], forward: bool) -> None:
        self.kernel = kernel
        self.rows = rows
        self.rng = np.random.default_rng(2)
        checked = {i: kernel.variables[i].values for i in kernel.inputs.checked}
        self.directions = {i: self._direction(x) for i, x in checked.items() if forward}
        self.tensors = [*checked.values(), *kernel.outputs]
        self.epsilon = max(EPSILON32, *(epsilon(x.dtype) for x in self.tensors))
        self.outputs = kernel.per_output(kernel.value({}))  # not intercepted, and so as compiled

        inputs = kernel.inputs
        modules = kernel.sandbox.modules
        own = {}
        # First, so that whatever it caches has the user's type. That type may lack an operation.
        with suppress(Exception), open_subject(plain, inputs, modules, AS_GIVEN) as narrow:
            own = self._evaluate(narrow)
        reachable = {i: on_float64_device(x) for i, x in inputs.tensors.items()}
        with open_subject(plain, Inputs(inputs.with_tensors(reachable)), modules, DOUBLE) as exact:
            _require_usable_reference(kernel, exact)
            self.true = self._evaluate(exact)
            self.own = self.true | own
            self.rounded = [self._evaluate(exact, reach) for reach in ROUNDINGS]
            self.at_kinks = self._find_kinks(exact)

    def expected_error(self, key: Key) -> _ExpectedError:
        true = self.true[key]
        # A kernel may add its terms one by one, in float32, where torch adds them in pairs.
        terms = max(max(1, *x.shape, x.numel() / max(1, len(true))) for x in self.tensors)
        epsilon = max(self.epsilon, EPSILON32 * math.sqrt(terms) / 2)
        moves = np.sqrt(np.mean([_gap(draw[key], true) ** 2 for draw in self.rounded], axis=0))
        own_error = np.fmax(_gap(self.own[key], true) - epsilon / 2 * np.abs(true), 0.0)
        sensitivity = moves * epsilon / self.epsilon
        return _ExpectedError(
            true, epsilon, sensitivity, own_error, self._floor(key), self.at_kinks[key]
        )

    def on_output(self, number: int) -> Verdict:
        index = partial(place, tensor=self.kernel.outputs[number])
        expected_error = self.expected_error(("output", number))
        verdict = expected_error.verdict(
            self.outputs[number], self.kernel, index, "the reference's"
        )
        unwritten = "It is zero, where the reference's is not: does the kernel write its result?"
        return replace(verdict, cause=unwritten) if verdict.kind == "missing" else verdict

    def _find_kinks(self, exact: Subject) -> dict[Key, Mask]:
        """Mark the numbers that are at a kink or a tie, where rounding decides the result."""
        at_kinks = {
            key: np.any([_jumps(x[key], true, self.epsilon) for x in [self.own, *self.rounded]], 0)
            for key, true in self.true.items()
        }
        if any(mask.any() for mask in at_kinks.values()):
            for reach in SEARCH:
                for key, found in self._evaluate(exact, reach).items():
                    at_kinks[key] |= _jumps(found, self.true[key], 3 * self.epsilon)
        # Where nearly all jump, that is no kink: the type has too few digits for this result.
        for key, mask in at_kinks.items():
            if 4 * mask.sum() >= 3 * self._count_nonzero(key):
                mask[:] = False
        return at_kinks

    def _count_nonzero(self, key: Key) -> int:
        return int(np.any([x[key] != 0 for x in [self.true, *self.rounded]], axis=0).sum())

    def _floor(self, key: Key) -> float:
        """Return the error that may be left in a gradient where its terms cancel.

        Terms that cancel exactly in the reference, as in one row of attention, may not in the
        kernel. That leaves a few errors in proportion to the other gradients, not to this one.
        """
        row, index = key
        if isinstance(row, str):
            return 0.0
        sizes = {i: _typical(self.kernel.point(i)) for i in self.kernel.inputs.checked}
        overall = max(_typical(self.true[row, i]) * size for i, size in sizes.items())
        share = max(EPSILON32, self.epsilon * min(1.0, 8 / max(1, len(self.true[key]))))
        return share * overall / (sizes[index] or 1.0)

    def _direction(self, like: Tensor) -> Floats:
        return flat(shaped(self.rng.normal(size=count(like)), like))

    def _evaluate(self, subject: Subject, reach: float = 0.0) -> Results:
        """Return the outputs and derivatives, with inputs perturbed by up to `reach` epsilons."""

        def perturbed(numbers: Floats) -> Floats:
            return numbers * (1 + reach * self.epsilon * self.rng.random(len(numbers)))

        moved: Values = {}
        if reach:
            for i in subject.inputs.checked:
                numbers = perturbed(subject.point(i)) - reach * TINY
                moved[i] = shaped(numbers, subject.variables[i].values).requires_grad_()
            if not subject.is_defined_at(moved):
                moved = {}
        outputs = subject.per_output(subject.value(moved))
        results: Results = {("output", k): part for k, part in enumerate(outputs)}
        for row in self.rows:
            found = backward(subject, perturbed(self.kernel.weights[row]), moved).gradients
            for index, gradient in found.items():
                if isinstance(gradient, Verdict):
                    raise InputError(f"The reference has no usable gradient. {gradient.cause}")
                results[row, index] = flat(gradient)
        for index, direction in self.directions.items():
            tangent = jvp(subject, index, perturbed(direction), moved)
            results["jvp", index] = np.where(self.kernel.ignored, 0.0, tangent)
        return results


class ReferenceOracle:
    """This oracle takes the true derivatives by one input from a reference."""

    def __init__(self, reference: Reference, index: int) -> None:
        self.reference = reference
        self.kernel = reference.kernel
        self.index = index

    def gradient(self, claimed: Floats, row: int) -> Verdict:
        expected_error = self.reference.expected_error((row, self.index))
        variable = self.kernel.variables[self.index]
        return expected_error.verdict(claimed, self.kernel, variable.index, GRADIENT)

    def jvp(self) -> Verdict:
        tangent = jvp(self.kernel, self.index, self.reference.directions[self.index])
        expected_error = self.reference.expected_error(("jvp", self.index))
        verdict = expected_error.verdict(tangent, self.kernel, lambda _: (), GRADIENT)
        return replace(verdict, elements=[])  # they are the outputs', along no direction of note


def _typical(numbers: Floats) -> float:
    return float(np.abs(numbers[np.isfinite(numbers)]).sum()) / max(1, len(numbers))


def _require_usable_reference(kernel: Subject, plain: Subject) -> None:
    ours = [(tuple(y.shape), y.is_complex()) for y in kernel.outputs]
    theirs = [(tuple(y.shape), y.is_complex()) for y in plain.outputs]
    if ours != theirs:
        raise InputError(
            f"The function returns tensors of shapes {[shape for shape, _ in ours]}, and the "
            f"reference {[shape for shape, _ in theirs]}. Have them return the same outputs, in "
            "the same order, both real or both complex."
        )
    if kernel.has_a_graph and not plain.has_a_graph:
        raise InputError(
            "The reference has no gradient. Write it in torch's operations, without no_grad, "
            "detach or NumPy."
        )
    try:
        require_repeatable(plain)
    except InconclusiveError as cause:
        raise InconclusiveError(f"has a reference that {cause}") from None
