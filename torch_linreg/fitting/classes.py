"""A target of text or other labels, as the numbers that a classifier's cost takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..costs import Cost, Logistic, Softmax
from ..errors import InputError, option
from ..solver.targets import ONE_CLASS, Target
from ..support.tensors import Array
from ..support.text import listed


def is_classifier(cost: Cost | None) -> bool:
    return isinstance(cost, Logistic | Softmax)


def numbered_classes(y: Array, cost: Cost) -> tuple[Array, NDArray[Any] | None]:
    """y as it is if it is numbers; or else each row's place among the sorted labels, and those."""
    if not is_classifier(cost) or isinstance(y, Tensor):
        return y, None
    values = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    texts = (
        [isinstance(value, str | bytes) for value in values.flat]
        if values.dtype.kind in "OT"
        else []
    )
    if not (values.dtype.kind in "US" or any(texts)) or values.size != len(values):
        return y, None
    if not all(texts):
        raise InputError(
            f"y has no class at row {texts.index(False)}. Drop those rows or fill them in."
        )
    classes, places = np.unique(values.ravel(), return_inverse=True)
    require_classes(cost, list(map(str, classes)))
    return places, classes


def require_classes(cost: Cost, classes: list[str]) -> None:
    if len(classes) < 2:
        raise InputError(ONE_CLASS)
    if isinstance(cost, Logistic) and len(classes) > 2:
        raise InputError(
            f"The logistic cost is for two classes, but the target has {len(classes):,}: "
            f"{listed(list(map(repr, classes)), 5)}. Give {option('cost', 'softmax')}."
        )


def classes_of(
    cost: Cost | None, targets: list[Target], labels: Array | None, columns: list[str] | None
) -> NDArray[Any] | None:
    """Those that were fitted. A softmax target with a column for each is known by their names."""
    if not (is_classifier(cost) or (targets and targets[0].classes is not None)):
        return None
    if isinstance(cost, Softmax) and targets[0].classes is None:
        return np.array(columns)
    numbers = np.arange(2) if targets[0].classes is None else targets[0].classes.astype(np.int64)
    return numbers if labels is None else np.asarray(labels)[numbers]


def likeliest(probabilities: NDArray[np.float64], cost: Cost | None) -> NDArray[np.intp]:
    """Each row's class by its place: (n, targets) under the logistic cost, or else (n, 1)."""
    if not isinstance(cost, Logistic):
        return np.asarray(probabilities.argmax(axis=1)[:, None])
    return (probabilities > 0.5).astype(np.intp)
