"""Read checkpoints of formats 1 and 2 as ones of the current format.

They describe a run in other ways. The run in hand is described in those ways too, and whatever
agrees is carried over. What they did not record is taken to be the same.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler, Subset, TensorDataset

from ..history import History
from ..support.files import checksum, section
from ..support.tensors import as_tensor
from .fingerprints import digest_of, length_of
from .identity import cost_at_fixed_prediction, frozen_in, portable
from .objective import INITIAL_SCALE
from .sources import BatchSource, FromDataset, InMemory, Loader
from .task import Task

NEW_IN_3 = (
    "schedule",
    "numbers in the step",
    "layers in eval mode",
    "autocast",
    "buffers",
    "attributes",
    "trainable parameters",
    "cost function",
    "targets of that cost",
)


def in_format_2(task: Task) -> dict[str, Any]:
    """Return those parts of this rank's identity that format 3 finds in another way."""
    shapes = [(name, list(p.shape)) for name, p in task.model.named_parameters()]
    first = task.first_batch(task.data)

    def hashed(tensors: dict[str, Tensor]) -> str:
        return " ".join(task.ranks.gather(checksum("", tensors)))

    return {
        "data": hashed(_tensors_in(task.data)),
        "validation": hashed(_tensors_in(task.held_out)) if task.held_out else None,
        "model": portable(f"{task.model} {shapes}"),
        "cost": f"{cost_at_fixed_prediction(task, task.cost, first):.4g}",
        "targets of that cost": hashed(_numbered([_unmasked(batch.y) for batch in first])),
    }


def from_format_2(
    old: dict[str, Any],
    state: dict[str, Tensor],
    run: dict[str, Any],
    current: dict[str, Any],
    current_in_2: dict[str, Any],
) -> dict[str, Any]:
    """Return the file's identity as of format 3. The rest of it is already in that format."""
    agreed = [key for key, value in current_in_2.items() if old[key] == value]
    if "targets of that cost" not in agreed:  # the first batch is random, so the cost is unknown
        agreed.append("cost")
    found = old | {"cost": "nan"} | {key: current[key] for key in (*agreed, *NEW_IN_3)}

    # The start of a parameter that on_epoch unfroze is lost. Any other is still in the file.
    stepped = {name for rule in run["rules"] for name in rule["states"]}
    still = (set(run["frozen"]) - stepped) & state.keys()
    found["frozen parameters"] = {
        name: digest_of(state[name]) if name in still else current["frozen parameters"].get(name)
        for name in old["frozen parameters"]
    }
    return found


def from_format_1(
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    task: Task,
    current_in_2: dict[str, Any],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the file's identity and run as of format 2.

    Format 1 held only runs of `sgd` on arrays, in one process.
    """
    identity = description["identity"]
    done = description["step"]
    epoch, within = divmod(done, task.data.steps or 1)
    states = {name: {"t": done, "v": v} for name, v in section("momentum/", tensors).items()}
    own = {"buffers": {}, "loss scale": [INITIAL_SCALE, 0], "supply": tensors["shuffle"]}
    return _identity_of_format_1(identity, task, current_in_2), {
        "position": {"done": done, "epoch": epoch, "within": within, "stopped": False},
        "cost": tensors["cost"].numpy(),
        "paths": {name: path.numpy() for name, path in section("path/", tensors).items()},
        "validation": [History.validation, History.validated_at],
        "best": {},
        "frozen": frozen_in(task.model),
        "rules": [{"lr": identity["lr"], "taken": done, "states": states}],
        "ranks": [own | {"random": section("random/", tensors)}],
    }


def _identity_of_format_1(
    old: dict[str, Any], task: Task, current: dict[str, Any]
) -> dict[str, Any]:
    step = {"step": "sgd", "lr": old["lr"], "momentum": old["momentum"], "weight_decay": 0.0}
    found = old | {key: json.dumps([value]) for key, value in step.items()}
    found |= {"ranks": 1, "validation": None, "frozen parameters": frozen_in(task.model)}
    found["targets of that cost"] = current["targets of that cost"]
    arrays = task.arrays
    if arrays is None:
        return found
    X = arrays.X[:, None] if arrays.X.ndim == 1 else arrays.X
    forms = [X] if X.is_floating_point() else [X.long(), X.to(task.feed.floats)]
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in task.model.named_parameters()]
    accepted: dict[str, list[Any]] = {
        "data": [checksum("", {"X": form, "y": _unmasked(arrays.y)}) for form in forms],
        "model": [portable(f"{task.model} {shapes}")],
        "cost": [[f"{task.score(constant=constant).cost:.5g}" for constant in (0.25, 0.75)]],
    }
    return found | {key: current[key] for key, values in accepted.items() if old[key] in values}


def _unmasked(y: Any) -> Any:
    """Return booleans as whole numbers, which is how they were hashed."""
    return y.long() if isinstance(y, Tensor) and y.dtype == torch.bool else y


def _tensors_in(data: BatchSource) -> dict[str, Tensor]:
    if isinstance(data, InMemory):
        return {"X": data.X, "y": _unmasked(data.y)}
    assert isinstance(data, FromDataset | Loader)
    return _numbered(data.dataset if isinstance(data, FromDataset) else data.source)


def _numbered(source: Any) -> dict[str, Tensor]:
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
