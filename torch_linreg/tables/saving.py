"""Write a TableModel's fields to a file, and read them back.

docs/saved-models.md describes the format. The lists below are the file's layout. A field that is
renamed or added in Python does not reach the file unless they change, and a change to them is a new
format, with a migration from the last.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..costs import RowCost, named
from ..errors import InputError
from ..fitting.predictor import Predictor
from ..fitting.summary import Summary
from ..stats.dependencies import Dependencies
from ..stats.intervals import CoefficientTable, Uncertainty
from ..support.files import PathLike, read_archive, write_archive
from ..support.text import Grid
from .encode.features import Categorical, Input, Numeric, Product, Spline
from .formula.expressions import columns_of

FORMAT_VERSION = 3

# The keys of the description whose values are stored as they are.
PLAIN = (
    "target",
    "formula",
    "outcome",
    "derived",
    "places",
    "na",
    "classes",
    "intercept",
    "has_intercept",
    "weights",
    "weights_are",
    "obstacle",
    "uneven",
)

# The keys of the objects within the description.
KEYS: dict[type, tuple[str, ...]] = {
    Input: ("name", "kind", "style", "unit", "bounds"),
    Numeric: ("name", "degree", "fill", "indicator", "centre", "complement"),
    Spline: ("name", "knots", "degree", "fill", "indicator"),
    Categorical: ("name", "levels", "shares", "reference", "verbatim", "counts", "missing"),
    Uncertainty: ("mean_weight", "degrees_of_freedom"),
    Grid: ("header", "rows", "title", "footer"),
    CoefficientTable: ("terms", "targets"),
}

# The names of the tensors.
TENSORS: dict[type, tuple[str, ...]] = {
    Predictor: ("centre", "level", "coef"),
    Dependencies: ("columns", "forth", "back", "slack", "drift"),
    Uncertainty: ("root", "row_sd"),
    CoefficientTable: ("estimate", "stderr", "t", "p", "lower", "upper", "f", "f_p"),
}


def write_model(path: PathLike, model: Any) -> None:
    findings = model.findings
    dependencies = model.predictor.dependencies
    description = _attributes(model, PLAIN) | {
        "cost": model.cost and _name_of(model.cost),
        "inputs": list(map(_described, model.inputs)),
        "features": list(map(_described, model.features)),
        "few_rows": dependencies.few_rows,
        "uncertainty": model.uncertainty and _described(model.uncertainty),
        "findings": findings and _described(findings),
    }
    tensors = dict[str, torch.Tensor]()
    for part in model.predictor, dependencies, model.uncertainty, findings and findings.table:
        if part is not None:
            arrays = _attributes(part, TENSORS[type(part)])
            tensors |= {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}
    write_archive(path, "model", FORMAT_VERSION, description, tensors)


def _name_of(cost: RowCost) -> str:
    """A file has only the cost's name, so that must lead back to the same class."""
    with suppress(InputError):
        if type(named(str(cost))) is type(cost):
            return str(cost)
    raise InputError(
        f"The model cannot be saved, because the name {str(cost)!r} does not lead back to its "
        "cost. Give that class a name of its own, and at most one setting, which is a number."
    )


def _described(part: Any) -> dict[str, Any]:
    if isinstance(part, Product):
        return {"factors": list(map(_described, part.factors))}
    if isinstance(part, Summary):
        return {
            "grids": list(map(_described, part.grids)),
            "status": part.status,
            "notes": part.notes,
            "table": _described(part.table),
        }
    return _attributes(part, KEYS[type(part)])


def _attributes(part: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(part, name) for name in names}


def read_model(path: PathLike) -> dict[str, Any]:
    """Read a saved model of any format, and return the arguments of TableModel."""
    version, description, tensors = read_archive(path, "model", FORMAT_VERSION)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    if version == 1:
        _migrate_from_1(description, arrays)
    if version <= 2:
        _migrate_from_2(description)
    for expression in description["outcome"], *description["derived"].values():
        columns_of(expression)  # which refuses all but the known functions
    uncertainty = description["uncertainty"]
    findings = description["findings"]
    dependencies = _built(Dependencies, {}, arrays, few_rows=description["few_rows"])
    cost = description["cost"] and named(description["cost"])
    return _entries(description, PLAIN) | {
        "inputs": [_built(Input, column, arrays) for column in description["inputs"]],
        "features": list(map(_feature, description["features"])),
        "predictor": _built(Predictor, {}, arrays, dependencies=dependencies, cost=cost),
        "uncertainty": uncertainty and _built(Uncertainty, uncertainty, arrays),
        "findings": findings and _summary(findings, arrays),
    }


def _built(kind: type, stored: Mapping[str, Any], arrays: Mapping[str, Any], **more: Any) -> Any:
    fields = _entries(stored, KEYS.get(kind, ())) | _entries(arrays, TENSORS.get(kind, ()))
    return kind(**fields, **more)


def _entries(stored: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: stored[name] for name in names}


def _feature(stored: dict[str, Any]) -> Any:
    if "factors" in stored:
        return Product(list(map(_feature, stored["factors"])))
    if "levels" in stored:
        return _built(Categorical, stored, {})
    return _built(Spline if "knots" in stored else Numeric, stored, {})


def _summary(stored: dict[str, Any], arrays: Mapping[str, Any]) -> Summary:
    grids = [_built(Grid, grid, arrays) for grid in stored["grids"]]
    table = _built(CoefficientTable, stored["table"], arrays)
    return Summary(grids, stored["status"], stored["notes"], table)


def _migrate_from_2(description: dict[str, Any]) -> None:
    """Format 2 took weights for counts under a likelihood, and a blank for a level of its own."""
    for feature in description["features"]:
        for factor in feature.get("factors", [feature]):
            if "levels" in factor:
                factor["missing"] = None
    is_a_likelihood = description["cost"] in ("logistic", "softmax", "poisson")
    meaning = "counts" if is_a_likelihood else "precision"
    description["weights_are"] = meaning if description["weights"] else None


def _interval_from_1(level: str) -> str:
    """Format 1 named an interval by its ends alone. pandas closes it on the right unless told."""
    return re.sub(r"^\{'left': (.+), 'right': (.+)\}$", r"(\1, \2]", level)


def _migrate_from_1(description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Format 1 kept dependencies only beside its uncertainty, over (1, x), as a finite slack."""
    description |= {"cost": "squares", "classes": None, "inputs": [], "derived": {}}
    description |= {"outcome": description["target"], "formula": None, "findings": None}
    description |= {"has_intercept": bool(description["intercept"]), "uneven": False}
    description |= {"places": 0, "na": []}
    for feature in description["features"]:
        if "levels" in feature:
            feature["levels"] = list(map(_interval_from_1, feature["levels"]))
            feature |= {"verbatim": False, "counts": []}
        else:
            feature |= {"centre": 0.0, "complement": False}
            written = {key: feature.pop(key) for key in ("kind", "style", "unit")}
            description["inputs"].append({"name": feature["name"], "bounds": [], **written})
    none = np.empty((0, 0))
    scalars = description["uncertainty"]
    root = arrays.get("root", none)
    back = arrays.get("back", none)
    slack = arrays.get("slack", np.empty(0))
    tied = np.flatnonzero(np.isfinite(slack))
    arrays |= {"columns": tied - 1, "forth": root[tied], "back": back[:, tied]}
    rows = scalars["degrees_of_freedom"] + root.shape[1] if scalars else 0
    # Its `back` came through a Gram matrix, whose rounding grows as the condition number squared.
    spread = np.linalg.norm(back, axis=0)
    rounding = 1e-14 * np.square(spread[:, None] * root).sum() * spread[tied] / max(rows, 1) ** 0.5
    arrays["slack"] = slack[tied] + rounding
    arrays["drift"] = arrays["slack"]
    intercepts = 1 if root[:1].any() else 0
    description["few_rows"] = rows < len(arrays["centre"]) + intercepts
