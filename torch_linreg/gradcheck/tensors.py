"""Any tensor, be it complex or sparse, as the real numbers that a check can move and compare.

Copies of tensors that keep, or deliberately lose, their layout in memory.
"""

import math
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..support.tensors import Floats, real_numbers

# A width is the least number of bytes that a real number is given.
DOUBLE = 8
SINGLE = 4
AS_GIVEN = 0
EPSILON = 2.0**-52
EPSILON32 = 2.0**-23

# As the user's tensor; the same, but with room for each element to move alone; or row by row.
Layout: TypeAlias = Literal["given", "spaced", "contiguous"]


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


# Tensors as flat arrays of real numbers


def flat(tensor: Tensor) -> Floats:
    """On the host, in float64, with a complex number as its two parts. Never write to it."""
    if tensor.dtype != torch.float64 or tensor.layout != torch.strided or not tensor.is_cpu:
        tensor = real_numbers(tensor.detach()).cpu().double()
    return tensor.numpy(force=True).ravel()


def shaped(numbers: Floats, like: Tensor) -> Tensor:
    """The reverse of `flat`, as a copy."""
    values = torch.from_numpy(numbers)
    values = torch.complex(values[0::2], values[1::2]) if like.is_complex() else values
    return values.view(like.shape).to(like.device, like.dtype, copy=True)


def count(tensor: Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


def place(position: int, tensor: Tensor) -> tuple[int, ...]:
    """The index of one of the flat numbers. A last 0 or 1 is the real or the imaginary part."""
    shape = (*tensor.shape, 2) if tensor.is_complex() else tensor.shape
    return tuple(map(int, np.unravel_index(position, shape)))


def dot(one: Floats, other: Floats) -> float:
    return float(np.einsum("i,i", one, other))  # BLAS's threads would contend with torch's


def length(numbers: Floats) -> float:
    squares = dot(numbers, numbers)
    return math.sqrt(squares) if 1e-280 < squares < math.inf else math.hypot(*numbers[numbers != 0])


# Types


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


# Copies that keep, or deliberately lose, a layout in memory


FILLER = 0.37  # what code that ignores strides finds in the gaps
ALIGNMENT = 8  # strides and offsets keep their remainder by this, which some operations need


def laid_out_like(values: Tensor, model: Tensor, layout: Layout) -> Tensor:
    """A copy with the model's order of axes, and a short gap wherever it has a gap or overlap.

    A copy that repeats its numbers in memory, as `expand` does, is cut off from autograd's graph.
    """
    if layout == "contiguous" or (model.is_contiguous() and not model.storage_offset()):
        return values.clone(memory_format=torch.contiguous_format)
    repeated = [layout == "given" and step == 0 for step in model.stride()]
    sizes = [1 if same else size for same, size in zip(repeated, model.shape, strict=True)]
    strides = [0] * model.ndim
    offset = _shortened(int(model.storage_offset()))
    extent = models_extent = 1
    for axis in sorted(range(model.ndim), key=model.stride):
        gap = sizes[axis] > 1 and model.stride(axis) != models_extent
        strides[axis] = extent + (gap and (_shortened(model.stride(axis) - extent) or ALIGNMENT))
        if sizes[axis] > 1:
            extent = strides[axis] * sizes[axis]
            models_extent = model.stride(axis) * sizes[axis]
    storage = values.new_full((offset + max(extent, values.numel()),), FILLER)
    copy = storage.as_strided(sizes, strides, offset)
    copy.copy_(values[tuple(slice(size) for size in sizes)])
    return copy.expand(model.shape).detach() if sizes != list(model.shape) else copy


def _shortened(distance: int) -> int:
    return distance and (distance % ALIGNMENT or ALIGNMENT)


def scattered(values: Tensor) -> Tensor:
    """A copy with its axes stored in reverse order, and a gap after every number."""
    axes = list(reversed(range(values.ndim)))
    backward = values.permute(axes)
    pairs = torch.stack([backward, torch.full_like(backward, FILLER)], dim=-1).contiguous()
    return pairs[..., 0].permute(axes)
