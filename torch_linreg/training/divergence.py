"""Tell a run that diverged from one that is only noisy, and find the rate that would be stable."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from ..errors import DivergenceError
from ..history import History
from ..loop import descend
from ..support.tensors import Batch, Floats
from .bowl import find_bowl
from .epochs import Epochs
from .modes import snapshot
from .scoring import cost_of_all_rows, starting_cost
from .task import Parts, Task

BLOW_UP = 10  # a cost this many times its start is beyond minibatch noise
STEADY_RISE = 10  # so are this many rises in a row, in a full-batch run
CHEAP_COLUMNS = 100  # up to here the stable rate costs about as much as a few steps

STEPS_BETWEEN_CHECKS = 16  # for overflow


@contextmanager
def guarded(parts: Parts, task: Task) -> Iterator[Parts]:
    """Score the start and the end. A run that has diverged is rolled back, and is an error."""
    start, history = starting_cost(task), parts.history
    roll_back = snapshot(parts.model)
    yield parts._replace(batches=_while_finite(parts.batches, history, task))
    history.final_cost = cost_of_all_rows(task)
    if error := _divergence(parts, task, start):
        roll_back()
        raise error


def _while_finite(batches: Iterable[Batch], history: History, task: Task) -> Iterator[Batch]:
    """Reading a cost makes the host wait for a GPU, so there it is read at most once an epoch."""
    epoch = math.ceil(task.rows / task.batch_size)
    between_checks = STEPS_BETWEEN_CHECKS if task.X.is_cpu else max(STEPS_BETWEEN_CHECKS, epoch)
    for steps, batch in enumerate(batches, start=1):
        yield batch
        if steps % between_checks == 0 and not math.isfinite(history.latest_cost()):
            return


def _divergence(parts: Parts, task: Task, start: float) -> DivergenceError | None:
    """A run may have diverged without getting as far as overflow."""
    lr, momentum = task.settings.lr, task.settings.momentum
    history, end = parts.history, parts.history.final_cost
    costs = np.append(history.cost, end)
    finite = all(np.isfinite(values).all() for values in (costs, *history.parameters.values()))
    # Jitter multiplies a cost that starts near 0, but stays below that of predicting 0.
    grew = end - start > (BLOW_UP - 1) * abs(start)
    blew_up = not finite or (grew and not end <= cost_of_all_rows(task, constant=0))
    full_batch, rose, rate = task.batch_size >= task.rows, end > start, None
    if not (full_batch or rose or blew_up):
        return None
    if (bowl := find_bowl(task)) is None:
        diverged = blew_up or (full_batch and rose and _keeps_rising(parts, task, costs))
    else:
        cheap = bowl.X.shape[1] <= CHEAP_COLUMNS
        suspect = rose or (full_batch and (cheap or (costs[1:] > costs[:-1]).any()))
        if blew_up or (suspect and not bowl.is_surely_stable(lr)):
            rate = bowl.stable_rate(lr, momentum, task.batch_size if blew_up else task.rows)
        overshoots = full_batch and momentum > 0  # a stable run may, on its way
        diverged = (rate is not None and lr > rate) or not finite or (blew_up and not overshoots)
    if not diverged:
        return None
    message = (
        f"Training diverges at learning rate {lr:g}: in {len(history)} steps the cost went from "
        f"{start:.6g} to {f'{end:.6g}' if finite else 'overflow'}. {_advice(lr, rate)}."
    )
    return DivergenceError(message, history, rate)


def _keeps_rising(parts: Parts, task: Task, costs: Floats) -> bool:
    """A full-batch run too short to tell is taken further, and then put back where it ended."""
    if len(costs) <= STEADY_RISE and (costs[1:] > costs[:-1]).all():
        roll_back, trial = snapshot(parts.model), History({})
        further = Epochs(task, STEADY_RISE + 2 - len(costs), None)
        descend(*parts._replace(batches=further, history=trial))
        roll_back()
        costs = np.append(costs[:-1], trial.cost)
    return not (costs[1:] <= costs[:-1])[-STEADY_RISE:].any()


def _advice(lr: float, rate: float | None) -> str:
    if rate is None or not 0 < rate < lr:
        return f"Try {lr / 10:.2g}, or scale the columns and the target to about 1"
    digits = 5 if float(f"{rate:.5g}") < lr else 12
    return (
        f"On this data the rate is stable below {rate:.{digits}g}. Try {rate / 2:.2g}, or use fit "
        "without a rate: it needs none"
    )
