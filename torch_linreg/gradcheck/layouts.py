"""Copies of tensors that keep, or deliberately lose, their layout in memory."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

FILLER = 0.37  # what code that ignores strides finds in the gaps
ALIGNMENT = 8  # strides and offsets keep their remainder by this, which some operations need

# As the user's tensor; the same, but with room for each element to move alone; or row by row.
Layout: TypeAlias = Literal["given", "spaced", "contiguous"]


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
