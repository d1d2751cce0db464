"""Hold the result of fitting a table, and add to its summary what is not said of every fit."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ..fitting.result import Fit
from ..fitting.summary import Summary, status_line
from ..history import History
from ..stats.intervals import CoefficientTable, JointTest
from ..stats.squares import SquaresStatistics
from ..stats.statistics import Robust
from ..support.files import PathLike, require_writable
from ..support.text import Grid, listed, number, p_value
from .checking.diagnostics import Diagnostics, residual_notices
from .checking.holdout import Holdout
from .encode.features import Categorical, Feature, factors_of
from .exports import Exportable
from .formula.expressions import format_expression, untransformed
from .model import Predictions, TableModel
from .read.formats import Data

MAX_RARE = 30  # levels that a note names


@dataclass(frozen=True, repr=False)
class TableFit(Exportable):
    """This is what `fit_table` returns: the model, its statistics and the notices on the table."""

    model: TableModel  # where the run ended
    history: History
    converged: bool
    fit: Fit  # the statistics, with the terms as its columns
    rows_used: int
    rows_dropped: int
    missing: dict[str, int]  # how many of the dropped rows lack each column
    holdout: Holdout | None
    diagnostics: Diagnostics | None
    notices: list[str]
    path: PathLike | None  # where the table was read from
    plain_descent: bool = False  # whether the run was `train`'s, with `fit` as the minimum to reach

    @property
    def has_statistics(self) -> bool:
        """Return whether the statistics of `fit` are those of `model`."""
        return self.converged or not self.plain_descent

    @property
    def scored_holdout(self) -> Holdout | None:
        """Return the holdout, if any of its rows was scored."""
        return self.holdout if self.holdout and self.holdout.rows else None

    @property
    def r2(self) -> float:
        if not self.plain_descent:
            return float(self.fit.r2)
        spread = cast(SquaresStatistics, self.fit.statistics).target_sd.item() or math.nan
        return 1 - 2 * self.history.final_cost / spread**2

    @property
    def caveats(self) -> list[str]:
        """Return the notices on the table, and then those on the numbers."""
        return self.notices + self._fit_notes

    @property
    def _fit_notes(self) -> list[str]:
        short = [f"No standard errors, tests or intervals: {self.model.obstacle}."]
        return self.fit.notes if self.has_statistics else short

    def inference(self, level: float = 0.95, robust: Robust = None) -> CoefficientTable:
        return self.fit.inference(level, robust)

    def test(self, terms: str | Sequence[str], robust: Robust = None) -> JointTest:
        """Test that these terms are all zero. A column or interaction stands for all its terms."""
        names = [terms] if isinstance(terms, str) else terms
        chosen = [term for name in names for term in _terms_named(self.model, str(name))]
        return cast(JointTest, self.fit.test(chosen, robust))

    def predict(self, data: Data, interval: float | None = None, **reading: Any) -> Predictions:
        return self.model.predict(data, interval, **reading)

    def save(self, path: PathLike) -> None:
        require_writable(path, [self.path] if self.path else [])
        self.model.save(path)

    def summary(self, *, robust: Robust = None, caveats: bool = True) -> Summary:
        found = self._summary_to_save(robust) if robust else self.model.summary()
        known = self.caveats
        if caveats:
            return replace(found, notes=list(dict.fromkeys(found.notes + known)))
        return replace(found, notes=[note for note in found.notes if note not in known])

    def with_summary(self) -> "TableFit":
        """Return a copy whose model carries the summary, so that it is saved too."""
        return replace(self, model=replace(self.model, findings=self._summary_to_save(None)))

    def _summary_to_save(self, robust: Robust) -> Summary:
        """Build the summary to save, less the notices that may quote cells and paths."""
        found = self._full_summary(robust) if self.has_statistics else self._unconverged_summary()
        notes = [self.holdout.describe()] if self.holdout else []
        notes += [*found.notes, *_model_notes(self.model)]
        status = found.status
        if self.plain_descent:
            outcome = "Converged" if self.converged else "Not converged"
            status = status_line(outcome, len(self.history), self.fit.device, self.rows_used)
        status = f"{status.removesuffix('.')} ({self.rows_dropped:,} dropped)."
        return replace(found, status=status, notes=notes)

    def _full_summary(self, robust: Robust) -> Summary:
        found = self.fit.summary(robust=robust)
        *others, last = found.grids
        checks = self.diagnostics.describe(self.rows_used) if self.diagnostics else ""
        lines = [_subject_line(self.model), last.footer, _information_criteria(self.fit), checks]
        last = replace(last, footer="\n".join(filter(None, lines)))
        by_column = _columns_grid(self.model, column_tests(self.model, self.fit, robust))
        notes = found.notes + residual_notices(self.fit, self.diagnostics)
        return replace(found, grids=[*others, last, *by_column], notes=notes)

    def _unconverged_summary(self) -> Summary:
        """Compare the coefficients at which plain descent ended with those at the minimum."""
        table = self.model.coefficients_only()
        best = self.fit.inference().estimate
        each = zip(table.terms, table.estimate, best, strict=True)
        rows = [[term, f"{reached:.7g}", number(least, ".7g")] for term, reached, least in each]
        footer = f"R² {number(self.r2, '.6f')}, and {number(self.fit.r2, '.6f')} at the minimum"
        grid = Grid(
            ["", "coefficient", "at the minimum"],
            rows,
            footer=f"{_subject_line(self.model)}\n{footer}",
        )
        return Summary([grid], "", self._fit_notes, table)


def groups_of(features: list[Feature]) -> dict[str, list[str]]:
    """Return the terms of each variable or interaction that is more than one plain term."""
    groups = dict[str, list[str]]()
    for feature in features:
        groups.setdefault(feature.name, []).extend(feature.terms)
    return {name: terms for name, terms in groups.items() if terms != [name]}


def _terms_named(model: TableModel, name: str) -> list[str]:
    """Return the terms of a term, variable or interaction, named as in a formula or as printed."""
    known = {term: [term] for term in model.terms} | groups_of(model.features)
    alike = [own for own in known if _canonical(own) == _canonical(name)]
    return known.get(alike[0] if len(alike) == 1 else name, [name])


def _canonical(name: str) -> list[str]:
    """Return the factors of a name in a form that does not depend on how it was spelled."""
    text = re.sub(r"[\s`]|\bnp\.", "", name).replace("^", "**")
    return sorted(re.sub(r"^(C|factor)\(([^,]+).*\)$", r"\2", part) for part in text.split(":"))


def text_columns(model: TableModel) -> dict[str, Categorical]:
    """Return each text column's coding, preferring one that has a reference level."""
    factors = [f for f in factors_of(model.features) if isinstance(f, Categorical)]
    return {factor.name: factor for factor in sorted(factors, key=lambda f: f.reference)}


def column_tests(model: TableModel, fit: Fit, robust: Robust) -> dict[str, JointTest]:
    """Test each variable or interaction that has levels or several terms."""
    if not fit.can_test:
        return {}
    return {name: fit.test(own, robust) for name, own in groups_of(model.features).items()}


def _columns_grid(model: TableModel, tests: dict[str, JointTest]) -> Iterator[Grid]:
    """Yield the grid of each column's joint test and reference level, if any has either."""
    references = {name: f for name, f in text_columns(model).items() if f.reference}
    lines = {name: dict[str, str]() for name in [*tests, *references]}
    for name, test in tests.items():
        lines[name] |= {"together": test.describe(), "p": p_value(test.p)}
    for name, factor in references.items():
        lines[name] |= {"reference level": factor.levels[0], "its rows": f"{factor.counts[0]:,}"}
    header = list(dict.fromkeys(key for line in lines.values() for key in line))
    if header:
        rows = [[name, *(line.get(key, "") for key in header)] for name, line in lines.items()]
        yield Grid(["", *header], rows)


def _information_criteria(fit: Fit) -> str:
    named = {"log likelihood": fit.log_likelihood, "AIC": fit.aic, "BIC": fit.bic}
    return "   ".join(
        f"{name} {value:.3f}" for name, value in named.items() if math.isfinite(value)
    )


def _subject_line(model: TableModel) -> str:
    what = (
        f"formula {' '.join(model.formula.split())}" if model.formula else f"target {model.target}"
    )
    return f"{what}   weights {model.weights}" if model.weights else what


def seen_once(model: TableModel) -> list[str]:
    """Return the levels that only one fitted row has."""
    return [
        f"{name}={level}"
        for name, factor in text_columns(model).items()
        for level, rows in zip(factor.levels, factor.counts, strict=True)
        if rows == 1
    ]


def _model_notes(model: TableModel) -> Iterator[str]:
    if rare := seen_once(model):
        yield f"Levels seen only once, whose effects rest on that row: {listed(rare, MAX_RARE)}."
    own = untransformed(model.outcome)
    if own != model.outcome:
        kind = "quantile" if model.family.quantile else "median, not a mean"
        yield (
            f"The coefficients and statistics are of {model.target}. Predictions are turned back "
            f"to {format_expression(own)}, where each is a {kind}."
        )
