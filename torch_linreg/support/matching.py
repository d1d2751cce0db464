"""Line up features, predictions and targets, so that nothing is broadcast by accident."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .devices import autocasting, has_float64
from .tensors import Array, as_tensor, on_float64_device, require_aligned

HALVES = (torch.float16, torch.bfloat16)

# `train` sets this while it calls a cost. It is given a built-in cost, h and y, and returns y.
TARGET_CHECK: ContextVar[Callable[[Any, Tensor, Tensor], Tensor]] = ContextVar("target check")


class RefusedStepError(InputError):
    """This fault may show only once parameters have moved, so `train` puts them back."""


def features_for(weight: Tensor, X: Array) -> Tensor:
    """Return X on the device of a linear model's weight, in the more precise of their types."""
    features = as_tensor(X, "X")
    columns = weight.shape[1]
    if features.ndim == 1 and columns == 1:
        features = features[:, None]
    if features.shape[-1:] != (columns,):
        raise InputError(
            f"The model takes {columns} columns but X has shape {tuple(features.shape)}. "
            "Give X one column per feature, or build the model with another in_features."
        )
    return _to_like(features, weight)


def matched(prediction: Array, y: Array) -> tuple[Tensor, Tensor]:
    """Return both in one shape. Left to broadcasting, (m, 1) − (m,) would be an m × m matrix."""
    if not isinstance(y, Tensor):
        require_aligned({"the prediction": prediction, "y": y})
    h = as_tensor(prediction, "prediction")
    target = as_tensor(y, "y")
    if h.shape != target.shape:
        if {h.shape, target.shape} != {(h.numel(),), (h.numel(), 1)}:
            raise InputError(
                f"The prediction has shape {tuple(h.shape)} but y has shape {tuple(target.shape)}. "
                "Give y one row per row of X and one column per output of the model"
                f"{'' if target.is_floating_point() else ', or use costs.softmax for classes'}."
            )
        target = target.reshape(h.shape)
    if not h.is_floating_point():
        h = on_float64_device(h).double()
    return h, _to_like(target, h)


def matched_classes(prediction: Array, y: Array) -> tuple[Tensor, Tensor]:
    """Return one column per class, and each row's class as an index or its shares of them."""
    h = as_tensor(prediction, "prediction")
    target = as_tensor(y, "y")
    if h.ndim != 2 or h.shape[1] < 2:
        raise InputError(
            f"The prediction has shape {tuple(h.shape)}. For softmax, give the model one output "
            "per class."
        )
    if target.numel() != len(h):
        return matched(prediction, y)
    require_aligned({"the prediction": prediction, "y": y})
    if target.is_floating_point() and (target != target.round()).any():
        raise InputError("y has a class that is not a whole number. Number them 0, 1, 2 and so on.")
    return h, target.flatten().long().to(h.device)


def in_domain(cost: Any, h: Tensor, y: Tensor) -> Tensor:
    """Return y, which `train` holds to the cost's domain. Elsewhere a cost is only its formula."""
    check = None if torch.compiler.is_compiling() else TARGET_CHECK.get(None)
    return y if check is None else check(cost, h, y)


def refuse_if_sparse(theta: Tensor, gradient: Tensor, error: Exception) -> None:
    """Explain a step's error, if it was given a sparse tensor."""
    if theta.layout != torch.strided:
        raise RefusedStepError(
            f"This step cannot move a sparse parameter ({_first_sentence(error)}). Make its "
            "values a dense parameter, and build the sparse tensor from them in forward."
        ) from error
    if gradient.layout != torch.strided:
        raise RefusedStepError(
            f"This step cannot take a sparse gradient ({_first_sentence(error)}). Call to_dense() "
            "on it in your rule, or give the layer sparse=False."
        ) from error


def _first_sentence(error: Exception) -> str:
    return str(error).partition(". ")[0]


def _to_like(values: Tensor, other: Tensor) -> Tensor:
    """Return the values on the other's device, in the more precise of their types that it has."""
    if values.dtype == other.dtype and values.device == other.device:
        return values
    dtype = torch.promote_types(values.dtype, other.dtype)
    device = other.device
    if dtype == torch.float64 and not has_float64(device):
        return values.float().to(device)
    return values.to(device).to(dtype)


def row_by_row(prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Give a one-column prediction y's shape, for any cost function. Other shapes pass."""
    if prediction.dtype in HALVES and autocasting(prediction.device):
        prediction = prediction.float()  # or y would be rounded to match
    if prediction.shape != y.shape:
        if not prediction.numel() == y.numel() == len(y):
            return prediction, y  # whole numbers stay whole only here, as class labels
        prediction = prediction.reshape(y.shape)
    if y.dtype == prediction.dtype or not torch.can_cast(y.dtype, prediction.dtype):
        return prediction, y
    return prediction, y.to(prediction.dtype)


def require_one_number(found: object) -> None:
    if not isinstance(found, Tensor) or found.numel() != 1:
        raise InputError(
            "The cost function must return one number as a tensor. End it with .mean(), and "
            "without .item()."
        )
