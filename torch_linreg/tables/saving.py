"""A TableModel's fields in a file. docs/saved-models.md describes the format."""

import re
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ..costs import named
from ..fitting.result import Line
from ..fitting.summary import Summary
from ..stats.dependencies import Dependencies
from ..stats.intervals import BY_TERM, CoefficientTable, Uncertainty
from ..support.archives import read_archive, write_archive
from ..support.files import PathLike
from ..support.text import Grid
from .encode.features import Categorical, Input, Numeric, Product, Spline
from .formula.expressions import columns_of

FORMAT_VERSION = 2
DEPENDENCIES = ("columns", "forth", "back", "slack", "drift")
STATISTICS = (*BY_TERM, "f", "f_p")


def write_model(path: PathLike, fields: dict[str, Any]) -> None:
    description = dict(fields)
    arrays = asdict(description.pop("line")) | asdict(description.pop("dependencies"))
    description["features"] = list(map(asdict, fields["features"]))
    description["inputs"] = list(map(asdict, fields["inputs"]))
    description["cost"] = fields["cost"] and str(fields["cost"])
    description["few_rows"] = arrays.pop("few_rows")
    if fields["uncertainty"]:
        description["uncertainty"] = scalars = asdict(fields["uncertainty"])
        arrays |= {name: scalars.pop(name) for name in ("root", "row_sd")}
    if fields["findings"]:
        description["findings"] = findings = asdict(fields["findings"])
        arrays |= {name: np.asarray(findings["table"].pop(name)) for name in STATISTICS}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    write_archive(path, "model", FORMAT_VERSION, description, tensors)


def read_model(path: PathLike) -> dict[str, Any]:
    version, description, tensors = read_archive(path, "model", FORMAT_VERSION)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    if version == 1:
        _migrate_from_1(description, arrays)
    fields: dict[str, Any] = description
    fields["cost"] = fields["cost"] and named(fields["cost"])
    fields["line"] = Line(arrays.pop("centre"), arrays.pop("level"), arrays.pop("coef"))
    ties = {name: arrays.pop(name) for name in DEPENDENCIES}
    fields["dependencies"] = Dependencies(**ties, few_rows=fields.pop("few_rows"))
    fields["features"] = list(map(_feature, fields["features"]))
    fields["inputs"] = [Input(**column) for column in fields["inputs"]]
    for expression in fields["outcome"], *fields["derived"].values():
        columns_of(expression)  # which refuses all but the known functions
    if findings := fields["findings"]:
        table = CoefficientTable(**findings["table"], **{n: arrays.pop(n) for n in STATISTICS})
        grids = [Grid(**grid) for grid in findings["grids"]]
        fields["findings"] = Summary(grids, findings["status"], findings["notes"], table)
    fields["uncertainty"] = fields["uncertainty"] and Uncertainty(**arrays, **fields["uncertainty"])
    return fields


def _feature(fields: dict[str, Any]) -> Any:
    if "factors" in fields:
        return Product(list(map(_feature, fields["factors"])))
    kind = Categorical if "levels" in fields else Spline if "knots" in fields else Numeric
    return kind(**fields)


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
        else:
            written = {key: feature.pop(key) for key in ("kind", "style", "unit")}
            description["inputs"].append({"name": feature["name"], "bounds": [], **written})
    none, scalars = np.empty((0, 0)), description["uncertainty"]
    root, back = arrays.get("root", none), arrays.get("back", none)
    slack = arrays.get("slack", np.empty(0))
    tied = np.flatnonzero(np.isfinite(slack))
    arrays |= {"columns": tied - 1, "forth": root[tied], "back": back[:, tied]}
    rows = scalars["degrees_of_freedom"] + root.shape[1] if scalars else 0
    # Its `back` came through a Gram matrix, whose rounding grows as the condition number squared.
    spread = np.linalg.norm(back, axis=0)
    rounding = 1e-14 * np.square(spread[:, None] * root).sum() * spread[tied] / max(rows, 1) ** 0.5
    arrays["slack"] = arrays["drift"] = slack[tied] + rounding
    description["few_rows"] = rows < len(arrays["centre"]) + bool(root[:1].any())
