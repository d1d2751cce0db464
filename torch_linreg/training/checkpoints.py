"""Save a run of `train` as it goes, so that the same call picks it up again."""

import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..history import History
from ..steps import Rule
from ..support.archives import checksum, read_archive, write_archive
from ..support.files import PathLike
from ..support.tensors import Batch
from .epochs import Epochs
from .scoring import cost_of_all_rows
from .task import Parts, Task

FORMAT_VERSION = 1
INTERVAL = 1.0  # seconds between saves, at least
OVERHEAD = 0.05  # the share of the time that saving may take


@contextmanager
def resumable(parts: Parts, task: Task, epochs: Epochs, rule: Rule) -> Iterator[Parts]:
    if (path := task.settings.checkpoint) is None:
        yield parts
        return
    checkpoint = Checkpoint(path, _identity(task), task, rule, epochs, parts.history)
    with checkpoint.deferring_interrupts():
        checkpoint.resume()
        yield parts._replace(batches=checkpoint.between(parts.batches))


def _identity(task: Task) -> dict[str, Any]:
    """The settings, the data, the model's shape, and the cost function by two of its values."""
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in task.model.named_parameters()]
    return task.identity | {
        "data": checksum("", {"X": task.X, "y": task.y}),
        "model": f"{task.model} {shapes}",
        "cost": [f"{cost_of_all_rows(task, constant):.5g}" for constant in (0.25, 0.75)],
    }


@dataclass
class Checkpoint:
    path: PathLike
    identity: dict[str, Any]
    task: Task
    rule: Rule
    epochs: Epochs
    history: History
    interrupted: bool = False

    def resume(self) -> None:
        """Load the file if it exists; otherwise write it, to learn now whether that can be done."""
        if not Path(self.path).expanduser().exists():
            return self.save()
        _, description, tensors = read_archive(self.path, "checkpoint", FORMAT_VERSION)
        if changed := [k for k, v in self.identity.items() if description["identity"].get(k) != v]:
            raise InputError(
                f"{self.path} is the checkpoint of a run with other {', '.join(changed)}. Repeat "
                "that run's data and settings, or choose another checkpoint."
            )

        def section(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.task.model.load_state_dict(section("model/"))
        for name, velocity in section("momentum/").items():
            parameter = self.task.model.get_parameter(name)
            self.rule.states[parameter]["v"] = velocity.to(parameter.device)
        paths = {name: path.numpy() for name, path in section("path/").items()}
        self.history.take_up(tensors["cost"].numpy(), paths)
        self.epochs.done, self.epochs.shuffle_state = description["step"], tensors["shuffle"]
        torch.set_rng_state(tensors["random/cpu"])
        if self.task.X.is_cuda and "random/cuda" in tensors:
            torch.cuda.set_rng_state(tensors["random/cuda"], self.task.X.device)
        return None

    def save(self) -> None:
        cost, paths = self.history.cost, {k: v[:-1] for k, v in self.history.parameters.items()}
        tensors = {f"model/{name}": value for name, value in self.task.model.state_dict().items()}
        for name, parameter in self.task.model.named_parameters():
            if "v" in self.rule.states[parameter]:
                tensors[f"momentum/{name}"] = self.rule.states[parameter]["v"].to_dense()
        tensors |= {f"path/{name}": torch.from_numpy(path) for name, path in paths.items()}
        tensors |= {"cost": torch.from_numpy(cost), "shuffle": self.epochs.shuffle_state}
        tensors["random/cpu"] = torch.get_rng_state()
        if self.task.X.is_cuda:
            tensors["random/cuda"] = torch.cuda.get_rng_state(self.task.X.device)
        description = {"identity": self.identity, "step": self.epochs.done}
        write_archive(self.path, "checkpoint", FORMAT_VERSION, description, tensors)

    def between(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the batches on, saving between steps: now and then, at the end, and on Ctrl-C."""
        due = time.monotonic() + INTERVAL
        for batch in batches:
            yield batch
            start = time.monotonic()
            wanted = self.interrupted or start > due or self.epochs.done == self.epochs.steps
            if wanted and math.isfinite(self.history.latest_cost()):
                self.save()
                due = time.monotonic() + max(INTERVAL, (time.monotonic() - start) / OVERHEAD)
                if self.interrupted:
                    raise KeyboardInterrupt(f"Saved {self.path}. Run the same again to resume.")

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C in the middle of a step would leave half the parameters moved."""
        ours = threading.current_thread() is threading.main_thread()
        if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
