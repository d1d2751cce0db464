"""A table's model holds the fitted encoding and coefficients, and predicts from a new table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..costs import RowCost
from ..errors import InputError, option, plain_memory_errors
from ..families import Family
from ..fitting.predictor import Predictor
from ..fitting.summary import Summary, note_on_intervals
from ..stats.intervals import CoefficientTable, Uncertainty, require_level
from ..stats.weights import WeightsAre
from ..support.files import PathLike
from ..support.limits import LIMITS
from ..support.tensors import Floats
from ..support.text import Grid, listed, prints_anywhere
from .cells.columns import Columns, refuse_missing_codes
from .cells.missing_codes import applies_to, with_nulls
from .cells.values import Labels, read_values
from .encode.features import Categorical, Feature, Input, Spline, encode, factors_of
from .encode.levels import recover_spellings
from .exports import Exportable
from .formula.expressions import Expression, back_transform, columns_of, evaluate
from .options import ReadOptions
from .read.folders import open_table
from .read.formats import Data
from .saving import read_model, write_model
from .table import CellBatch, Table, WantedColumns, quote_cell


@prints_anywhere
class Predictions(NamedTuple):
    """Each array has an entry for each input row, which is NaN or None if there is no answer."""

    prediction: NDArray[Any]  # a value, a probability or a rate; or under softmax, a class
    lower: Floats | None  # with an interval
    upper: Floats | None
    notices: list[str]
    classes: NDArray[np.object_] | None  # the likeliest, from a classifier
    probabilities: dict[str, Floats] | None  # of each class


@dataclass(frozen=True, repr=False)
class TableModel(Exportable):
    """A model holds all that is needed to predict from a table, and is what gets saved."""

    target: str
    formula: str | None  # as it was typed, and only to be shown
    outcome: Expression  # what the target is, of the table's columns
    places: int  # how many columns the table had, if it had no header; else 0
    na: list[str]  # the values that were declared missing
    inputs: list[Input]
    derived: dict[str, Expression]  # the variables that are not simply columns
    features: list[Feature]
    classes: list[str] | None  # of a classifier
    intercept: Any  # a float; under softmax, a list with one for each class
    predictor: Predictor
    uncertainty: Uncertainty | None
    obstacle: str | None  # why there is no uncertainty
    weights: str | None  # the name of the weight column
    weights_are: WeightsAre | None
    has_intercept: bool
    uneven: bool  # whether the rows' variances are thought to differ, as intervals do not allow
    findings: Summary | None = None

    @property
    def cost(self) -> RowCost | None:
        """Return the cost, or None for the user's own, which a file does not hold."""
        return self.predictor.cost

    @property
    def family(self) -> Family:
        return self.predictor.family

    @property
    def terms(self) -> list[str]:
        return [term for feature in self.features for term in feature.terms]

    @property
    def precision_column(self) -> str | None:
        """Return the weight column's name, if it bears on how much a new row varies."""
        return self.weights if self.weights_are == "precision" else None

    @property
    def is_softmax(self) -> bool:
        """Return whether the model has coefficients for each class."""
        return self.family.has_output_per_class

    @property
    def coefficients(self) -> dict[str, Any]:
        """Return each term's coefficient. Under softmax there is such a dict for each class."""
        each = [dict(zip(self.terms, row, strict=True)) for row in self.predictor.coef.tolist()]
        return dict(zip(self.classes or (), each, strict=True)) if len(each) > 1 else each[0]

    @plain_memory_errors()
    def predict(self, data: Data, interval: float | None = None, **reading: Any) -> Predictions:
        """Predict each row of a path or DataFrame. `reading` takes the fields of ReadOptions."""
        run = TablePredictions(self, data, ReadOptions(**reading), interval)
        return self.predictions(np.concatenate([values for _, values in run]), run.notices)

    def predictions(self, values: Floats, notices: list[str]) -> Predictions:
        """Build the Predictions from the values that a TablePredictions yields."""
        if self.classes is None:
            has_bounds = values.shape[1] > 1
            lower = values[:, 1] if has_bounds else None
            upper = values[:, 2] if has_bounds else None
            return Predictions(values[:, 0], lower, upper, notices, None, None)
        chosen = np.array(self.classes, dtype=object)[self.predictor.likeliest(values)[:, 0]]
        chosen[np.isnan(values[:, 0])] = None
        several = values.shape[1] > 1
        probabilities = values if several else np.c_[1 - values, values]
        each = dict(zip(self.classes, probabilities.T, strict=True))
        return Predictions(chosen if several else values[:, 0], None, None, notices, chosen, each)

    def has_unseen_level(self, labels: dict[str, Labels]) -> NDArray[np.bool_]:
        """Mark the rows that get no interval, as the fit says nothing of their level's effect."""
        text = (factor for factor in factors_of(self.features) if isinstance(factor, Categorical))
        unseen = [factor.positions(labels[factor.name]) < 0 for factor in text]
        return np.asarray(np.any(unseen, axis=0))

    def expected(self, h: Floats) -> Floats:
        """Return the predictions for the linear predictor h, in the target's own units."""
        return back_transform(self.outcome, self.family.expected(h))

    def summary(self) -> Summary:
        """Return the summary of the fit. A file of format 1 has only the coefficients."""
        if self.findings:
            return self.findings
        table = self.coefficients_only()
        rows = [[term, f"{w:.7g}"] for term, w in zip(table.terms, table.estimate, strict=True)]
        status = "The file holds no statistics. Fit it again to have them."
        return Summary([Grid(["", "coefficient"], rows, self.target)], status, [], table)

    def coefficients_only(self) -> CoefficientTable:
        """Return the table of coefficients with NaN for every statistic."""
        terms = ["(intercept)", *self.terms]
        estimate = np.append(self.intercept, self.predictor.coef)
        if not self.has_intercept:
            terms = terms[1:]
            estimate = estimate[1:]
        return CoefficientTable.of(terms, estimate, estimate * np.nan, np.nan, 0.95)

    def save(self, path: PathLike) -> None:
        write_model(path, self._without_rows() if self.predictor.dependencies.few_rows else self)

    def _without_rows(self) -> "TableModel":
        """Leave out the mean and the span of few rows, from which each could be worked out."""
        level = np.array(self.intercept, dtype=float, ndmin=1)
        given = self.predictor
        dependencies = given.dependencies.without_span()
        hidden = Predictor(np.zeros_like(given.centre), level, given.coef, dependencies, given.cost)
        return replace(
            self,
            predictor=hidden,
            uncertainty=None,
            obstacle=self.obstacle or "it had fewer distinct rows than coefficients",
        )


def load(path: PathLike) -> TableModel:
    """Load a model that `save` or the command wrote, on any device."""
    try:
        return TableModel(**read_model(path))
    except (LookupError, TypeError) as error:
        raise InputError(
            f"{path} does not describe a model as any release does ({error!r}). Fit it again."
        ) from None


class TablePredictions:
    """This yields each batch of a table with its predictions, and collects notices.

    The predictions have shape (n, 1), or (n, 3) with bounds, or a column for each class.
    """

    def __init__(
        self, model: TableModel, data: Data, options: ReadOptions, interval: float | None
    ) -> None:
        if interval is not None:
            require_level(interval)
            if model.uncertainty is None:
                raise InputError(
                    f"This model has no intervals: {model.obstacle}. Drop {option('interval')}."
                )
        factors = factors_of(model.features)
        self.categoricals = list(
            {f.name: f for f in factors if isinstance(f, Categorical)}.values()
        )
        needed = [column.name for column in model.inputs] + [f.name for f in self.categoricals]
        needed += columns_of(model.outcome)
        wanted = WantedColumns(needed, predicting=True, headerless=bool(model.places))
        table = open_table(data, replace(options, na=[*options.na, *model.na]), wanted)
        _require_same_width(model, table)
        self.model = model
        self.table = table
        self.interval = interval
        precision = model.precision_column
        self.weights = precision if interval and table.has(precision or "") else None
        self.splines = {f.name: f.knots for f in factors if isinstance(f, Spline)}

        typed = {column.name: (column.kind, column.style) for column in model.inputs}
        if self.weights:
            typed.setdefault(self.weights, ("number", None))
        names = list(dict.fromkeys([*typed, *(feature.name for feature in self.categoricals)]))
        found = table.find_each(names, [n for n in columns_of(model.outcome) if n not in names])
        self.names = dict(zip(names, found, strict=True))
        remembered = [entry for entry in model.na if applies_to(table, entry)]
        columns = Columns(table, replace(options, na=[*options.na, *remembered]), unchanged=True)
        self.styles = {
            name: columns.style(self.names[name], kind, codes=False, usual=usual)
            for name, (kind, usual) in typed.items()
        }
        for column in model.inputs:
            columns.require_unit(self.names[column.name], column.unit)
        refuse_missing_codes(
            columns, {self.names[c.name]: c.bounds for c in model.inputs if c.bounds}
        )
        self.spellings = {
            f.name: recover_spellings(f, self.names[f.name], table, columns.batches)
            for f in self.categoricals
        }
        each = (columns.profiles[self.names[column.name]].precision for column in model.inputs)
        self.precision = np.full(len(model.predictor.centre), max(each, default=0.0))
        self.batches = columns.batches
        self.na = columns.na
        self.reading_notices = [
            *columns.notices,
            *(n for s in self.styles.values() for n in s.notices),
        ]
        self.reading_notices += [n for found in self.spellings.values() for n in found.notices]

        self.unseen: dict[str, dict[str, None]] = {}
        self.beyond = Counter[str]()  # the rows outside each spline's range
        self.empty = 0  # rows with a missing value
        self.unbounded = 0  # rows with no positive weight
        self.broken = 0  # rows that break a dependency
        self.breached: set[int] = set()  # the terms in which rows broke a dependency

    def __iter__(self) -> Iterator[tuple[CellBatch, Floats]]:
        size = max(LIMITS.encoded_batch // (len(self.model.predictor.centre) or 1), 256)
        for start, cells in self.batches:
            for offset in range(0, len(cells), size):
                batch = CellBatch(start + offset, cells.slice(offset, size))
                yield batch, self._predict(batch)

    def _predict(self, batch: CellBatch) -> Floats:
        model = self.model
        cells = with_nulls(batch.cells.select(list(self.names.values())), self.na)
        cells = cells.rename_columns(list(self.names))
        numbers = self._with_derived(read_values(cells, self.styles), batch)
        labels = {name: own.labels(cells[name]) for name, own in self.spellings.items()}
        X = np.zeros((len(cells), len(model.predictor.centre)), order="F")
        encode(model.features, numbers, labels, X)
        X[~np.isfinite(X).all(axis=1)] = np.nan
        found = model.predictor(X, self.precision)
        prediction = found.determined
        self.empty += int(np.isnan(found.h[:, 0]).sum())
        self.broken += int(found.is_broken.sum())
        self.breached.update(
            model.predictor.dependencies.columns[found.breaches.any(axis=0)].tolist()
        )
        self._note_unseen(labels, ~np.isnan(prediction[:, 0]))
        if self.interval is None or model.uncertainty is None:
            return model.expected(prediction)
        weights = numbers[self.weights] if self.weights else None
        margin = model.uncertainty.half_width(found.centred, self.interval, weights)
        self.unbounded += int((np.isnan(margin) & ~np.isnan(prediction)).sum())
        margin[found.is_broken | model.has_unseen_level(labels)] = np.nan
        return model.expected(np.hstack([prediction, prediction - margin, prediction + margin]))

    def _with_derived(self, columns: dict[str, Floats], batch: CellBatch) -> dict[str, Floats]:
        """Add the variables that the formula computes, and count the rows outside each spline."""
        every = np.ones(len(batch.cells), dtype=bool)
        cell_error = self.table.errors_from(batch.start)
        derived = self.model.derived.items()
        found = {name: evaluate(name, how, columns, every, cell_error) for name, how in derived}
        for name, (least, *_, most) in self.splines.items():
            self.beyond[name] += int(((found[name] < least) | (found[name] > most)).sum())
        return columns | found

    def _note_unseen(self, labels: dict[str, Labels], predicted: NDArray[np.bool_]) -> None:
        for feature in self.categoricals:
            found = labels[feature.name]
            for at in np.unique(found.indices[predicted & (feature.positions(found) < 0)])[:20]:
                self.unseen.setdefault(feature.name, {})[quote_cell(found.spellings[at])] = None

    @property
    def notices(self) -> list[str]:
        effects = "effects, and no interval" if self.interval else "effects"
        notices = self.reading_notices + [
            f"{name!r} has levels unseen in the fit, which get the mean of the known levels' "
            f"{effects}: {listed(list(levels), 5)}."
            for name, levels in self.unseen.items()
        ]
        notices += [
            f"Rows beyond the fitted range of {name}, where its curve is a guess: {rows:,}."
            for name, rows in (+self.beyond).items()
        ]
        if self.empty:
            notices.append(
                f"Rows with a missing number or level, and so no prediction: {self.empty:,}."
            )
        if self.broken:
            owners = [feature.name for feature in self.model.features for _ in feature.terms]
            names = dict.fromkeys(repr(owners[term]) for term in sorted(self.breached))
            outcome = "get no prediction, as any value would fit"
            if self.model.predictor.dependencies.few_rows:
                outcome = "rest on the smallest coefficients that fit"
            notices.append(
                f"Rows that break a dependency which held in the fit, and so {outcome}: "
                f"{self.broken:,}, in {listed(list(names), 5)}. Fit again with {option('drop')} "
                f"for a constant or redundant column, or with a small {option('l2')}."
            )
        if not self.model.predictor.dependencies.has_span:
            notices.append(
                "The fit had fewer rows than coefficients, so predictions for new rows rest on the "
                f"smallest coefficients that fit. Fit again with a small {option('l2')}."
            )
        if self.unbounded:
            notices.append(f"Rows with no positive weight, and so no interval: {self.unbounded:,}.")
        weights = self.model.precision_column
        if self.interval and weights and not self.weights:
            notices.append(f"Without {weights!r}, intervals are for rows of mean weight.")
        if self.interval and self.model.uneven:
            notices.append(note_on_intervals())
        return notices


def _require_same_width(model: TableModel, table: Table) -> None:
    """Check the width of a table with no header, where a column more or less moves the others."""
    target_was_last = list(columns_of(model.outcome)) == [str(model.places)]
    width = len(table.columns)
    is_alike = width == model.places or (target_was_last and width == model.places - 1)
    if model.places and table.headerless and not is_alike:
        raise InputError(
            f"{table.source} has {width:,} columns and no header, and the fitted table had "
            f"{model.places:,}. Keep every column in its place, if only as an empty one, or add a "
            f"header of the places that they had and give {option('header', True)}."
        )
