"""Save a run of `train` as it goes, so that the same call picks it up again."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import InputError
from ..loop import Item
from ..steps import Step
from ..support.files import PathLike
from .holdings import loose_tensors
from .identity import identity_of
from .modes import has_overflowed
from .saved_run import Run
from .task import Parts

INTERVAL = 1.0  # seconds between saves, at least
OVERHEAD = 0.05  # the share of the time that saving may take


@contextmanager
def resumable(parts: Parts, run: Run) -> Iterator[Parts]:
    if (path := run.task.settings.checkpoint) is None:
        yield parts
        return
    checkpoint = Checkpoint(path, identity_of(run.task), run)
    with checkpoint.deferring_interrupts():
        checkpoint.resume()
        batches = checkpoint.between(parts.batches)
        yield parts._replace(batches=batches, step=checkpoint.checked(parts.step))


@dataclass
class Checkpoint:
    path: PathLike
    identity: dict[str, Any]
    run: Run
    interrupted: bool = False

    def resume(self) -> None:
        """Load the file if it exists; otherwise write it, to learn now whether that can be done.

        Only the first rank needs to see it.
        """
        ranks = self.run.task.ranks
        there = ranks.index == 0 and Path(self.path).expanduser().exists()
        if saved := ranks.gather(self.run.read(self.path, self.identity) if there else None)[0]:
            self.run.restore(*saved)
        else:
            self.save()

    def save(self) -> None:
        if not has_overflowed(self.run.task.model):
            self.run.write(self.path, self.identity)

    def between(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Pass the batches on, saving between steps: now and then, at the end, and on Ctrl-C."""
        due, ranks = time.monotonic() + INTERVAL, self.run.task.ranks
        for batch in self._saving_on_error(batches):
            yield batch
            start = time.monotonic()
            interrupted, late = ranks.merge((self.interrupted, start > due))  # on any rank
            if interrupted or late:
                self.save()
                due = time.monotonic() + max(INTERVAL, (time.monotonic() - start) / OVERHEAD)
            if interrupted:
                raise self._interruption()
        self.save()
        if any(ranks.gather(self.interrupted)):
            raise self._interruption()

    def _saving_on_error(self, batches: Iterable[Item]) -> Iterator[Item]:
        """A source or a callback fails between steps, when one process alone can still save."""
        try:
            yield from batches
        except (Exception, KeyboardInterrupt) as error:
            if self.run.task.ranks.group is None:
                self.save()
                if self.interrupted:  # Ctrl-C also ends a loader's workers
                    raise self._interruption() from error
            raise

    def _interruption(self) -> KeyboardInterrupt:
        return KeyboardInterrupt(f"Saved {self.path}. Run the same again to resume.")

    def checked(self, step: Step) -> Step:
        """A step is refused if its first call changes a tensor that the file would not hold."""
        task = self.run.task

        def checked_step(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
            if self.run.epochs.done > 1:
                return step(parameters, gradients)
            before = loose_tensors(task.settings.step, task.model)
            step(parameters, gradients)
            if loose_tensors(task.settings.step, task.model).items() - before.items():
                if task.ranks.index == 0:
                    Path(self.path).expanduser().unlink()  # or it would refuse the mended step
                raise InputError(
                    "The step keeps tensors of its own, which a checkpoint would lose. Write it as "
                    "tl.Rule(update, lr), and keep them in the state that update is given."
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
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note_interrupt(self, *_: object) -> None:
        """A second one is not kept waiting, in case a source has hung."""
        self.interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
