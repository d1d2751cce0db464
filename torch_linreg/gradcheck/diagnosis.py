"""Judge one claimed gradient, and name the mistake if there is one."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .probes import Probe, Prober

MAX_LISTED = 5
SAMPLED = 40  # elements of a large input, to tell whether most are wrong or few


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    claimed: float
    true: float


@dataclass(frozen=True)
class Verdict:
    """A mistake (`kind`), a `doubt`, or neither."""

    kind: str | None = None
    cause: str = ""
    factor: float | None = None
    elements: list[Element] = field(default_factory=list)
    doubt: str | None = None
    numerical: Tensor | None = None  # NaN where an element was not probed alone


def judge(prober: Prober, gradient: Tensor, one_by_one: int, row_counts: set[int]) -> Verdict:
    shape = prober.input.shape
    if gradient.shape != shape:
        if gradient.ndim > 1 and gradient.mT.shape == shape:
            turned = judge(prober, gradient.mT, one_by_one, row_counts)
            if turned.kind is None:
                return Verdict("transposed", TRANSPOSED)
        return Verdict(
            "shape",
            f"It has shape {tuple(gradient.shape)}, not {tuple(shape)}: is a sum over a broadcast "
            "axis missing, or a reshape?",
        )

    broken = (~gradient.isfinite()).flatten().nonzero()
    if len(broken):
        finite = gradient.nan_to_num(0.0, 0.0, 0.0)
        probes = [prober.probe(at, finite) for at in broken[:MAX_LISTED]]
        if smooth := [probe for probe in probes if probe.slope.doubt is None]:
            return Verdict("nonfinite", NONFINITE, elements=_listed(smooth, gradient))
        return Verdict(doubt=probes[0].slope.doubt)

    probes = prober.cover(gradient, one_by_one)
    numerical = torch.full_like(gradient, math.nan, memory_format=torch.contiguous_format)
    for probe in probes:
        if len(probe.elements) == 1 and probe.slope.doubt is None:
            numerical.view(-1)[probe.elements] = probe.slope.value / probe.direction
    wrong = [probe for probe in probes if probe.refutes(gradient)]
    if not wrong:
        doubts = (probe.slope.doubt for probe in probes if probe.slope.doubt)
        return Verdict(doubt=next(doubts, None), numerical=numerical)
    kind, cause, factor = _pattern(probes, gradient, row_counts)
    if kind:
        return Verdict(kind, cause, factor, numerical=numerical)

    share = len(wrong) / len(probes)
    if len(probes) < gradient.numel() and share >= 1 / 4:  # a block is wrong if any element is
        order = torch.randperm(gradient.numel(), generator=prober.generator, device="cpu")
        refuted = [prober.probe(at, gradient).refutes(gradient) for at in order[:SAMPLED, None]]
        share = float(np.mean(refuted))
    limit = MAX_LISTED if len(probes) == gradient.numel() else 3
    elements = _listed([prober.culprit(probe, gradient) for probe in wrong[:limit]], gradient)
    kind, cause = ("partial", PARTIAL) if share < 1 / 4 else ("mismatch", MISMATCH)
    return Verdict(kind, cause, elements=elements, numerical=numerical)


TRANSPOSED = "It is the transpose of the true gradient: are two factors in the wrong order?"
NONFINITE = (
    "It is NaN or infinite where the function is smooth: does the unused branch of a torch.where, "
    "or a product like 0 × ∞, reach the gradient?"
)
PARTIAL = "Only some elements are wrong: is an index off by one, or a special case left out?"
MISMATCH = (
    "It follows no simple pattern: look for a missing or extra term, or a broadcast such as "
    "(m, 1) − (m,)."
)


def _pattern(
    probes: list[Probe], gradient: Tensor, row_counts: set[int]
) -> tuple[str | None, str, float | None]:
    """A mistake that explains every probe."""
    if not gradient.any():
        cause = "It is absent or zero, yet the output depends on this input: is there a detach, "
        return "missing", cause + ".item() or NumPy call on the way?", 0.0
    if not any(probe.refutes(-gradient) for probe in probes):
        return "sign", "It is minus the true gradient: is a difference the wrong way round?", -1.0
    clearest = max(probes, key=lambda p: abs(p.slope.value) / (p.slope.tolerance or math.inf))
    if abs(clearest.slope.value) > 100 * clearest.slope.tolerance and clearest.claim(gradient):
        factor = clearest.claim(gradient) / clearest.slope.value
        gaps = ((p.claim(gradient) / factor - p.slope.value, p.slope.tolerance) for p in probes)
        if all(abs(gap) <= 3 * tolerance for gap, tolerance in gaps):
            guess = _guess(abs(factor), row_counts, gradient.numel())
            return "scale", f"It is {factor:.6g} times the true gradient: {guess}", factor
    square = gradient.ndim > 1 and gradient.mT.shape == gradient.shape
    if square and not any(probe.refutes(gradient.mT) for probe in probes):
        return "transposed", TRANSPOSED, None
    return None, "", None


def _guess(factor: float, row_counts: set[int], elements: int) -> str:
    guesses = {2.0: "was the ½ dropped?", 0.5: "is there an extra ½, or a missing 2?"}
    for m in sorted(count for count in row_counts if count > 2):
        guesses.setdefault(m, f"is it a sum where a mean over {m} is meant?")
        guesses.setdefault(1 / m, f"is it a mean over {m} where a sum is meant?")
        guesses.setdefault(m / (m - 1), f"does it divide by {m} − 1 where {m} is meant?")
        guesses.setdefault((m - 1) / m, f"does it divide by {m} where {m} − 1 is meant?")
    otherwise = "is a constant factor wrong" + (", or a term?" if elements == 1 else "?")
    return next((text for f, text in guesses.items() if abs(factor / f - 1) < 1e-6), otherwise)


def _listed(probes: list[Probe], gradient: Tensor) -> list[Element]:
    elements = []
    for probe in probes:
        if len(probe.elements) == 1:
            index = tuple(map(int, np.unravel_index(int(probe.elements), gradient.shape)))
            true = probe.slope.value / float(probe.direction)
            elements.append(Element(index, float(gradient[index]), true))
    return sorted(elements, key=lambda element: element.index)
