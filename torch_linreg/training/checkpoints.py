"""Save a run of `train` as it goes, so that the same call picks it up again."""

import signal
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError
from ..loop import Item
from ..steps import Step
from ..support.files import FileInUseError, PathLike, patiently
from .fixed_values import held_fixed
from .holdings import stores_in
from .identity import identity_of
from .modes import has_overflowed
from .saved_run import Run
from .task import Parts

INTERVAL = 1.0  # seconds between saves, at least
OVERHEAD = 0.05  # the share of the time that saving may take

# A run that fails may have moved buffers, or unfrozen parameters, since it was last saved.
_LAST_RUNS = WeakIdKeyDictionary()  # model → its `held_fixed` as its last run began, and ended


@contextmanager
def resumable(parts: Parts, run: Run) -> Iterator[Parts]:
    if (path := run.task.settings.checkpoint) is None:
        yield parts
        return
    checkpoint = Checkpoint(path, identity_of(run.task), run)
    with checkpoint.deferring_interrupts():
        checkpoint.resume()
        batches = checkpoint.between(parts.batches)
        try:
            yield parts._replace(batches=batches, step=checkpoint.checked(parts.step))
        finally:
            checkpoint.remember_the_model()


@dataclass
class Checkpoint:
    path: PathLike
    identity: dict[str, Any]
    run: Run
    interrupted: bool = False

    def resume(self) -> None:
        """Load the file if it exists; otherwise write it, to learn now whether that can be done."""
        began, ended = _LAST_RUNS.get(self.run.task.model, (None, {}))
        if any(self.identity[key] != ended[key] for key in ended):
            began = None
        if saved := self.run.read(self.path, self.identity, began):
            self.identity, state, run = saved
            self.run.restore(state, run)
        else:
            self.save()

    def remember_the_model(self) -> None:
        model = self.run.task.model
        with suppress(RuntimeError):  # a device that has failed must not hide the first error
            ended = held_fixed(self.run.task)
            _LAST_RUNS[model] = {key: self.identity[key] for key in ended}, ended

    def save(self) -> None:
        self.run.task.checked_cost.verify()
        if not has_overflowed(self.run.task.model):
            self.run.write(self.path, self.identity)

    def between(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Pass the batches on, saving between steps: now and then, at the end, and on Ctrl-C."""
        due = time.monotonic() + INTERVAL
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
                due = time.monotonic() + max(INTERVAL, (time.monotonic() - start) / OVERHEAD)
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
        """A step is refused if its first call stores something that the file would not hold."""
        task = self.run.task

        def checked_step(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
            if self.run.epochs.position.done > 1:
                return step(parameters, gradients)
            before = stores_in(task.settings.step, task.model)
            step(parameters, gradients)
            if stores_in(task.settings.step, task.model).items() - before.items():
                if task.ranks.index == 0:
                    patiently(Path(self.path).expanduser().unlink)  # or it refuses the mended step
                raise InputError(
                    "The step stores tensors or makes rules as it goes, which a checkpoint would "
                    "lose. Keep them in the state of a tl.Rule(update, lr) made beforehand, "
                    "or store plain numbers if they are only a log."
                )
            return None

        return checked_step

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C in the middle of a step would leave half the parameters moved."""
        ours = threading.current_thread() is threading.main_thread()
        if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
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
        """A second one is not kept waiting, in case a source has hung."""
        self.interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
