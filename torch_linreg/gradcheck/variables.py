"""Any tensor, be it complex or sparse, as the real numbers that a check can move and compare."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..support.tensors import Floats, real_numbers
from .layouts import Layout, laid_out_like

# A width is the least number of bytes that a real number is given.
DOUBLE = 8
SINGLE = 4
AS_GIVEN = 0
EPSILON = 2.0**-52
EPSILON32 = 2.0**-23


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@cache
def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if is_inexact(dtype) else 0.0


@cache
def wider(dtype: torch.dtype, width: int) -> torch.dtype:
    if not is_inexact(dtype) or dtype.itemsize >= width * (1 + dtype.is_complex):
        return dtype
    wide = torch.float64 if width == DOUBLE else torch.float32
    return wide.to_complex() if dtype.is_complex else wide


def flat(tensor: Tensor) -> Floats:
    """On the host, in float64, with a complex number as its two parts. Never write to it."""
    if tensor.dtype != torch.float64 or tensor.layout != torch.strided or not tensor.is_cpu:
        tensor = real_numbers(tensor.detach()).cpu().double()
    return tensor.numpy(force=True).ravel()


def count(tensor: Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


def shaped(numbers: Floats, like: Tensor) -> Tensor:
    """The reverse of `flat`, as a copy."""
    values = torch.from_numpy(numbers)
    values = torch.complex(values[0::2], values[1::2]) if like.is_complex() else values
    return values.view(like.shape).to(like.device, like.dtype, copy=True)


def dot(one: Floats, other: Floats) -> float:
    return float(np.einsum("i,i", one, other))  # BLAS's threads would contend with torch's


def length(numbers: Floats) -> float:
    squares = dot(numbers, numbers)
    return math.sqrt(squares) if 1e-280 < squares < math.inf else math.hypot(*numbers[numbers != 0])


class InputTensor:
    """An input tensor. Its `values` are dense: of a sparse tensor, those that it stores."""

    def __init__(self, original: Tensor, width: int) -> None:
        self.original = original
        values = original.detach().to(wider(original.dtype, width))
        self.sparse = None if original.layout == torch.strided else _as_coordinates(values)
        values = values if self.sparse is None else self.sparse.values()
        self.values = values.clone(memory_format=torch.contiguous_format)
        self.values.requires_grad_(original.requires_grad)

    def argument(self, values: Tensor, layout: Layout) -> Tensor:
        """A copy of these values in the original's form. A sparse one starts a graph of its own."""
        model = self.original
        if self.sparse is None:
            return laid_out_like(values, model, layout)
        sparse = self.sparse.clone()
        sparse.values().copy_(values.detach())
        in_blocks = model.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = model.detach().values().shape[1:3] if in_blocks else None
        sparse = sparse.to_sparse(layout=model.layout, blocksize=blocksize)
        return sparse.requires_grad_(values.requires_grad)

    def stored(self, gradient: Tensor | None) -> Tensor:
        """A gradient by the original, as a dense one by `values`."""
        if gradient is None:
            return torch.zeros_like(self.values)
        if self.sparse is None or gradient.shape != self.sparse.shape:
            return gradient.to_dense()
        gradient = gradient if gradient.layout == torch.strided else _as_coordinates(gradient)
        return gradient.to(self.sparse.device).sparse_mask(self.sparse).coalesce().values()

    def index(self, position: int) -> tuple[int, ...]:
        """Where one of the flat numbers is in the original."""
        index = place(position, self.values)
        if self.sparse is None:
            return index
        return (*self.sparse.indices()[:, index[0]].tolist(), *index[1:])


def _as_coordinates(sparse: Tensor) -> Tensor:
    return sparse.to_sparse(layout=torch.sparse_coo).coalesce()


def place(position: int, tensor: Tensor) -> tuple[int, ...]:
    """The index of one of the flat numbers. A last 0 or 1 is the real or the imaginary part."""
    shape = (*tensor.shape, 2) if tensor.is_complex() else tensor.shape
    return tuple(map(int, np.unravel_index(position, shape)))
