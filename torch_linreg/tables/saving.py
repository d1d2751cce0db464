"""Save and load a TableModel. docs/saved-models.md describes the format."""

from dataclasses import asdict
from typing import Any

import torch

from ..archives import read_archive, write_archive
from ..files import PathLike
from ..prediction import Line, Uncertainty
from .features import Categorical, Feature, Numeric
from .model import TableModel

FORMAT_VERSION = 1


def save(model: TableModel, path: PathLike) -> None:
    arrays, scalars = asdict(model.line), None
    if model.uncertainty:
        scalars = asdict(model.uncertainty)
        arrays |= {name: scalars.pop(name) for name in ("root", "back", "slack", "row_sd")}
    description = {
        "target": model.target,
        "features": [asdict(feature) for feature in model.features],
        "intercept": model.intercept,
        "uncertainty": scalars,
        "obstacle": model.obstacle,
        "weights": model.weights,
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    write_archive(path, "model", FORMAT_VERSION, description, tensors)


def load(path: PathLike) -> TableModel:
    """Load a model that `save` or `torch-linreg fit --out` wrote, on any device."""
    description, tensors = read_archive(path, "model", FORMAT_VERSION)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    line = Line(arrays.pop("centre"), arrays.pop("level"), arrays.pop("coef"))
    features: list[Feature] = [
        Categorical(**fields) if "levels" in fields else Numeric(**fields)
        for fields in description.pop("features")
    ]
    scalars = description.pop("uncertainty")
    uncertainty = Uncertainty(**arrays, **scalars) if scalars else None
    return TableModel(features=features, line=line, uncertainty=uncertainty, **description)
