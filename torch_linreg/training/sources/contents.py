"""What can be known of a source's rows without reading it, since a reading may be random."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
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
    leaves = tree_leaves(source.tensors if isinstance(source, TensorDataset) else source)
    arrays = (leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf")
    dense = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return [size, *dense, *(as_tensor(leaf, "X") for leaf in arrays)]


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # a DataLoader has a length only if its dataset does
        return None
