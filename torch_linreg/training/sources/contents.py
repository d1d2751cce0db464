"""What can be known of a source's rows without reading it, since a reading may be random."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler, Subset, TensorDataset

from ...support.tensors import as_tensor


def contents_of(source: Any) -> dict[str, Tensor]:
    return {str(number): found for number, found in enumerate(_arrays(source))}


def _arrays(source: Any) -> list[Tensor]:
    size = torch.tensor(length_of(source) or 0, device="cpu")
    if isinstance(source, DataLoader):
        in_order = isinstance(source.sampler, SequentialSampler)
        sizes = torch.tensor([size, source.batch_size or 0, in_order], device="cpu")
        return [sizes, *_arrays(source.dataset)]
    if isinstance(source, Subset):
        return [as_tensor(source.indices, "indices"), *_arrays(source.dataset)]
    return [size, *_stored(source.tensors if isinstance(source, TensorDataset) else source)]


def _stored(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield as_tensor(value, "X")
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _stored(item)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # a DataLoader has a length only if its dataset does
        return None
