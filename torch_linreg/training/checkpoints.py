"""Save a run of `train` as it goes, so that the same call picks it up again.

Every key of the file is written out here or in identity.py, fingerprints.py, state.py and
sources.py. To change one is to make a new format, which needs a migration.
"""

import signal
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError
from ..history import History
from ..loop import Item
from ..steps import Step
from ..support.files import (
    FileInUseError,
    PathLike,
    read_archive,
    section,
    with_retries,
    write_archive,
)
from ..support.limits import LIMITS
from ..support.ranks import packed, unpacked
from .identity import (
    attributes_of,
    differences,
    fixed_differences,
    fixed_values,
    frozen_in,
    identity_of,
    portable,
)
from .migrations import from_format_1, from_format_2, in_format_2
from .objective import Backward
from .state import (
    has_overflowed,
    load_rules,
    persistent_buffers,
    random_state,
    set_random_state,
    state_of_rules,
    stored_state,
)
from .task import Epochs, Parts, Position, Task
from .validation import Validator

FORMAT_VERSION = 3

OVERHEAD = 0.05  # the share of the time that saving may take

# A run that fails may have moved buffers, or unfrozen parameters, since it was last saved.
_LAST_RUNS = WeakIdKeyDictionary()  # model → its `fixed_values` as its last run began, and ended


@contextmanager
def resumable(parts: Parts, run: "RunState") -> Iterator[Parts]:
    """Resume from the checkpoint if one was asked for, and yield parts that keep it up to date."""
    path = run.task.settings.checkpoint
    if path is None:
        yield parts
        return
    checkpoint = _Checkpoint(path, identity_of(run.task), run)
    with checkpoint.deferring_interrupts():
        checkpoint.resume()
        batches = checkpoint.between(parts.batches)
        try:
            yield parts._replace(batches=batches, step=checkpoint.checked(parts.step))
        finally:
            checkpoint.remember_the_model()


@dataclass
class _Checkpoint:
    """A checkpoint decides when a run is saved and loaded."""

    path: PathLike
    identity: dict[str, Any]
    run: "RunState"
    interrupted: bool = False

    def resume(self) -> None:
        """Load the file if it exists; otherwise write it, to learn now whether that can be done."""
        began, ended = _LAST_RUNS.get(self.run.task.model, (None, {}))
        if any(self.identity[key] != ended[key] for key in ended):
            began = None
        saved = self.run.read(self.path, self.identity, began)
        if saved:
            self.identity, state, run = saved
            self.run.restore(state, run)
        else:
            self.save()

    def remember_the_model(self) -> None:
        model = self.run.task.model
        with suppress(RuntimeError):  # a device that has failed must not hide the first error
            ended = fixed_values(self.run.task)
            _LAST_RUNS[model] = {key: self.identity[key] for key in ended}, ended

    def save(self) -> None:
        self.run.task.checked_cost.verify()
        if not has_overflowed(self.run.task.model):
            self.run.write(self.path, self.identity)

    def between(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Pass the batches on, saving between steps: now and then, at the end, and on Ctrl-C."""
        due = time.monotonic() + LIMITS.checkpoint_interval
        ranks = self.run.task.ranks
        for batch in batches:
            yield batch
            start = time.monotonic()
            interrupted, late = ranks.merge((self.interrupted, start > due))  # on any rank
            if interrupted:
                self.save()
                raise self._interruption()
            if late:
                self._save_unless_in_use()
                saving = time.monotonic() - start
                due = time.monotonic() + max(LIMITS.checkpoint_interval, saving / OVERHEAD)
        self.save()
        if any(ranks.gather(self.interrupted)):
            raise self._interruption()

    def _save_unless_in_use(self) -> None:
        try:
            self.save()
        except FileInUseError as error:
            warnings.warn(f"{error} The run goes on, and will try again.", stacklevel=1)

    def _interruption(self) -> KeyboardInterrupt:
        return KeyboardInterrupt(f"Saved {self.path}. Run the same again to resume.")

    def checked(self, step: Step) -> Step:
        """Wrap a step, to refuse it if its first call stores what the file would not hold."""
        task = self.run.task

        def checked_step(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
            if self.run.epochs.position.steps > 1:
                return step(parameters, gradients)
            before = stored_state(task.settings.step, task.model)
            step(parameters, gradients)
            if stored_state(task.settings.step, task.model).items() - before.items():
                if task.ranks.index == 0:
                    # If the file stayed, it would refuse the mended step.
                    with_retries(Path(self.path).expanduser().unlink)
                raise InputError(
                    "The step stores tensors or makes rules as it goes, which a checkpoint would "
                    "lose. Keep them in the state of a tl.Rule(update, lr) made beforehand, "
                    "or store plain numbers if they are only a log."
                )
            return None

        return checked_step

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Hold back Ctrl-C, which in the middle of a step would leave half the parameters moved."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._note_interrupt)
        try:
            yield
        except Exception as error:
            if self.interrupted and self.run.task.ranks.group is None:  # it ends a loader's workers
                raise KeyboardInterrupt("Run the same again to resume.") from error
            raise
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note_interrupt(self, *_: object) -> None:
        """Note a Ctrl-C. A second one is not kept waiting, in case a source has hung."""
        self.interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)


# The contents of the file


@dataclass(frozen=True)
class RunState:
    """This is all that a run needs to go on, which it writes to a file and reads back."""

    task: Task
    epochs: Epochs
    validator: Validator
    backward: Backward
    history: History

    def write(self, path: PathLike, identity: dict[str, Any]) -> None:
        """Save the run. Every rank calls this, and the first writes the file."""
        model = self.task.model
        history = self.history
        ranks = self.task.ranks.gather(self._of_this_rank())
        if self.task.ranks.index:
            return
        history.mark()
        at = self.epochs.position
        run = {
            "position": {
                "done": at.steps,
                "epoch": at.epoch,
                "within": at.steps_in_epoch,
                "stopped": at.stopped,
            },
            "cost": history.cost,
            "paths": {name: path[:-1] for name, path in history.parameters.items()},
            "validation": [history.validation, history.validated_at],
            "best": dict(self.validator.best),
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
        description = {"identity": identity, "step": at.steps, "run": tree}
        write_archive(path, "checkpoint", FORMAT_VERSION, description, tensors)

    def read(
        self, path: PathLike, current: dict[str, Any], began: dict[str, Any] | None
    ) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]] | None:
        """Return the saved identity, the model's state and the rest, if they are of this run.

        Every rank calls this, and only the first needs to see the file. The result is None if there
        is no file. `began` is what `fixed_values` gave as a run began, if that run left the model
        as it is.
        """
        task = self.task
        exists = task.ranks.index == 0 and Path(path).expanduser().exists()
        archive = read_archive(path, "checkpoint", FORMAT_VERSION) if exists else None
        version = task.ranks.gather(archive[0] if archive else None)[0]
        current_in_2 = in_format_2(task) if version in (1, 2) else {}
        if archive is None:
            return task.ranks.gather(None)[0]

        _, description, tensors = archive
        saved = description["identity"]
        saved["model"] = portable(saved["model"])
        state = section("model/", tensors)
        if version == 1:
            saved, run = from_format_1(description, tensors, task, current_in_2)
        else:
            run = unpacked(description["run"], section("run/", tensors))
        if version in (1, 2):
            saved = from_format_2(saved, state, run, current, current_in_2)

        changed = differences(saved, current, task.feed.floats)
        began_alike = began is not None and began == {key: saved[key] for key in began}
        if "model" not in changed and not began_alike:
            changed += fixed_differences(task, saved, current, state, run)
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
        history.restore(run["cost"], run["paths"])
        history.validation, history.validated_at = run["validation"]
        self.validator.best = run["best"]
        self.backward.scale, self.backward.finite_steps = own["loss scale"]
        place = run["position"]
        at = Position(
            steps=place["done"],
            epoch=place["epoch"],
            steps_in_epoch=place["within"],
            stopped=place["stopped"],
        )
        self.epochs.position = at
        task.data.resume(own["supply"], at.epoch, skip=at.steps_in_epoch)
        set_random_state(own["random"], task.feed.device)

    def _of_this_rank(self) -> dict[str, Any]:
        """Return the state that differs between ranks.

        Within an epoch each has its own running statistics. The first's are saved as the model's.
        """
        task = self.task
        return {
            "buffers": persistent_buffers(task.model) if task.ranks.index else {},
            "loss scale": [self.backward.scale, self.backward.finite_steps],
            "supply": task.data.state,
            "random": random_state(task.feed.device),
        }


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}
