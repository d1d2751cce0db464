"""Get the gradients that autograd and a formula claim, have an oracle check them, and find why.

A backward can be right for one grad_output and wrong for another, so it is also run with others:
negated, not contiguous, and for each output alone.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..support.compat import KeyPath, key_get
from ..support.tensors import Floats, as_tensor
from .autodiff import Gradients, backward, require_arguments_used
from .report import Verdict, not_implemented
from .subject import RANDOM, SUMMED, Function, Inputs, Subject, Values
from .tensors import InputTensor, epsilon, flat, scattered

NESTS = (list, tuple, Mapping)
MAX_PARTS = 16  # further outputs share a backward pass with one of these
IGNORES_GRAD_OUTPUT = "It does not follow grad_output: does backward multiply by it?"
NOT_LINEAR = "It is wrong when grad_output is −2 times as large: is there an abs or a clamp?"
IGNORES_STRIDES = "It changes when {} is not contiguous: does backward ignore strides?"
NEEDS_EVERY_OUTPUT = "It is wrong when some outputs are unused: how does backward treat their None?"
TRANSPOSED = Verdict(
    "transposed", "It is the transpose of the true gradient: are two factors in the wrong order?"
)
CONJUGATE = Verdict(
    "conjugate",
    "It lacks a complex conjugate, or has one too many: torch's gradient is grad_output times "
    "the conjugate of the derivative.",
)


class Oracle(Protocol):
    """An oracle knows the true derivatives by one input, from differences or from a reference."""

    def gradient(self, claimed: Floats, row: int) -> Verdict:
        """Check the gradient of the outputs' sum under this row of the subject's weights."""

    def jvp(self) -> Verdict:
        """Check the derivative that forward mode gives."""


class Autograd:
    """These are the backward passes that a check may need. Each runs once, for all inputs."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.weights = subject.weights[RANDOM]
        self.backward = partial(backward, subject)
        self.plain = self.backward(self.weights)

    def verdict(self, index: int, oracle: Oracle) -> Verdict:
        """Check autograd's gradient by one input, and whether it altered a tensor on the way."""
        verdict = self._on_the_gradient(index, oracle)
        cause = self.plain.overwrites.get(index)
        if cause is None:
            return verdict
        if verdict.kind:
            return replace(verdict, cause=f"{verdict.cause} {cause}")
        return Verdict("overwrite", cause)

    def _on_the_gradient(self, index: int, oracle: Oracle) -> Verdict:
        found = self.plain.gradients[index]
        if isinstance(found, Verdict):
            return found
        if not found.any():
            require_arguments_used(self.subject, index)
        compare = partial(_compare, oracle, found, RANDOM)
        verdict = compare(found)
        if verdict.kind:
            return self._explained(index, found, verdict, compare)
        if verdict.doubt:
            return verdict
        for other, cause in self._variants(index):
            if isinstance(other, Verdict):
                return other
            if _differ(found, other) and compare(other).kind:
                return Verdict("mismatch", cause)
        return verdict

    def _explained(
        self, index: int, found: Tensor, verdict: Verdict, compare: Callable[[Tensor], Verdict]
    ) -> Verdict:
        """Look for a simple cause of a wrong gradient."""

        def differs_in(other: Gradients) -> bool:
            gradient = other.gradients[index]
            return isinstance(gradient, Verdict) or _differ(found, gradient)

        if verdict.kind == "nonfinite":
            return verdict
        if found.any() and not differs_in(self.negated):
            return Verdict("mismatch", IGNORES_GRAD_OUTPUT)
        if self.contiguous and differs_in(self.contiguous):
            return Verdict("mismatch", IGNORES_STRIDES.format("an input"))
        conjugated = self.conjugated.gradients[index] if self.conjugated else None
        conjugates = [conjugated.conj(), conjugated] if isinstance(conjugated, Tensor) else []
        return _rearranged(found, conjugates, compare, verdict)

    def _variants(self, index: int) -> Iterator[tuple[Tensor | Verdict, str]]:
        """Yield the same gradient found in other ways, each with the cause if it should differ."""
        if self.subject.sandbox.observed.custom:
            other = self.negated.gradients[index]
            if isinstance(other, Tensor):
                yield other / -2, NOT_LINEAR
        if self.scattered:
            other = self.scattered.gradients[index]
            if isinstance(other, Tensor):
                yield other, IGNORES_STRIDES.format("grad_output")
        try:
            alone = [part.gradients[index] for part in self.each_output_alone]
        except (RuntimeError, TypeError, AttributeError) as error:
            alone = [Verdict("mismatch", f"It fails when an output is unused: {error}")]
        yield from ((part, NEEDS_EVERY_OUTPUT) for part in alone if isinstance(part, Verdict))
        parts = [part for part in alone if isinstance(part, Tensor)]
        if parts:
            yield sum(parts[1:], parts[0]), NEEDS_EVERY_OUTPUT

    @cached_property
    def negated(self) -> Gradients:
        return self.backward(-2 * self.weights)

    @cached_property
    def contiguous(self) -> Gradients | None:
        dense = (x for x in self.subject.inputs.tensors.values() if x.layout == torch.strided)
        strided = not all(x.is_contiguous() for x in dense)
        return self.backward(self.weights, layout="contiguous") if strided else None

    @cached_property
    def conjugated(self) -> Gradients | None:
        if not any(part.is_complex() for part in self.subject.outputs):
            return None
        return self.backward(self.weights, arrange=torch.conj_physical)

    @cached_property
    def scattered(self) -> Gradients | None:
        # A backward that refuses such a grad_output says so to its users, and misleads nobody.
        with suppress(RuntimeError, AssertionError, ValueError):
            return self.backward(self.weights, arrange=scattered) if len(self.weights) > 1 else None
        return None

    @cached_property
    def each_output_alone(self) -> list[Gradients]:
        parts = min(len(self.subject.outputs), MAX_PARTS)
        if parts < 2:
            return []
        return [self.backward(self.weights, used=slice(k, None, parts)) for k in range(parts)]


def jvp_verdict(oracle: Oracle, variable: InputTensor) -> Verdict:
    """Check forward mode, in which an error is a finding too."""
    if variable.sparse is not None:
        return Verdict(doubt="takes a sparse tensor, which torch's forward mode does not.")
    try:
        return oracle.jvp()
    except NotImplementedError as error:
        return not_implemented(error)
    except (RuntimeError, TypeError, AttributeError) as error:
        return Verdict("mismatch", f"It fails: {error}")


def _compare(oracle: Oracle, like: Tensor, row: int, gradient: Tensor) -> Verdict:
    """Check a gradient's shape, and then its numbers."""
    if gradient.shape != like.shape:
        return Verdict(
            "shape",
            f"It has shape {tuple(gradient.shape)}, not {tuple(like.shape)}: is a sum over a "
            "broadcast axis missing, or a reshape?",
        )
    if gradient.is_complex() != like.is_complex():
        gradient = gradient + 0j if like.is_complex() else gradient.real
    return oracle.gradient(flat(gradient), row)


def _rearranged(
    found: Tensor, conjugates: list[Tensor], compare: Callable[[Tensor], Verdict], verdict: Verdict
) -> Verdict:
    """Return the conjugation or transposition that explains a wrong gradient, or the verdict."""
    others = [(other, CONJUGATE) for other in conjugates]
    if found.is_complex():
        others.append((found.conj(), CONJUGATE))
    if found.ndim > 1 and verdict.kind in ("shape", "partial", "mismatch"):
        others.append((found.mT, TRANSPOSED))
    return next((mistake for other, mistake in others if not compare(other).kind), verdict)


def _differ(one: Tensor, other: Tensor) -> bool:
    a = flat(one)
    b = flat(other)
    noise = max(1e-14, 4 * epsilon(one.dtype))
    return not np.all(np.abs(a - b) <= 1e-9 * np.abs(b) + noise * np.abs(a).max(initial=0.0))


# Gradients from a formula


class Analytic:
    """These are the gradients of the outputs' sum that `analytic` returns."""

    def __init__(self, subject: Subject, analytic: Function) -> None:
        arguments = subject.inputs.with_tensors(subject.tensors({}, "given"))
        returned = _one_for_each(subject.inputs, subject.sandbox.run(lambda: analytic(*arguments)))
        self.subject = subject
        self.gradients: Values = {}
        for index, given in zip(subject.inputs.checked, returned, strict=True):
            tensor = None if given is None else _as_gradient(given).detach()
            self.gradients[index] = subject.variables[index].stored(tensor)

    def verdict(self, index: int, oracle: Oracle) -> Verdict:
        compare = partial(_compare, oracle, self.subject.variables[index].values, SUMMED)
        found = self.gradients[index]
        verdict = compare(found)
        return _rearranged(found, [], compare, verdict) if verdict.kind else verdict


def _as_gradient(gradient: Any) -> Tensor:
    if isinstance(gradient, Tensor):
        return gradient
    if isinstance(gradient, np.ndarray | complex) and np.iscomplexobj(gradient):
        return torch.from_numpy(np.array(gradient))
    return as_tensor(gradient, "analytic's gradient")


def _one_for_each(inputs: Inputs, returned: Any) -> list[Any]:
    """Return one gradient for each input. They may come in order, or nested as the inputs are."""
    gradients = list(returned) if isinstance(returned, list | tuple) else [returned]
    positions = list(dict.fromkeys(map(inputs.position, inputs.checked)))
    if len(positions) < len(gradients) == len(inputs.checked):
        return gradients
    nested = dict(zip(positions, gradients, strict=False))
    bare = [i for i in inputs.checked if not isinstance(nested.get(inputs.position(i)), NESTS)]
    if len(gradients) == len(positions) and len(bare) == len(set(map(inputs.position, bare))):
        with suppress(LookupError, TypeError, AttributeError):
            return [_within(nested[inputs.position(i)], inputs.paths[i]) for i in inputs.checked]
    raise InputError(
        f"analytic returned {len(gradients)} gradients for {len(inputs.checked)} inputs with "
        "requires_grad. Return one for each, in order, or nested as the inputs are."
    )


def _within(gradient: Any, path: KeyPath) -> Any:
    return key_get(gradient, path[1:]) if isinstance(gradient, NESTS) else gradient
