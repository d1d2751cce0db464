"""Run a function in the widest type in which it is still the same function.

The course of a check: judge each claim, and trace what is wrong to its source.

A gradient as a function to be checked in its turn, and what a mistake in that one means.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..support.compat import keystr, tree_leaves
from ..support.devices import autograd_on
from ..support.tensors import Floats, real_numbers
from .autodiff import Gradients, backward
from .claims import Analytic, Autograd, Judge, on_the_jvp
from .locating import located
from .noise import IS_RANDOM, InconclusiveError, noise_of, require_repeatable
from .numerical import NumericalJudge, Prober
from .reference import Reference, ReferenceJudge
from .report import (
    AUTOGRAD,
    FORMULA,
    FORWARD_PASS,
    JVP,
    MISSING,
    SECOND_ORDER,
    Element,
    Ruling,
    Verdict,
)
from .sandbox import Sandbox
from .subject import RANDOM, SUMMED, Function, Inputs, Subject, opened, outputs_of
from .tensors import AS_GIVEN, DOUBLE, EPSILON32, SINGLE, flat, length


@dataclass(frozen=True)
class Case:
    fn: Function
    arguments: list[Any]
    names: list[str]  # of the arguments
    modules: list[nn.Module]  # that the functions use
    analytic: Function | None = None
    reference: Function | None = None
    order: int = 1
    forward: bool = False
    locate: bool = True


@autograd_on()
@np.errstate(all="ignore")
def examine(case: Case) -> list[Ruling]:
    inputs = Inputs(case.arguments)
    look = None
    opening = partial(opened, case.fn, inputs, case.modules)
    if case.reference is not None:
        with opening(AS_GIVEN) as subject:
            subject.sandbox.may_compile = True
            return _rulings(case, subject)
    # The user's own types come first and last, so that whatever the function caches has them.
    with Sandbox(case.modules, inputs.tensors.values(), AS_GIVEN) as sandbox:
        if given := _if_it_runs(case.fn, inputs, sandbox):
            if given.epsilon < EPSILON32:
                sandbox.take_as_double()
                return _rulings(case, given)
            look = FirstLook.at(given)
    if look is None:
        with opening(DOUBLE) as subject:
            return _rulings(case, subject)
    with in_widest_type(opening, look, case.analytic) as subject:
        rulings = _rulings(case, subject)
    with opening(AS_GIVEN) as subject:
        return _with_faults_as_given(case, subject, rulings, look)


def _if_it_runs(fn: Function, inputs: Inputs, sandbox: Sandbox) -> Subject | None:
    with suppress(Exception):  # its types may not go together until they are all float64
        return Subject(fn, inputs, sandbox)
    return None


def _rulings(case: Case, subject: Subject) -> list[Ruling]:
    drawn = subject.sandbox.other_random_state()
    try:
        rulings = list(_first_order(case, subject))
        # Such draws often have no effect. If one may have had, a mistake proves nothing.
        if any(r.verdict.kind for r in rulings) and drawn != subject.sandbox.other_random_state():
            raise InconclusiveError(IS_RANDOM)
    except InconclusiveError as cause:
        unsure = Verdict(doubt=str(cause))
        return [_ruling(case, subject, i, AUTOGRAD, unsure) for i in subject.inputs.checked]
    if case.order == 2 and not any(r.verdict.kind for r in rulings if r.source == AUTOGRAD):
        rulings += _second_order(case, subject)
    return _located(case, subject, rulings)


def _ruling(case: Case, subject: Subject, index: int, source: str, verdict: Verdict) -> Ruling:
    position = subject.inputs.position(index)
    within = keystr(subject.inputs.paths[index][1:])
    if verdict.elements and source != FORMULA and len(subject.centre) == 1:
        weight = float(subject.weights[RANDOM, 0]) or 1.0  # a scalar's are given without it
        elements = [Element(e.index, e.claimed / weight, e.true / weight) for e in verdict.elements]
        verdict = replace(verdict, elements=elements)
    return Ruling(index, position, case.names[position] + within, source, verdict)


def _first_order(case: Case, subject: Subject) -> Iterator[Ruling]:
    autograd = Autograd(subject)
    judge_of: Callable[[int], Judge]
    if case.reference is None:
        noise = noise_of(subject)

        def judge_of(index: int) -> Judge:
            return NumericalJudge(Prober(subject, index, noise))
    else:
        require_repeatable(subject)
        rows = [RANDOM] if case.analytic is None else [RANDOM, SUMMED]
        reference = Reference(subject, case.reference, rows, case.forward)
        judge_of = partial(ReferenceJudge, reference)
        for k in range(len(subject.outputs)):
            yield Ruling(None, None, f"output {k}", FORWARD_PASS, reference.on_output(k))

    formula = None if case.analytic is None else Analytic(subject, case.analytic)
    for index in subject.inputs.checked:
        judge = judge_of(index)
        ruling = partial(_ruling, case, subject, index)
        yield ruling(AUTOGRAD, verdict := autograd.verdict(index, judge))
        if formula:
            yield ruling(FORMULA, formula.verdict(index, judge))
        if case.forward:
            variable = subject.variables[index]
            yield ruling(JVP, verdict if verdict.doubt else on_the_jvp(judge, variable))


def _located(case: Case, subject: Subject, rulings: list[Ruling]) -> list[Ruling]:
    def alone(fn: Function, tensors: list[Tensor], source: str) -> list[Ruling]:
        order = 2 if source == SECOND_ORDER else 1
        names = [""] * len(tensors)
        part = Case(fn, tensors, names, case.modules, order=order, forward=source == JVP)
        with suppress(Exception):  # out of its place, a call may not work at all
            return examine(replace(part, locate=False))
        return []

    return located(rulings, subject, alone) if case.locate else rulings


# Second derivatives


CUT = (
    "is it marked once_differentiable, or does it use NumPy, a detach, or a tensor that forward "
    "computed and did not return?"
)
PERHAPS_CUT = "The first derivative is right, so perhaps backward is not itself differentiable:"


def _second_order(case: Case, subject: Subject) -> list[Ruling]:
    """The gradient is a function too, of the inputs and of grad_output, and is checked as one."""
    grad_outputs = [x.requires_grad_() for x in subject.like_outputs(subject.weights[RANDOM])]
    gradient = Case(
        differentiated(case.fn, subject),
        [*case.arguments, grad_outputs[0] if len(grad_outputs) == 1 else grad_outputs],
        [*case.names, "grad_output"],
        case.modules,
        reference=None if case.reference is None else differentiated(case.reference, subject),
        locate=False,
    )
    try:
        rulings = [r for r in examine(gradient) if r.source == AUTOGRAD]
    except RuntimeError as error:
        verdict = undifferentiable(error)
        return [_ruling(case, subject, i, SECOND_ORDER, verdict) for i in subject.inputs.checked]
    return [replace(r, source=SECOND_ORDER, verdict=as_second_order(r.verdict)) for r in rulings]


def differentiated(fn: Function, subject: Subject) -> Function:
    """(*inputs, grad_outputs) ↦ the gradients of `fn`, in one flat tensor."""
    inputs = subject.inputs
    counted = [part.real for part in subject.like_outputs(1.0 - subject.ignored)]

    def gradients(*arguments: Any) -> Tensor:
        leaves = tree_leaves(arguments[:-1])
        tensors = {i: leaves[i].clone() for i in inputs.tensors}
        outputs = outputs_of(fn(*inputs.with_tensors(tensors)))
        triples = zip(outputs, tree_leaves(arguments[-1]), counted, strict=True)
        pairs = [(y, (v * mask).to(y.dtype)) for y, v, mask in triples if y.requires_grad]
        by = [leaves[i] for i in inputs.checked]
        if not pairs:
            return torch.zeros(0, device=by[0].device)
        outputs, grad_outputs = map(list, zip(*pairs, strict=True))
        found = torch.autograd.grad(outputs, by, grad_outputs, create_graph=True, allow_unused=True)
        parts = [torch.zeros_like(x) if g is None else g for x, g in zip(by, found, strict=True)]
        return torch.cat([real_numbers(part).flatten().to(by[0].device) for part in parts])

    return gradients


def undifferentiable(error: object) -> Verdict:
    return Verdict("undifferentiable", f"The backward is not itself differentiable: {error}")


def as_second_order(verdict: Verdict) -> Verdict:
    if verdict.kind == "missing":
        return undifferentiable(CUT if verdict.cause == MISSING else verdict.cause)
    if verdict.kind in ("scale", "sign", "partial", "mismatch"):
        return replace(verdict, cause=f"{verdict.cause} {PERHAPS_CUT} {CUT}")
    return verdict


# Types narrower than float64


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


def _with_faults_as_given(
    case: Case, subject: Subject, rulings: list[Ruling], look: FirstLook
) -> list[Ruling]:
    """A gradient that is right in float64 is of no use if it fails in the type that is run."""
    faults: dict[int | None, Verdict | None]
    faults = {index: look.fault(index) for index in subject.inputs.checked}
    passed = [r for r in rulings if r.source == AUTOGRAD and r.verdict == Verdict()]
    broken = [replace(r, verdict=fault) for r in passed if (fault := faults.get(r.index))]
    traced = {(r.index, r.source): r for r in _located(case, subject, broken)}
    return [traced.get((r.index, r.source), r) for r in rulings]
