"""All that a run needs to go on, and the file that holds it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import InputError
from ..history import History
from ..support.archives import checksum, read_archive, write_archive
from ..support.files import PathLike
from ..support.messages import packed, unpacked
from ..support.ranks import moved
from .backward import FIRST_SCALE, Backward
from .epochs import Epochs
from .memory import rules_in
from .randomness import random_state, set_random_state
from .review import Review
from .task import Task

FORMAT_VERSION = 2
POSITION = ("done", "epoch", "within", "reviewed", "stopped")


@dataclass(frozen=True)
class Run:
    task: Task
    epochs: Epochs
    review: Review
    backward: Backward
    history: History

    def write(self, path: PathLike, identity: dict[str, Any]) -> None:
        """Every rank calls this, and the first writes the file."""
        model, history = self.task.model, self.history
        ranks = self.task.ranks.gather(self._of_this_rank())
        if self.task.ranks.index:
            return
        history.mark()
        run = {
            "position": {name: getattr(self.epochs, name) for name in POSITION},
            "cost": history.cost,
            "paths": {name: path[:-1] for name, path in history.parameters.items()},
            "validation": [history.validation, history.validated_at],
            "best": dict(self.review.best),
            "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
            "rules": [
                {name: rule.states[p] for name, p in model.named_parameters() if p in rule.states}
                for rule in rules_in(self.task.settings.step)
            ],
            "ranks": ranks,
        }
        numbered: dict[str, Tensor] = {}
        try:
            tree = packed(run, numbered)
        except TypeError as error:
            raise InputError(
                f"A checkpoint cannot hold the run's state: {error}. Keep tensors and numbers in a "
                "rule's state, and lists or dicts of them."
            ) from None
        tensors = _prefixed("model/", model.state_dict()) | _prefixed("run/", numbered)
        description = {"identity": identity, "step": self.epochs.done, "run": tree}
        write_archive(path, "checkpoint", FORMAT_VERSION, description, tensors)

    def read(
        self, path: PathLike, identity: dict[str, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The model's state and the rest, if they are of this run."""
        version, description, tensors = read_archive(path, "checkpoint", FORMAT_VERSION)
        if version == 1:
            saved, run = from_format_1(description, tensors, self.task, identity)
        else:
            saved = description["identity"]
            run = unpacked(description["run"], section("run/", tensors))
        if changed := [key for key in identity | saved if saved.get(key) != identity.get(key)]:
            raise InputError(
                f"{path} is the checkpoint of a run with other {', '.join(changed)}. Repeat that "
                "run's data and settings, or choose another checkpoint."
            )
        return section("model/", tensors), run

    def restore(self, state: dict[str, Tensor], run: dict[str, Any]) -> None:
        task, model, history = self.task, self.task.model, self.history
        own = run["ranks"][task.ranks.index]
        model.load_state_dict(state | own["buffers"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in run["frozen"])
        for rule, states in zip(rules_in(task.settings.step), run["rules"], strict=True):
            rule.states.clear()
            for name, kept in states.items():
                parameter = model.get_parameter(name)
                rule.states[parameter] = moved(kept, parameter.device)
        history.take_up(run["cost"], run["paths"])
        history.validation, history.validated_at = run["validation"]
        self.review.best = run["best"]
        self.backward.scale, self.backward.calm = own["loss scale"]
        for name in POSITION:
            setattr(self.epochs, name, run["position"][name])
        task.supply.resume(own["supply"], self.epochs.epoch, skip=self.epochs.within)
        set_random_state(own["random"], task.feed.device)

    def _of_this_rank(self) -> dict[str, Any]:
        """Within an epoch each rank has its own running statistics. The first's are the model's."""
        task = self.task
        names = dict(task.model.named_buffers()) if task.ranks.index else {}
        return {
            "buffers": {k: value for k, value in task.model.state_dict().items() if k in names},
            "loss scale": [self.backward.scale, self.backward.calm],
            "supply": task.supply.state,
            "random": random_state(task.feed.device),
        }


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
        "position": dict(zip(POSITION, (done, epoch, within, epoch, False), strict=True)),
        "cost": tensors["cost"].numpy(),
        "paths": {name: path.numpy() for name, path in section("path/", tensors).items()},
        "validation": [History.validation, History.validated_at],
        "best": {},
        "frozen": [name for name, p in task.model.named_parameters() if not p.requires_grad],
        "rules": [{name: {"t": done, "v": velocity} for name, velocity in velocities.items()}],
        "ranks": [own | {"random": section("random/", tensors)}],
    }


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}
