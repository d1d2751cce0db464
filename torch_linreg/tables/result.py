"""What fitting a table gives, whether by `fit` or by a literal run of the loop."""

import math
from dataclasses import dataclass
from typing import Any, cast

from ..fitting.result import Fit
from ..fitting.summary import Summary, status_line
from ..history import History
from ..stats.squares import OfSquares
from ..stats.variances import Robust
from ..support.files import PathLike, require_writable
from ..support.text import Grid, number
from .holdout import Holdout
from .model import Predictions, TableModel
from .read.formats import Data


@dataclass(frozen=True, repr=False)
class TableFit:
    model: TableModel  # where the run ended
    history: History
    converged: bool
    fit: Fit  # the statistics, with the terms as its columns
    rows_used: int
    rows_dropped: int
    missing: dict[str, int]  # how many of the dropped rows lack each column
    holdout: Holdout | None
    notices: list[str]
    path: PathLike | None  # where the table was read from
    literal: bool = False  # whether the run was `train`'s, with `fit` as the minimum to reach

    @property
    def at_fit(self) -> bool:
        """Whether the statistics of `fit` are those of `model`."""
        return self.converged or not self.literal

    @property
    def r2(self) -> float:
        if not self.literal:
            return float(self.fit.r2)
        spread = cast(OfSquares, self.fit.variances).target_sd.item() or math.nan
        return 1 - 2 * self.history.final_cost / spread**2

    @property
    def caveats(self) -> list[str]:
        """The notices on the table, and then those on the numbers."""
        short = [f"No standard errors, tests or intervals: {self.model.obstacle}."]
        return self.notices + (self.fit.notes if self.at_fit else short)

    def predict(self, data: Data, interval: float | None = None, **reading: Any) -> Predictions:
        return self.model.predict(data, interval, **reading)

    def save(self, path: PathLike) -> None:
        require_writable(path, [self.path] if self.path else [])
        self.model.save(path)

    def summary(self, *, robust: Robust = None, caveats: bool = True) -> Summary:
        found = self.fit.summary(robust=robust)
        grids, status = found.grids, found.status
        if self.literal:
            outcome = "Converged" if self.converged else "Not converged"
            status = status_line(outcome, len(self.history), self.fit.device, self.rows_used)
        if not self.at_fit:
            (grid,) = grids
            reached = [self.model.intercept, *self.model.coefficients.values()][-len(grid.rows) :]
            rows = [[row[0], f"{w:.7g}", row[1]] for row, w in zip(grid.rows, reached, strict=True)]
            footer = f"R² {number(self.r2, '.6f')}, and {number(self.fit.r2, '.6f')} at the minimum"
            grids = [Grid(["", "coefficient", "at the minimum"], rows, footer=footer)]
        notes = [str(self.holdout)] * bool(self.holdout) + self.caveats * caveats
        return Summary(grids, status, notes + [n for n in found.notes if n not in self.fit.notes])

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
