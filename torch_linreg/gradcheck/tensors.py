"""Any tensor, be it complex or sparse, as the real numbers that a check can move and compare."""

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
    """An input tensor's `values` are dense. For a sparse tensor they are those that it stores."""

    def __init__(self, original: Tensor, width: int) -> None:
        self.original = original
        values = original.detach().to(wider(original.dtype, width))
        self.sparse = None if original.layout == torch.strided else _as_coordinates(values)
        if self.sparse is not None:
            values = self.sparse.values()
        self.values = values.clone(memory_format=torch.contiguous_format)
        self.values.requires_grad_(original.requires_grad)

    def argument(self, values: Tensor, layout: Layout) -> Tensor:
        """Copy these values into the original's form. A sparse one starts a graph of its own."""
        original = self.original
        if self.sparse is None:
            return _laid_out_like(values, original, layout)
        sparse = self.sparse.clone()
        sparse.values().copy_(values.detach())
        in_blocks = original.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = original.detach().values().shape[1:3] if in_blocks else None
        sparse = sparse.to_sparse(layout=original.layout, blocksize=blocksize)
        return sparse.requires_grad_(values.requires_grad)

    def stored(self, gradient: Tensor | None) -> Tensor:
        """Return a gradient by the original as a dense one by `values`."""
        if gradient is None:
            return torch.zeros_like(self.values)
        if self.sparse is None or gradient.shape != self.sparse.shape:
            return gradient.to_dense()
        if gradient.layout != torch.strided:
            gradient = _as_coordinates(gradient)
        return gradient.to(self.sparse.device).sparse_mask(self.sparse).coalesce().values()

    def index(self, position: int) -> tuple[int, ...]:
        """Return where one of the flat numbers is in the original."""
        index = place(position, self.values)
        if self.sparse is None:
            return index
        return (*self.sparse.indices()[:, index[0]].tolist(), *index[1:])


def _as_coordinates(sparse: Tensor) -> Tensor:
    return sparse.to_sparse(layout=torch.sparse_coo).coalesce()


# Tensors as flat arrays of real numbers


def flat(tensor: Tensor) -> Floats:
    """Return the numbers in float64 on the host, a complex one as two. Never write to them."""
    if tensor.dtype != torch.float64 or tensor.layout != torch.strided or not tensor.is_cpu:
        tensor = real_numbers(tensor.detach()).cpu().double()
    return tensor.numpy(force=True).ravel()


def shaped(numbers: Floats, like: Tensor) -> Tensor:
    """Reverse `flat`, into a copy."""
    values = torch.from_numpy(numbers)
    if like.is_complex():
        values = torch.complex(values[0::2], values[1::2])
    return values.view(like.shape).to(like.device, like.dtype, copy=True)


def count(tensor: Tensor) -> int:
    return 2 * tensor.numel() if tensor.is_complex() else tensor.numel()


def place(position: int, tensor: Tensor) -> tuple[int, ...]:
    """Return the index of one of the flat numbers. A last 0 or 1 is the real or imaginary part."""
    shape = (*tensor.shape, 2) if tensor.is_complex() else tensor.shape
    return tuple(map(int, np.unravel_index(position, shape)))


def dot(one: Floats, other: Floats) -> float:
    return float(np.einsum("i,i", one, other))  # BLAS's threads would contend with torch's


def length(numbers: Floats) -> float:
    """Return the Euclidean norm, with no overflow or underflow in the squares."""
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
    if not is_inexact(dtype) or dtype.to_real().itemsize >= width:
        return dtype
    wide = torch.float64 if width == DOUBLE else torch.float32
    return wide.to_complex() if dtype.is_complex else wide


# Copies that keep, or deliberately lose, a layout in memory


FILLER = 0.37  # what code that ignores strides finds in the gaps
ALIGNMENT = 8  # strides and offsets keep their remainder by this, which some operations need


def _laid_out_like(values: Tensor, original: Tensor, layout: Layout) -> Tensor:
    """Copy the values with the original's order of axes, and a short gap for each gap or overlap.

    A copy that repeats its numbers in memory, as `expand` does, is cut off from autograd's graph.
    """
    if layout == "contiguous" or (original.is_contiguous() and not original.storage_offset()):
        return values.clone(memory_format=torch.contiguous_format)
    repeated = [layout == "given" and step == 0 for step in original.stride()]
    sizes = [1 if same else size for same, size in zip(repeated, original.shape, strict=True)]
    strides = [0] * original.ndim
    offset = _shortened(int(original.storage_offset()))
    extent = 1
    original_extent = 1
    for axis in sorted(range(original.ndim), key=original.stride):
        strides[axis] = extent
        if sizes[axis] > 1:
            if original.stride(axis) != original_extent:
                strides[axis] += _shortened(original.stride(axis) - extent) or ALIGNMENT
            extent = strides[axis] * sizes[axis]
            original_extent = original.stride(axis) * sizes[axis]
    storage = values.new_full((offset + max(extent, values.numel()),), FILLER)
    copy = storage.as_strided(sizes, strides, offset)
    copy.copy_(values[tuple(slice(size) for size in sizes)])
    return copy.expand(original.shape).detach() if sizes != list(original.shape) else copy


def _shortened(distance: int) -> int:
    """Return the least distance with the same remainder by ALIGNMENT. Only 0 gives 0."""
    if distance == 0:
        return 0
    return distance % ALIGNMENT or ALIGNMENT


def scattered(values: Tensor) -> Tensor:
    """Return a copy with its axes stored in reverse order, and a gap after every number."""
    axes = list(reversed(range(values.ndim)))
    backward = values.permute(axes)
    pairs = torch.stack([backward, torch.full_like(backward, FILLER)], dim=-1).contiguous()
    return pairs[..., 0].permute(axes)
