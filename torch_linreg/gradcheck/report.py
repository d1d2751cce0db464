"""What a gradient check found: verdicts, the mistakes that they name, and the report."""

import math
from dataclasses import dataclass, field

import numpy as np

from ..support.tensors import Floats
from ..support.text import Grid, printable, prints_anywhere
from .subject import Subject
from .tensors import dot, length

FORWARD_PASS = "forward pass"
AUTOGRAD = "autograd"
FORMULA = "formula"
JVP = "jvp"
SECOND_ORDER = "second order"
SOURCES = (FORWARD_PASS, AUTOGRAD, FORMULA, JVP, SECOND_ORDER)


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    claimed: float
    true: float


@dataclass(frozen=True)
class Verdict:
    """A verdict names a mistake (`kind`), or a `doubt`. With neither, the claim is right."""

    kind: str | None = None
    cause: str = ""
    factor: float | None = None
    elements: list[Element] = field(default_factory=list)
    doubt: str | None = None
    finite: bool = True  # whether the claimed numbers were finite


@dataclass(frozen=True)
class CheckResult:
    """This is the verdict on what one source claims for one input, or else for one output."""

    index: int | None  # among the inputs' leaves
    position: int | None  # among the arguments
    name: str
    source: str
    verdict: Verdict
    where: str | None = None


@prints_anywhere
@dataclass(frozen=True)
class Finding:
    kind: str  # as docs/gradient-checking.md lists them
    input: int | None  # its position among the inputs, or among a module's parameters
    name: str
    source: str  # one of SOURCES
    cause: str
    factor: float | None = None  # claimed / true, where that is one number
    elements: list[Element] = field(default_factory=list)  # the first few wrong ones
    where: str | None = None  # the module or Function at fault

    def __str__(self) -> str:
        wrong = (f"{list(e.index)} is {e.claimed:.6g}, not {e.true:.6g}." for e in self.elements)
        where = [f"The fault is in {self.where}."] if self.where else []
        return " ".join([f"{self.name}, {self.source}: {self.cause}", *wrong, *where])


@dataclass(repr=False)
class Report:
    findings: list[Finding]
    inconclusive: list[str]  # the causes
    outcomes: dict[str, dict[str, str]]  # input → source → outcome
    against: str

    @property
    def status(self) -> str:
        if self.findings:
            return "wrong"
        return "inconclusive" if self.inconclusive else "ok"

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        sources = [s for s in SOURCES if any(s in row for row in self.outcomes.values())]
        rows = [[name, *(row.get(s, "") for s in sources)] for name, row in self.outcomes.items()]
        doubts = [f"Inconclusive: {cause}" for cause in self.inconclusive]
        title = f"Gradients against {self.against}: {self.status}"
        remarks = map(printable, [*map(str, self.findings), *doubts])
        return str(Grid(["", *sources], rows, title, "\n".join(remarks)))


def report_on(results: list[CheckResult], against: str) -> Report:
    """Collect the results in a report, which states each doubt once."""
    report = Report([], [], {}, against)
    doubted: dict[str, dict[str, None]] = {}  # each doubt, and the names that it is about
    for result in sorted(results, key=lambda result: SOURCES.index(result.source)):
        name = result.name
        source = result.source
        verdict = result.verdict
        outcome = verdict.kind or ("inconclusive" if verdict.doubt else "ok")
        report.outcomes.setdefault(name, {})[source] = outcome
        if verdict.kind:
            details = verdict.cause, verdict.factor, verdict.elements, result.where
            report.findings.append(Finding(verdict.kind, result.position, name, source, *details))
        elif verdict.doubt:
            subject = "the gradient" if source == SECOND_ORDER else "the function"
            origin = f" Its gradient stops being finite in {result.where}." if result.where else ""
            doubted.setdefault(f"{subject} {verdict.doubt}{origin}", {})[name] = None
    for doubt, names in doubted.items():
        everywhere = len(names) == len(report.outcomes)
        report.inconclusive.append(doubt if everywhere else f"in {', '.join(names)}, {doubt}")
    return report


# Naming a mistake from the claimed and the true numbers


MAX_LISTED = 5
GRADIENT = "the true gradient"
MISSING = (
    "It is absent or zero, yet the output depends on this input: is there a detach, .item() or "
    "NumPy call on the way?"
)
NONFINITE = (
    "It is NaN or infinite where the function is smooth: does the unused branch of a torch.where, "
    "or a product like 0 × ∞, reach the gradient?"
)
PARTIAL = "Only some elements are wrong: is an index off by one, or a special case left out?"
MISMATCH = (
    "It follows no simple pattern: look for a missing or extra term, or a broadcast such as "
    "(m, 1) − (m,)."
)


def not_implemented(error: NotImplementedError) -> Verdict:
    return Verdict("missing", f"It is not implemented: {error}", 0.0)


def one_factor(
    claimed: Floats, true: Floats, tolerance: Floats, subject: Subject, truth: str = GRADIENT
) -> Verdict | None:
    """Return the mistake, if one factor explains every claim, and far better than none does."""
    if not claimed.any():
        return Verdict("missing", MISSING, 0.0)
    known = np.isfinite(tolerance) & (tolerance > 0)
    claimed = claimed[known] / tolerance[known]
    true = true[known] / tolerance[known]
    error = length(claimed - true)
    if np.all(np.abs(claimed + true) <= 1) and length(claimed + true) < error / 4:
        return Verdict("sign", f"It is minus {truth}: is a difference the wrong way round?", -1.0)
    if not length(true) > 5:
        return None
    factor = dot(claimed, true) / dot(true, true)
    if not factor:
        return None
    gaps = claimed / factor - true
    if np.abs(gaps).max() > 2 or length(factor * gaps) > error / 2:
        return None
    accuracy = max(1e-6, 0.25 / np.abs(true).max())
    digits = min(6, max(3, 1 - math.floor(math.log10(accuracy))))
    guess = _guess(abs(factor), accuracy, subject, len(claimed))
    return Verdict("scale", f"It is {factor:.{digits}g} times {truth}: {guess}", factor)


def by_share(wrong: float, elements: list[Element]) -> Verdict:
    """Name a mistake that no factor explains, by the share of the elements that are wrong."""
    elements = sorted(elements, key=lambda element: element.index)
    if wrong < 1 / 4:
        return Verdict("partial", PARTIAL, elements=elements)
    return Verdict("mismatch", MISMATCH, elements=elements)


def _guess(factor: float, accuracy: float, subject: Subject, elements: int) -> str:
    """Suggest where a wrong factor comes from, such as the size of an axis."""
    guesses = {2.0: "was the ½ dropped?", 0.5: "is there an extra ½, or a missing 2?"}
    tensors = [*subject.outputs, *subject.inputs.tensors.values()]
    for m in sorted({m for x in tensors for m in (*x.shape, x.numel()) if m > 2}):
        guesses.setdefault(m, f"is it a sum where a mean over {m} is meant?")
        guesses.setdefault(1 / m, f"is it a mean over {m} where a sum is meant?")
        guesses.setdefault(m / (m - 1), f"does it divide by {m} − 1 where {m} is meant?")
        guesses.setdefault((m - 1) / m, f"does it divide by {m} where {m} − 1 is meant?")
    nearest = min(guesses, key=lambda guess: abs(factor / guess - 1))
    if abs(factor / nearest - 1) < min(accuracy, abs(nearest - 1) / 4):
        return guesses[nearest]
    return "is a constant factor wrong" + (", or a term?" if elements == 1 else "?")
