"""Read a checkpoint of format 1 as one of the current format."""

import json
from typing import Any

from torch import Tensor

from ..history import History
from ..support.archives import checksum, section
from .backward import FIRST_SCALE
from .task import Task


def from_format_1(
    description: dict[str, Any], tensors: dict[str, Tensor], task: Task, asked: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its identity and its run, which was of `sgd` on arrays, in one process."""
    identity, done = description["identity"], description["step"]
    epoch, within = divmod(done, task.supply.steps or 1)
    states = {name: {"t": done, "v": v} for name, v in section("momentum/", tensors).items()}
    own = {"buffers": {}, "loss scale": [FIRST_SCALE, 0], "supply": tensors["shuffle"]}
    return _identity(identity, task, asked), {
        "position": {"done": done, "epoch": epoch, "within": within, "stopped": False},
        "cost": tensors["cost"].numpy(),
        "paths": {name: path.numpy() for name, path in section("path/", tensors).items()},
        "validation": [History.validation, History.validated_at],
        "best": {},
        "frozen": asked["frozen parameters"],
        "rules": [{"lr": identity["lr"], "taken": done, "states": states}],
        "ranks": [own | {"random": section("random/", tensors)}],
    }


def _identity(old: dict[str, Any], task: Task, asked: dict[str, Any]) -> dict[str, Any]:
    """What it described in another way is found in that way, and carried over if it agrees."""
    step = {"step": "sgd", "lr": old["lr"], "momentum": old["momentum"], "weight_decay": 0.0}
    found = old | {key: json.dumps([value]) for key, value in step.items()} | {"ranks": 1}
    found |= {key: asked[key] for key in ("frozen parameters", "targets of that cost")}
    if (arrays := task.arrays) is None:
        return found
    X = arrays.X[:, None] if arrays.X.ndim == 1 else arrays.X
    forms = [X] if X.is_floating_point() else [X.long(), X.to(task.feed.floats)]
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in task.model.named_parameters()]
    accepted: dict[str, list[Any]] = {
        "data": [checksum("", {"X": form, "y": arrays.y}) for form in forms],
        "model": [f"{task.model} {shapes}"],
        "cost": [[f"{task.score(constant=constant).cost:.5g}" for constant in (0.25, 0.75)]],
    }
    return found | {key: asked[key] for key, values in accepted.items() if old[key] in values}
