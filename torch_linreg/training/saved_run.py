"""All that a run needs to go on, and the file that holds it.

Every key of the file is written out here or in identity.py, fixed_values.py, snapshots.py and
sources/loader.py. To change one is to make a new format, which needs a migration.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import InputError
from ..history import History
from ..support.files import PathLike, read_archive, section, write_archive
from ..support.ranks import packed, unpacked
from .backward import Backward
from .epochs import Epochs, Position
from .fixed_values import attributes_of, fixed_differences
from .identity import differences, frozen_in, portable
from .migrations import from_format_1, from_format_2, in_format_2
from .modes import kept_buffers
from .randomness import random_state, set_random_state
from .review import Review
from .snapshots import load_rules, state_of_rules
from .task import Task

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Run:
    task: Task
    epochs: Epochs
    review: Review
    backward: Backward
    history: History

    def write(self, path: PathLike, identity: dict[str, Any]) -> None:
        """Every rank calls this, and the first writes the file."""
        model = self.task.model
        history = self.history
        ranks = self.task.ranks.gather(self._of_this_rank())
        if self.task.ranks.index:
            return
        history.mark()
        at = self.epochs.position
        run = {
            "position": {
                "done": at.done,
                "epoch": at.epoch,
                "within": at.within,
                "stopped": at.stopped,
            },
            "cost": history.cost,
            "paths": {name: path[:-1] for name, path in history.parameters.items()},
            "validation": [history.validation, history.validated_at],
            "best": dict(self.review.best),
            "frozen": frozen_in(model),
            "attributes": attributes_of(self.task),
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
        description = {"identity": identity, "step": at.done, "run": tree}
        write_archive(path, "checkpoint", FORMAT_VERSION, description, tensors)

    def read(
        self, path: PathLike, asked: dict[str, Any], began: dict[str, Any] | None
    ) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]] | None:
        """The saved identity, the model's state and the rest, if they are of this run.

        Every rank calls this, and only the first needs to see the file. It is None if there is no
        file. `began` is what `held_fixed` gave as a run began, if that run left the model as it is.
        """
        task = self.task
        there = task.ranks.index == 0 and Path(path).expanduser().exists()
        archive = read_archive(path, "checkpoint", FORMAT_VERSION) if there else None
        version = task.ranks.gather(archive and archive[0])[0]
        asked_in_2 = in_format_2(task) if version in (1, 2) else {}
        if archive is None:
            return task.ranks.gather(None)[0]

        _, description, tensors = archive
        saved = description["identity"]
        saved["model"] = portable(saved["model"])
        state = section("model/", tensors)
        if version == 1:
            saved, run = from_format_1(description, tensors, task, asked_in_2)
        else:
            run = unpacked(description["run"], section("run/", tensors))
        if version in (1, 2):
            saved = from_format_2(saved, state, run, asked, asked_in_2)

        changed = differences(saved, asked, task.feed.floats)
        if "model" not in changed and (began is None or began != {k: saved[k] for k in began}):
            changed += fixed_differences(task, saved, asked, state, run)
        if changed:
            raise InputError(
                f"{path} is the checkpoint of a run with other {', '.join(changed)}. Repeat that "
                "run's data, model and settings, or choose another checkpoint."
            )
        return task.ranks.gather((saved, state, run))[0]

    def restore(self, state: dict[str, Tensor], run: dict[str, Any]) -> None:
        task = self.task
        model = self.task.model
        history = self.history
        own = run["ranks"][task.ranks.index]
        model.load_state_dict(state | own["buffers"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in run["frozen"])
        load_rules(task.settings.step, model, run["rules"])
        history.take_up(run["cost"], run["paths"])
        history.validation, history.validated_at = run["validation"]
        self.review.best = run["best"]
        self.backward.scale, self.backward.calm = own["loss scale"]
        place = run["position"]
        at = self.epochs.position = Position(
            done=place["done"],
            epoch=place["epoch"],
            within=place["within"],
            stopped=place["stopped"],
        )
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
