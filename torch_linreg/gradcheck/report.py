"""What a gradient check found."""

from dataclasses import dataclass, field

from torch import Tensor

from ..support.text import Grid, printable
from .diagnosis import Element


@dataclass(frozen=True)
class Finding:
    kind: str  # scale, sign, transposed, shape, missing, nonfinite, partial or mismatch
    input: int  # its position among the inputs, or among a module's parameters
    name: str
    source: str  # which disagrees with the numerical differences: "autograd" or "formula"
    cause: str
    factor: float | None = None  # claimed / true, where that is one number
    elements: list[Element] = field(default_factory=list)  # the first few wrong ones

    def __str__(self) -> str:
        wrong = (f"{list(e.index)} is {e.claimed:.6g}, not {e.true:.6g}." for e in self.elements)
        return " ".join([f"{self.name}, {self.source}: {self.cause}", *wrong])


@dataclass(repr=False)
class Report:
    findings: list[Finding] = field(default_factory=list)
    inconclusive: list[str] = field(default_factory=list)  # the causes
    outcomes: dict[str, dict[str, str]] = field(default_factory=dict)  # input → source → outcome
    gradients: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # of a scalar function

    @property
    def status(self) -> str:
        return "wrong" if self.findings else "inconclusive" if self.inconclusive else "ok"

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        sources = next(iter(self.outcomes.values()), {})
        rows = [[name, *row.values()] for name, row in self.outcomes.items()]
        doubts = [f"Inconclusive: {cause}" for cause in self.inconclusive]
        title = f"Gradients against numerical differences: {self.status}"
        remarks = map(printable, [*map(str, self.findings), *doubts])
        return str(Grid(["", *sources], rows, title, "\n".join(remarks)))
