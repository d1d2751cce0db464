"""Save a run of `train` as it goes, so that the same call picks it up again."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import InputError
from ..loop import Item
from ..steps import Step
from ..support.archives import checksum
from ..support.files import PathLike
from ..support.tensors import Batch
from .memory import describe_step, loose_tensors
from .modes import has_overflowed
from .saved_run import Run
from .scoring import score
from .sources.indexed import Indexed
from .sources.protocol import Supply
from .task import Parts, Task

INTERVAL = 1.0  # seconds between saves, at least
OVERHEAD = 0.05  # the share of the time that saving may take
CONSTANTS = (0.25, 0.75)  # predictions, by whose costs one cost function is told from another


@contextmanager
def resumable(parts: Parts, run: Run) -> Iterator[Parts]:
    if (path := run.task.settings.checkpoint) is None:
        yield parts
        return
    checkpoint = Checkpoint(path, _identity(run.task), run)
    with checkpoint.deferring_interrupts():
        checkpoint.resume()
        batches = checkpoint.between(parts.batches)
        yield parts._replace(batches=batches, step=checkpoint.checked(parts.step))


def _identity(task: Task) -> dict[str, Any]:
    """The settings, the data, the model's shape, and the cost function by two of its values."""
    asked, ranks = task.settings, task.ranks
    shapes = [(name, list(p.shape), p.requires_grad) for name, p in task.model.named_parameters()]

    def hashed(supply: Supply) -> str:
        return " ".join(ranks.gather(checksum("", supply.contents())))

    return describe_step(task) | {
        "epochs": int(asked.epochs),
        "batch size": task.supply.batch_size if isinstance(task.supply, Indexed) else None,
        "patience": asked.patience and int(asked.patience),
        "seed": int(asked.seed) % 2**62,
        "ranks": ranks.size,
        "data": hashed(task.supply),
        "validation": task.held_out and hashed(task.held_out),
        "model": f"{task.model} {shapes}",
        "cost": [f"{_cost_of(constant, task):.5g}" for constant in CONSTANTS],
    }


def _cost_of(constant: float, task: Task) -> float:
    """A source's first batch may differ from call to call, so its targets are set to zero."""
    if task.arrays:
        return task.score(constant=constant).cost
    first = [task.feed(*task.supply.first, copy=True)] if task.supply.first else []
    blank = [Batch(X, tree_map_only(Tensor, torch.zeros_like, y)) for X, y, _ in first]
    return score(task.model, task.cost, blank, task.ranks, constant).cost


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
