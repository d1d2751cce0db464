"""What a gradient check found."""

from dataclasses import dataclass, field

from ..support.text import Grid, printable, prints_anywhere
from .diagnosis import Element, Verdict

SOURCES = FORWARD_PASS, AUTOGRAD, FORMULA, JVP, SECOND_ORDER = (
    "forward pass",
    "autograd",
    "formula",
    "jvp",
    "second order",
)


@dataclass(frozen=True)
class Ruling:
    """The verdict on what one source claims for one input, or else for one output."""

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
        return "wrong" if self.findings else "inconclusive" if self.inconclusive else "ok"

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


def report_on(rulings: list[Ruling], against: str) -> Report:
    report = Report([], [], {}, against)
    doubted: dict[str, dict[str, None]] = {}  # each doubt, and the names that it is about
    for ruling in sorted(rulings, key=lambda ruling: SOURCES.index(ruling.source)):
        name = ruling.name
        source = ruling.source
        verdict = ruling.verdict
        outcome = verdict.kind or ("inconclusive" if verdict.doubt else "ok")
        report.outcomes.setdefault(name, {})[source] = outcome
        if verdict.kind:
            details = verdict.cause, verdict.factor, verdict.elements, ruling.where
            report.findings.append(Finding(verdict.kind, ruling.position, name, source, *details))
        elif verdict.doubt:
            subject = "the gradient" if source == SECOND_ORDER else "the function"
            origin = f" Its gradient stops being finite in {ruling.where}." if ruling.where else ""
            doubted.setdefault(f"{subject} {verdict.doubt}{origin}", {})[name] = None
    for doubt, names in doubted.items():
        everywhere = len(names) == len(report.outcomes)
        report.inconclusive.append(doubt if everywhere else f"in {', '.join(names)}, {doubt}")
    return report
