"""The course of a check: choose a type, check each derivative, and trace faults to their source.

Numerical differences need float64, so a function in a narrower type runs in the widest one in which
it is still the same function. Second derivatives are checked as the first derivatives of the
gradient.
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
from .claims import Analytic, Autograd, Oracle, jvp_verdict
from .locating import located
from .noise import IS_RANDOM, InconclusiveError, noise_of, require_repeatable
from .numerical import NumericalOracle, Prober
from .reference import Reference, ReferenceOracle
from .report import (
    AUTOGRAD,
    FORMULA,
    FORWARD_PASS,
    JVP,
    MISSING,
    SECOND_ORDER,
    CheckResult,
    Element,
    Verdict,
)
from .sandbox import Sandbox
from .subject import RANDOM, SUMMED, Function, Inputs, Subject, open_subject, outputs_of
from .tensors import AS_GIVEN, DOUBLE, EPSILON32, SINGLE, flat, length


@dataclass(frozen=True)
class Case:
    """A case is a function, the point to check it at, and what to check there."""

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
def run_checks(case: Case) -> list[CheckResult]:
    """Return a result for each input and each source of derivatives."""
    inputs = Inputs(case.arguments)
    narrow_run = None
    opening = partial(open_subject, case.fn, inputs, case.modules)
    if case.reference is not None:
        with opening(AS_GIVEN) as subject:
            subject.sandbox.may_compile = True
            return _results(case, subject)
    # The user's own types come first and last, so that whatever the function caches has them.
    with Sandbox(case.modules, inputs.tensors.values(), AS_GIVEN) as sandbox:
        given = _if_it_runs(case.fn, inputs, sandbox)
        if given:
            if given.epsilon < EPSILON32:
                sandbox.take_as_double()
                return _results(case, given)
            narrow_run = _NarrowRun.at(given)
    if narrow_run is None:
        with opening(DOUBLE) as subject:
            return _results(case, subject)
    with _in_widest_type(opening, narrow_run, case.analytic) as subject:
        results = _results(case, subject)
    with opening(AS_GIVEN) as subject:
        return _with_faults_as_given(case, subject, results, narrow_run)


def _if_it_runs(fn: Function, inputs: Inputs, sandbox: Sandbox) -> Subject | None:
    with suppress(Exception):  # its types may not go together until they are all float64
        return Subject(fn, inputs, sandbox)
    return None


def _results(case: Case, subject: Subject) -> list[CheckResult]:
    """Check the function in the type that it was opened in."""
    before = subject.sandbox.other_random_state()
    try:
        results = list(_first_order(case, subject))
        # These generators often have no effect. If one may have had, a mistake proves nothing.
        if any(r.verdict.kind for r in results) and before != subject.sandbox.other_random_state():
            raise InconclusiveError(IS_RANDOM)
    except InconclusiveError as cause:
        unsure = Verdict(doubt=str(cause))
        return [_result(case, subject, i, AUTOGRAD, unsure) for i in subject.inputs.checked]
    if case.order == 2 and not any(r.verdict.kind for r in results if r.source == AUTOGRAD):
        results += _second_order(case, subject)
    return _located(case, subject, results)


def _result(case: Case, subject: Subject, index: int, source: str, verdict: Verdict) -> CheckResult:
    position = subject.inputs.position(index)
    within = keystr(subject.inputs.paths[index][1:])
    if verdict.elements and source != FORMULA and len(subject.centre) == 1:
        # For a scalar output, the elements are reported without its random weight.
        weight = float(subject.weights[RANDOM, 0]) or 1.0
        elements = [Element(e.index, e.claimed / weight, e.true / weight) for e in verdict.elements]
        verdict = replace(verdict, elements=elements)
    return CheckResult(index, position, case.names[position] + within, source, verdict)


def _first_order(case: Case, subject: Subject) -> Iterator[CheckResult]:
    """Yield the results for the outputs, if there is a reference, and the first derivatives."""
    autograd = Autograd(subject)
    oracle_of: Callable[[int], Oracle]
    if case.reference is None:
        noise = noise_of(subject)

        def oracle_of(index: int) -> Oracle:
            return NumericalOracle(Prober(subject, index, noise))
    else:
        require_repeatable(subject)
        rows = [RANDOM] if case.analytic is None else [RANDOM, SUMMED]
        reference = Reference(subject, case.reference, rows, case.forward)
        oracle_of = partial(ReferenceOracle, reference)
        for k in range(len(subject.outputs)):
            yield CheckResult(None, None, f"output {k}", FORWARD_PASS, reference.on_output(k))

    formula = None if case.analytic is None else Analytic(subject, case.analytic)
    for index in subject.inputs.checked:
        oracle = oracle_of(index)
        result = partial(_result, case, subject, index)
        verdict = autograd.verdict(index, oracle)
        yield result(AUTOGRAD, verdict)
        if formula:
            yield result(FORMULA, formula.verdict(index, oracle))
        if case.forward:
            variable = subject.variables[index]
            yield result(JVP, verdict if verdict.doubt else jvp_verdict(oracle, variable))


def _located(case: Case, subject: Subject, results: list[CheckResult]) -> list[CheckResult]:
    """Name the module or Function at fault in each result, where one can be found."""

    def alone(fn: Function, tensors: list[Tensor], source: str) -> list[CheckResult]:
        order = 2 if source == SECOND_ORDER else 1
        names = [""] * len(tensors)
        part = Case(fn, tensors, names, case.modules, order=order, forward=source == JVP)
        with suppress(Exception):  # out of its place, a call may not work at all
            return run_checks(replace(part, locate=False))
        return []

    return located(results, subject, alone) if case.locate else results


# Second derivatives


GRAPH_CUT = (
    "is it marked once_differentiable, or does it use NumPy, a detach, or a tensor that forward "
    "computed and did not return?"
)
PERHAPS_NOT_DIFFERENTIABLE = (
    "The first derivative is right, so perhaps backward is not itself differentiable:"
)


def _second_order(case: Case, subject: Subject) -> list[CheckResult]:
    """Check the gradient as a function of the inputs and of grad_output."""
    grad_outputs = [x.requires_grad_() for x in subject.like_outputs(subject.weights[RANDOM])]
    gradient = Case(
        _differentiated(case.fn, subject),
        [*case.arguments, grad_outputs[0] if len(grad_outputs) == 1 else grad_outputs],
        [*case.names, "grad_output"],
        case.modules,
        reference=None if case.reference is None else _differentiated(case.reference, subject),
        locate=False,
    )
    try:
        results = [r for r in run_checks(gradient) if r.source == AUTOGRAD]
    except RuntimeError as error:
        verdict = _undifferentiable(error)
        return [_result(case, subject, i, SECOND_ORDER, verdict) for i in subject.inputs.checked]
    return [replace(r, source=SECOND_ORDER, verdict=_as_second_order(r.verdict)) for r in results]


def _differentiated(fn: Function, subject: Subject) -> Function:
    """Return the function (*inputs, grad_outputs) ↦ the gradients of `fn`, in one flat tensor."""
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


def _undifferentiable(error: object) -> Verdict:
    return Verdict("undifferentiable", f"The backward is not itself differentiable: {error}")


def _as_second_order(verdict: Verdict) -> Verdict:
    """Reword a verdict on the gradient's gradient, to say what it means for the backward."""
    if verdict.kind == "missing":
        return _undifferentiable(GRAPH_CUT if verdict.cause == MISSING else verdict.cause)
    if verdict.kind in ("scale", "sign", "partial", "mismatch"):
        return replace(verdict, cause=f"{verdict.cause} {PERHAPS_NOT_DIFFERENTIABLE} {GRAPH_CUT}")
    return verdict


# Types narrower than float64


Opener: TypeAlias = Callable[[int], AbstractContextManager[Subject]]  # given a width

OVERFLOW = Verdict(
    "nonfinite",
    "It is NaN or infinite in the type given, though right in float64: does a step overflow or "
    "underflow, perhaps in the unused branch of a torch.where?",
    finite=False,
)


class _NarrowRun(NamedTuple):
    """This is what a function gave in the user's types, where some are narrower than float64."""

    epsilon: float  # of the coarsest
    custom: bool  # whether code from outside torch ran
    weights: Floats
    outputs: Floats
    backward: Gradients

    @classmethod
    def at(cls, subject: Subject) -> "_NarrowRun":
        weights = subject.weights[RANDOM]
        found = backward(subject, weights)
        return cls(subject.epsilon, subject.sandbox.observed.custom, weights, subject.centre, found)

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
        """Tell whether the function gives about the same in a wider type.

        A kernel may misread a wider type without complaint, or take another path for it.
        """
        gradients = backward(wide, self.weights).gradients
        pairs = [(wide.centre, self.outputs)]
        for index, narrow in self.backward.gradients.items():
            if isinstance(narrow, Verdict):
                continue
            found = gradients[index]
            if isinstance(found, Verdict):
                return False
            pairs.append((flat(found), flat(narrow)))
        return not self.custom or all(self._is_near(*pair) for pair in pairs)

    def _is_near(self, found: Floats, narrow: Floats) -> bool:
        finite = np.isfinite(narrow)
        allowed = min(0.25, 1e4 * self.epsilon) * length(narrow[finite]) + 64 * self.epsilon
        return length((found - narrow)[finite]) <= allowed


@contextmanager
def _in_widest_type(
    opening: Opener, narrow_run: _NarrowRun, formula: Function | None
) -> Iterator[Subject]:
    """Open the function in the widest type that it and its formula accept.

    A narrower type hides smaller mistakes. So only a failure of this trial, whose calls of the
    function have just succeeded in the user's types, leads to one. Any later error is raised.
    """
    widths = [DOUBLE, SINGLE] if narrow_run.epsilon == EPSILON32 else [DOUBLE, SINGLE, AS_GIVEN]
    for width in widths[:-1]:
        with ExitStack() as stack:
            try:
                subject = stack.enter_context(opening(width))
                if formula is not None:
                    Analytic(subject, formula)
                accepted = narrow_run.agrees_with(subject)
            except (InputError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
                raise  # these say nothing about the type
            except Exception:
                accepted = False
            if accepted:
                yield subject
                return
    with opening(widths[-1]) as subject:
        yield subject


def _with_faults_as_given(
    case: Case, subject: Subject, results: list[CheckResult], narrow_run: _NarrowRun
) -> list[CheckResult]:
    """Fail each gradient that is right in float64 but broken in the type that the user runs."""
    broken = []
    for result in results:
        if result.source == AUTOGRAD and result.verdict == Verdict():
            assert result.index is not None  # only an output has none
            fault = narrow_run.fault(result.index)
            if fault:
                broken.append(replace(result, verdict=fault))
    traced = {(r.index, r.source): r for r in _located(case, subject, broken)}
    return [traced.get((r.index, r.source), r) for r in results]
