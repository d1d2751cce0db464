"""Run a function in the widest type in which it is still the same function."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from ..errors import InputError
from ..support.tensors import Floats
from .passes import backward
from .sandbox import Sandbox
from .subject import RANDOM, Function, Inputs, Subject, joined, opened
from .variables import AS_GIVEN, DOUBLE, EPSILON32, SINGLE, length

Result = TypeVar("Result")


class AsGiven(NamedTuple):
    """What a call in the user's own types showed."""

    epsilon: float  # of the coarsest of them
    weights: Floats | None = None  # with `readings`, only if code from outside torch ran in them
    readings: tuple[Floats, ...] = ()


def in_widest_type(
    task: Callable[[Subject], Result],
    fn: Function,
    inputs: Inputs,
    modules: list[nn.Module],
    as_given: bool,
) -> Result:
    running = partial(opened, fn, inputs, modules)
    if as_given:
        with running(AS_GIVEN) as subject:
            return task(subject)
    # This call comes first so that whatever the function caches has the type that it should.
    given = AsGiven(0.0)
    with Sandbox(modules, inputs.tensors.values(), AS_GIVEN) as sandbox:
        with suppress(Exception):  # its types may not go together
            given = _as_given(subject := Subject(fn, inputs, sandbox))
        if 0 < given.epsilon < EPSILON32:
            sandbox.widen.width = DOUBLE  # which it is already
            return task(subject)
    narrower = [SINGLE] * (given.epsilon >= EPSILON32) + [AS_GIVEN] * (given.epsilon > EPSILON32)
    *first, last = [DOUBLE, *narrower]
    for width in first:
        try:
            with running(width) as subject:
                if _is_the_same(subject, given):
                    return task(subject)
        except InputError:
            raise
        except Exception:
            continue  # it may insist on a narrower type
    with running(last) as subject:
        return task(subject)


def _as_given(subject: Subject) -> AsGiven:
    if subject.sandbox.notes.custom and subject.epsilon >= EPSILON32:
        with suppress(Exception):  # if it matters, the check itself will raise it
            weights = subject.weights[RANDOM]
            return AsGiven(subject.epsilon, weights, _readings(subject, weights))
    return AsGiven(subject.epsilon)


def _readings(subject: Subject, weights: Floats) -> tuple[Floats, ...]:
    gradients = backward(subject, weights).gradients.values()
    return subject.centre, joined([x for x in gradients if isinstance(x, Tensor)])


def _is_the_same(subject: Subject, given: AsGiven) -> bool:
    """A kernel may misread a wider type without complaint, or take another path for it."""
    if given.weights is None:
        return True
    for wide, narrow in zip(_readings(subject, given.weights), given.readings, strict=True):
        finite = np.isfinite(narrow)
        gap, size = (length(x[finite]) for x in (wide - narrow, narrow))
        if not gap <= min(0.25, 1e4 * given.epsilon) * size + 64 * given.epsilon:
            return False
    return True
