"""Save and load a TableModel. docs/saved-models.md describes the format."""

import re
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ..fitting.line import Line
from ..stats.dependencies import Dependencies
from ..stats.intervals import Uncertainty
from ..support.archives import read_archive, write_archive
from ..support.files import PathLike
from .encode.features import Categorical, Feature, Numeric
from .model import TableModel

FORMAT_VERSION = 2
DEPENDENCIES = ("columns", "forth", "back", "slack", "drift")


def save(model: TableModel, path: PathLike) -> None:
    arrays, scalars = asdict(model.line) | asdict(model.dependencies), None
    if model.uncertainty:
        scalars = asdict(model.uncertainty)
        arrays |= {name: scalars.pop(name) for name in ("root", "row_sd")}
    description = {
        "target": model.target,
        "features": [asdict(feature) for feature in model.features],
        "intercept": model.intercept,
        "few_rows": arrays.pop("few_rows"),
        "uncertainty": scalars,
        "obstacle": model.obstacle,
        "weights": model.weights,
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    write_archive(path, "model", FORMAT_VERSION, description, tensors)


def load(path: PathLike) -> TableModel:
    """Load a model that `save` or `torch-linreg fit --out` wrote, on any device."""
    version, description, tensors = read_archive(path, "model", FORMAT_VERSION)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    if version == 1:
        _migrate_from_1(description, arrays)
    line = Line(arrays.pop("centre"), arrays.pop("level"), arrays.pop("coef"))
    dependencies = Dependencies(
        **{name: arrays.pop(name) for name in DEPENDENCIES}, few_rows=description.pop("few_rows")
    )
    features: list[Feature] = [
        Categorical(**fields) if "levels" in fields else Numeric(**fields)
        for fields in description.pop("features")
    ]
    scalars = description.pop("uncertainty")
    uncertainty = Uncertainty(**arrays, **scalars) if scalars else None
    return TableModel(
        features=features,
        line=line,
        dependencies=dependencies,
        uncertainty=uncertainty,
        **description,
    )


def _interval_from_1(level: str) -> str:
    """Format 1 named an interval by its ends alone. pandas closes it on the right unless told."""
    return re.sub(r"^\{'left': (.+), 'right': (.+)\}$", r"(\1, \2]", level)


def _migrate_from_1(description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Format 1 kept dependencies only beside its uncertainty, over (1, x), as a finite slack."""
    for feature in description["features"]:
        if "levels" in feature:
            feature["levels"] = list(map(_interval_from_1, feature["levels"]))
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
