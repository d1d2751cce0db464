"""All that a run needs to go on, and the file that holds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import InputError
from ..history import History
from ..support.archives import read_archive, section, write_archive
from ..support.files import PathLike
from ..support.messages import packed, unpacked
from .backward import Backward
from .epochs import Epochs, Position
from .format_1 import from_format_1
from .identity import differences, frozen_in
from .modes import kept_buffers
from .randomness import random_state, set_random_state
from .review import Review
from .snapshots import load_rules, state_of_rules
from .task import Task

FORMAT_VERSION = 2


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
            "position": vars(self.epochs.position),
            "cost": history.cost,
            "paths": {name: path[:-1] for name, path in history.parameters.items()},
            "validation": [history.validation, history.validated_at],
            "best": dict(self.review.best),
            "frozen": frozen_in(model),
            "rules": state_of_rules(self.task.settings.step, model),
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
        description = {"identity": identity, "step": self.epochs.position.done, "run": tree}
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
        if changed := differences(saved, identity, self.review.on_epoch is not None):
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
        load_rules(task.settings.step, model, run["rules"])
        history.take_up(run["cost"], run["paths"])
        history.validation, history.validated_at = run["validation"]
        self.review.best = run["best"]
        self.backward.scale, self.backward.calm = own["loss scale"]
        at = self.epochs.position = Position(**run["position"])
        task.supply.resume(own["supply"], at.epoch, skip=at.within)
        set_random_state(own["random"], task.feed.device)

    def _of_this_rank(self) -> dict[str, Any]:
        """Within an epoch each rank has its own running statistics. The first's are the model's."""
        task = self.task
        return {
            "buffers": kept_buffers(task.model) if task.ranks.index else {},
            "loss scale": [self.backward.scale, self.backward.calm],
            "supply": task.supply.state,
            "random": random_state(task.feed.device),
        }


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}
