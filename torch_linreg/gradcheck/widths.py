"""Run a function in the widest type in which it is still the same function."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from ..errors import InputError
from ..support.tensors import Floats
from .passes import backward
from .subject import RANDOM, Subject
from .variables import AS_GIVEN, DOUBLE, EPSILON32, SINGLE, flat, length

Result = TypeVar("Result")
Opener: TypeAlias = Callable[[int], AbstractContextManager[Subject]]  # given a width


class FirstLook(NamedTuple):
    """What a function gave in the user's own types, where some are narrower than float64."""

    epsilon: float  # of the coarsest
    custom: bool  # whether code from outside torch ran
    weights: Floats
    outputs: Floats
    gradients: dict[int, Floats]

    @classmethod
    def at(cls, subject: Subject) -> "FirstLook":
        weights, gradients = subject.weights[RANDOM], {}
        with suppress(Exception):  # if it matters, the check itself will raise it
            gradients = _gradients(subject, weights)
        custom = subject.sandbox.notes.custom
        return cls(subject.epsilon, custom, weights, subject.centre, gradients)

    def overflowed(self) -> list[int]:
        """The inputs whose gradient is not finite, unless an output is itself too large."""
        broken = [i for i, gradient in self.gradients.items() if not np.isfinite(gradient).all()]
        return [] if np.isposinf(self.outputs).any() else broken

    def agrees_with(self, wide: Subject) -> bool:
        """A kernel may misread a wider type without complaint, or take another path for it."""
        if not self.custom:
            return True
        gradients = _gradients(wide, self.weights)
        pairs = [(gradients[index], narrow) for index, narrow in self.gradients.items()]
        for found, narrow in [(wide.centre, self.outputs), *pairs]:
            finite = np.isfinite(narrow)
            allowed = min(0.25, 1e4 * self.epsilon) * length(narrow[finite]) + 64 * self.epsilon
            if not length((found - narrow)[finite]) <= allowed:
                return False
        return True


def in_widest_type(task: Callable[[Subject], Result], opened: Opener, look: FirstLook) -> Result:
    widths = [DOUBLE, SINGLE] if look.epsilon == EPSILON32 else [DOUBLE, SINGLE, AS_GIVEN]
    for width in widths[:-1]:
        try:
            with opened(width) as subject:
                if look.agrees_with(subject):
                    return task(subject)
        except InputError:
            raise
        except Exception:
            continue  # it may insist on a narrower type; if not, the last width raises this too
    with opened(widths[-1]) as subject:
        return task(subject)


def _gradients(subject: Subject, weights: Floats) -> dict[int, Floats]:
    found = backward(subject, weights).gradients.items()
    return {index: flat(gradient) for index, gradient in found if isinstance(gradient, Tensor)}
