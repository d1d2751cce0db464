"""The course of a check: judge each claim, and trace what is wrong to its source."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..support.compat import keystr
from ..support.devices import autograd_on
from .claims import Analytic, Autograd, Judge, on_the_jvp
from .diagnosis import Element, Verdict
from .locating import located
from .noise import IS_RANDOM, InconclusiveError, noise_of, require_repeatable
from .numerical import NumericalJudge
from .probes import Prober
from .reference import Reference, ReferenceJudge
from .report import AUTOGRAD, FORMULA, FORWARD_PASS, JVP, SECOND_ORDER, Ruling
from .sandbox import Sandbox
from .second_order import as_second_order, differentiated, undifferentiable
from .subject import RANDOM, SUMMED, Function, Inputs, Subject, opened
from .variables import AS_GIVEN, DOUBLE, EPSILON32
from .widths import FirstLook, in_widest_type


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


def _located(case: Case, subject: Subject, rulings: list[Ruling]) -> list[Ruling]:
    def alone(fn: Function, tensors: list[Tensor], source: str) -> list[Ruling]:
        order = 2 if source == SECOND_ORDER else 1
        names = [""] * len(tensors)
        part = Case(fn, tensors, names, case.modules, order=order, forward=source == JVP)
        with suppress(Exception):  # out of its place, a call may not work at all
            return examine(replace(part, locate=False))
        return []

    return located(rulings, subject, alone) if case.locate else rulings
