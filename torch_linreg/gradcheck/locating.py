"""Find the module or Function at fault, by checking alone each call that the function makes."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

from torch import Tensor

from .calls import Call, calls_made
from .diagnosis import Verdict
from .graphs import function_name
from .noise import TOO_COARSE
from .report import AUTOGRAD, FORWARD_PASS, JVP, SECOND_ORDER, Ruling
from .subject import Function, Subject

Check: TypeAlias = Callable[[Function, list[Tensor], str], list[Ruling]]  # up to this source


def located(rulings: list[Ruling], subject: Subject, check: Check) -> list[Ruling]:
    """Blame the first call on the way back to an input that is at fault when checked alone."""
    calls = cache(partial(calls_made, subject))
    outputs_agree = not any(r.verdict.kind for r in rulings if r.source == FORWARD_PASS)

    @cache
    def alone(call: Call, checked: frozenset[int], source: str) -> list[Verdict]:
        tensors = [x.detach().requires_grad_(k in checked) for k, x in enumerate(call.tensors)]
        return [r.verdict for r in check(call.as_used, tensors, source) if r.source == source]

    def traced(ruling: Ruling) -> Ruling:
        verdict = ruling.verdict
        source = ruling.source
        if source not in (AUTOGRAD, JVP, SECOND_ORDER) or (verdict.finite and not verdict.kind):
            return ruling
        unjudged = []
        for call in calls():
            checked = frozenset(range(len(call.tensors)))
            if source != SECOND_ORDER and ruling.index is not None:
                checked = call.fed_by(subject.variables[ruling.index].values)
            for local in alone(call, checked, source) if checked else ():
                if local.kind if verdict.finite else not local.finite:
                    return replace(ruling, where=call.name, verdict=_sharpened(verdict, local))
                unjudged += [call] * (local.doubt == TOO_COARSE)
        return replace(ruling, where=_only_suspect(unjudged)) if outputs_agree else ruling

    return list(map(traced, rulings))


def _only_suspect(unjudged: list[Call]) -> str | None:
    """A kernel that takes nothing but 16 bits cannot be checked alone. All else has passed."""
    kernels = {call.name: call.function for call in unjudged if call.function}
    if len(set(kernels.values())) != 1:
        return None
    name, function = next(iter(kernels.items()))
    return name if len(kernels) == 1 else f"the Function {function_name(function.__name__)}"


def _sharpened(verdict: Verdict, local: Verdict) -> Verdict:
    """What the rest of a model blurs may have a plain cause at its source."""
    if local.kind in ("conjugate", "undifferentiable"):
        return local
    if verdict.kind not in ("partial", "mismatch") or local.cause == verdict.cause:
        return verdict
    return replace(verdict, cause=re.sub("^It ", "At its source, it ", local.cause))
