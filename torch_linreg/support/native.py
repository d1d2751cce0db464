"""Arithmetic that needs no autograd runs in NumPy on a CPU, and in torch on a GPU.

A small operation takes NumPy a quarter of the time, it knows that AᵀA is symmetric, and it starts
no threads inside ours. What is written for `Native` arrays uses only what the two have in common.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .tensors import SIGNED, Floats, to_numpy

Native: TypeAlias = Any  # a NumPy array, or a tensor
Function = TypeVar("Function", bound=Callable[..., Any])


def native(values: Tensor) -> Native:
    return to_numpy(values) if values.is_cpu else values


def library(values: Native) -> Any:
    return torch if isinstance(values, Tensor) else np


def beside(values: NDArray[Any], other: Native) -> Native:
    """Host values, in the other's library and on its device."""
    return torch.from_numpy(values).to(other.device) if isinstance(other, Tensor) else values


def on_host(values: Native) -> Floats:
    return to_numpy(values) if isinstance(values, Tensor) else np.asarray(values)


def in_torch(values: Native) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def rows_at(values: Tensor, places: Tensor) -> Tensor:
    """Take some rows by their bits, since not every type can be indexed."""
    bits = values.view(SIGNED[values.itemsize])
    found = native(bits)[native(places.to(values.device))]
    return in_torch(found).view(values.dtype)


def readable(values: Tensor) -> Native:
    """The user's values. NumPy lacks bfloat16, and is slow with float16."""
    narrow = values.is_cpu and values.is_floating_point() and values.itemsize < 4
    return native(values.float() if narrow else values)


def quietly(function: Function) -> Function:
    """NumPy's overflows and NaNs pass without a warning, as torch's do. The checks find them."""
    return np.errstate(all="ignore")(function)
