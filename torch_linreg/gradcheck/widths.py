"""Run a function in the widest type in which it is still the same function."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from ..errors import InputError
from ..support.tensors import Floats
from .claims import Analytic
from .diagnosis import Verdict
from .passes import Gradients, backward
from .subject import RANDOM, Function, Subject
from .variables import AS_GIVEN, DOUBLE, EPSILON32, SINGLE, flat, length

Opener: TypeAlias = Callable[[int], AbstractContextManager[Subject]]  # given a width

OVERFLOW = Verdict(
    "nonfinite",
    "It is NaN or infinite in the type given, though right in float64: does a step overflow or "
    "underflow, perhaps in the unused branch of a torch.where?",
    finite=False,
)


class FirstLook(NamedTuple):
    """What a function gave in the user's own types, where some are narrower than float64."""

    epsilon: float  # of the coarsest
    custom: bool  # whether code from outside torch ran
    weights: Floats
    outputs: Floats
    backward: Gradients

    @classmethod
    def at(cls, subject: Subject) -> "FirstLook":
        weights = subject.weights[RANDOM]
        found = backward(subject, weights)
        return cls(subject.epsilon, subject.sandbox.notes.custom, weights, subject.centre, found)

    def fault(self, index: int) -> Verdict | None:
        """Return what is plainly wrong with an input's gradient in these types, if anything."""
        gradient = self.backward.gradients[index]
        if index in self.backward.overwrites:
            return Verdict("overwrite", self.backward.overwrites[index])
        if isinstance(gradient, Verdict):
            return gradient
        if np.isfinite(flat(gradient)).all() or np.isposinf(self.outputs).any():
            return None  # an output that is itself too large is no fault of the gradient
        return OVERFLOW

    def agrees_with(self, wide: Subject) -> bool:
        """A kernel may misread a wider type without complaint, or take another path for it."""
        gradients = backward(wide, self.weights).gradients
        pairs = [(wide.centre, self.outputs)]
        for index, narrow in self.backward.gradients.items():
            if isinstance(narrow, Verdict):
                continue
            if isinstance(found := gradients[index], Verdict):
                return False
            pairs.append((flat(found), flat(narrow)))
        return not self.custom or all(self._is_near(*pair) for pair in pairs)

    def _is_near(self, found: Floats, narrow: Floats) -> bool:
        finite = np.isfinite(narrow)
        allowed = min(0.25, 1e4 * self.epsilon) * length(narrow[finite]) + 64 * self.epsilon
        return length((found - narrow)[finite]) <= allowed


@contextmanager
def in_widest_type(opened: Opener, look: FirstLook, formula: Function | None) -> Iterator[Subject]:
    """Open the function in the widest type that it and its formula accept.

    A narrower type hides smaller mistakes. So only a failure of this trial, whose calls of the
    function have just succeeded in the user's types, leads to one. Any later error is raised.
    """
    widths = [DOUBLE, SINGLE] if look.epsilon == EPSILON32 else [DOUBLE, SINGLE, AS_GIVEN]
    for width in widths[:-1]:
        with ExitStack() as stack:
            try:
                subject = stack.enter_context(opened(width))
                if formula is not None:
                    Analytic(subject, formula)
                accepted = look.agrees_with(subject)
            except (InputError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
                raise  # these say nothing about the type
            except Exception:
                accepted = False
            if accepted:
                yield subject
                return
    with opened(widths[-1]) as subject:
        yield subject
