"""Nested values as JSON and tensors. Unlike a pickle, reading them calls nothing that they name."""

import json
import math
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError
from .archives import storable

PACKAGE = __name__.partition(".")[0]
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
MAPPINGS = {kind.__name__: kind for kind in (dict, Counter)}
DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}


def to_bytes(value: Any) -> bytes:
    tensors: dict[str, Tensor] = {}
    text = json.dumps(packed(value, tensors)).encode()
    return text + b"\n" + (safetensors.torch.save(storable(tensors)) if tensors else b"")


def from_bytes(message: bytes) -> Any:
    try:
        text, _, rest = message.partition(b"\n")
        return unpacked(json.loads(text), safetensors.torch.load(rest) if rest else {})
    except (ValueError, TypeError, LookupError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Another rank sent a message that cannot be read ({error!r}). Run the same release "
            "of torch-linreg on all ranks."
        ) from None


def packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """A JSON scalar as it is, and all else as [kind, contents]. Arrays are added to `tensors`."""
    kind = type(value)
    if kind is int and value.bit_length() > 64:  # Python refuses to read very long decimals
        return ["hex", hex(value)]
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in (float, torch.dtype, torch.device):
        return [kind.__name__, str(value)]
    if isinstance(value, np.ndarray | np.number | np.bool_):
        label = "array" if isinstance(value, np.ndarray) else "scalar"
        return [label, packed(torch.from_numpy(np.array(value)), tensors)]
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().to_dense()
        return ["tensor", name]
    if kind in SEQUENCES.values():
        return [kind.__name__, [packed(item, tensors) for item in value]]
    if kind in MAPPINGS.values():
        return [kind.__name__, packed(list(value.items()), tensors)]
    items = [getattr(value, name) for name in _fields(kind)]
    return [f"{kind.__module__}:{kind.__name__}", packed(items, tensors)]


def unpacked(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(tree, list):
        return tree
    label, contents = tree
    if label in SEQUENCES:
        return SEQUENCES[label](unpacked(item, tensors) for item in contents)
    inner = unpacked(contents, tensors)
    match label:
        case "hex":
            return int(inner, 16)
        case "float":
            return float(inner)
        case "dtype":
            return DTYPES[inner]
        case "device":
            return torch.device(inner)
        case "tensor":
            return tensors[inner]
        case "array":
            return Tensor.numpy(inner)
        case "scalar":
            return Tensor.numpy(inner)[()]
    return MAPPINGS[label](dict(inner)) if label in MAPPINGS else _record(label, inner)


def _record(label: str, items: list[Any]) -> Any:
    """Filled in field by field, so that none of its class's code runs."""
    module, name = str(label).split(":")
    kind = vars(sys.modules[module])[name]
    named = dict(zip(_fields(kind), items, strict=True))
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    record = object.__new__(kind)
    vars(record).update(named)
    return record


def _fields(kind: Any) -> list[str]:
    """Of one of this package's named tuples or dataclasses. Any other class is refused."""
    if isinstance(kind, type) and kind.__module__.startswith(f"{PACKAGE}."):
        if is_dataclass(kind):
            return [field.name for field in fields(kind)]
        if issubclass(kind, tuple):
            return list(vars(kind)["_fields"])
    raise TypeError(f"{kind} is not plain data")
