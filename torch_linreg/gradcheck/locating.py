"""Find the module or Function at fault, by checking alone each call that the function makes."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor

from ..support.compat import is_compiler_loaded
from .autodiff import differentiate
from .interception import Call, Recorder, function_name, reporting_functions
from .noise import TOO_COARSE
from .report import AUTOGRAD, FORWARD_PASS, JVP, SECOND_ORDER, CheckResult, Verdict
from .sandbox import layers_of
from .subject import RANDOM, Function, Subject

Check: TypeAlias = Callable[[Function, list[Tensor], str], list[CheckResult]]  # up to this source


def located(results: list[CheckResult], subject: Subject, check: Check) -> list[CheckResult]:
    """Blame the first call on the way back to an input that is at fault when checked alone."""
    calls = cache(partial(_calls_made, subject))
    outputs_agree = not any(r.verdict.kind for r in results if r.source == FORWARD_PASS)

    @cache
    def alone(call: Call, checked: frozenset[int], source: str) -> list[Verdict]:
        tensors = [x.detach().requires_grad_(k in checked) for k, x in enumerate(call.tensors)]
        return [r.verdict for r in check(call.as_used, tensors, source) if r.source == source]

    def traced(result: CheckResult) -> CheckResult:
        verdict = result.verdict
        source = result.source
        if source not in (AUTOGRAD, JVP, SECOND_ORDER) or (verdict.finite and not verdict.kind):
            return result
        unchecked = []
        for call in calls():
            checked = frozenset(range(len(call.tensors)))
            if source != SECOND_ORDER and result.index is not None:
                checked = call.fed_by(subject.variables[result.index].values)
            if not checked:
                continue
            for local in alone(call, checked, source):
                at_fault = bool(local.kind) if verdict.finite else not local.finite
                if at_fault:
                    return replace(
                        result, where=call.name, verdict=_with_local_cause(verdict, local)
                    )
                if local.doubt == TOO_COARSE:
                    unchecked.append(call)
        return replace(result, where=_only_unchecked_kernel(unchecked)) if outputs_agree else result

    return list(map(traced, results))


def _only_unchecked_kernel(unchecked: list[Call]) -> str | None:
    """Name the one kernel that could not be checked alone, since all else has passed.

    That is one which takes nothing but 16 bits.
    """
    kernels = {call.name: call.function for call in unchecked if call.function}
    if len(set(kernels.values())) != 1:
        return None
    name, function = next(iter(kernels.items()))
    return name if len(kernels) == 1 else f"the Function {function_name(function.__name__)}"


def _with_local_cause(verdict: Verdict, local: Verdict) -> Verdict:
    """Use the cause found at the faulty call, which the rest of a model may have blurred."""
    if local.kind in ("conjugate", "undifferentiable"):
        return local
    if verdict.kind not in ("partial", "mismatch") or local.cause == verdict.cause:
        return verdict
    return replace(verdict, cause=re.sub("^It ", "At its source, it ", local.cause))


def _calls_made(subject: Subject) -> list[Call]:
    """Return the calls in the order that a backward pass meets them, each before its module."""
    recorder = Recorder()
    tensors = subject.tensors({})
    grad_outputs = subject.like_outputs(subject.weights[RANDOM])

    def forward_and_back() -> None:
        with ExitStack() as undo:
            if is_compiler_loaded():  # or it would trace the recorder too
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(reporting_functions(recorder.note_function))
            undo.enter_context(recorder)
            layers = set(layers_of(subject.sandbox.modules))
            for root in subject.sandbox.modules:
                for path, layer in root.named_modules():
                    if layer in layers:
                        layers.remove(layer)
                        undo.enter_context(recorder.hooked_to(layer, path))
            outputs = subject.call(tensors)
        differentiate(list(zip(outputs, grad_outputs, strict=True)), [recorder.zero])

    with suppress(RuntimeError):  # the backward pass reached what is at fault, and failed there
        subject.sandbox.run(forward_and_back)
    return [call for call in reversed(recorder.calls) if call.function or _has_an_effect(call)]


def _has_an_effect(call: Call) -> bool:
    gradients = call.grad_outputs.values()
    return any(g.any() for g in gradients) and all(g.isfinite().all() for g in gradients)
