"""Read a checkpoint of format 1 as one of the current format."""

import json
from typing import Any

from torch import Tensor

from ..history import History
from ..support.archives import checksum, section
from .backward import FIRST_SCALE
from .task import Task


def from_format_1(
    description: dict[str, Any], tensors: dict[str, Tensor], task: Task, identity: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its runs were of `sgd` on arrays, in one process."""
    saved, done = dict(description["identity"]), description["step"]
    step = {"step": "sgd", "lr": saved["lr"], "momentum": saved["momentum"], "weight_decay": 0.0}
    saved |= {key: json.dumps([value]) for key, value in step.items()} | {"ranks": 1}
    if arrays := task.arrays:  # it hashed X as columns, of indices or else of the model's type
        X = arrays.X[:, None] if arrays.X.ndim == 1 else arrays.X
        forms = [X] if X.is_floating_point() else [X.long(), X.to(task.feed.floats)]
        if saved["data"] in (checksum("", {"X": form, "y": arrays.y}) for form in forms):
            saved["data"] = identity["data"]
    epoch, within = divmod(done, task.supply.steps or 1)
    velocities = section("momentum/", tensors)
    own = {"buffers": {}, "loss scale": [FIRST_SCALE, 0], "supply": tensors["shuffle"]}
    return saved, {
        "position": {
            "done": done,
            "epoch": epoch,
            "within": within,
            "reviewed": epoch,
            "stopped": False,
        },
        "cost": tensors["cost"].numpy(),
        "paths": {name: path.numpy() for name, path in section("path/", tensors).items()},
        "validation": [History.validation, History.validated_at],
        "best": {},
        "frozen": [name for name, p in task.model.named_parameters() if not p.requires_grad],
        "rules": [{name: {"t": done, "v": velocity} for name, velocity in velocities.items()}],
        "ranks": [own | {"random": section("random/", tensors)}],
    }
