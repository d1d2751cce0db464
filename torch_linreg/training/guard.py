"""Score the start and the end of a run, and undo one that has diverged."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ..errors import InputError
from ..history import History
from ..loop import Item
from ..support.matching import RefusedStepError
from .divergence import divergence, is_within_bounds
from .final_cost import final_cost_of
from .modes import batch_norms, has_overflowed
from .refusals import require_finite_batches
from .scoring import Score
from .snapshots import snapshot
from .task import Parts, Task

STEPS_BETWEEN_CHECKS = 16  # for overflow


@contextmanager
def guarded(parts: Parts, task: Task, restore_best: Callable[[], None]) -> Iterator[Parts]:
    """However the loop ends, patience's best values are restored. They are what is judged.

    Only a fault that spoils the steps themselves puts back the starting values instead.
    """
    history = parts.history
    start = task.glance()
    if task.arrays or start.targets:
        _require_a_cost(start, task)
    roll_back = snapshot(task.model, task.settings.step)
    undo = restore_best
    try:
        yield parts._replace(batches=_while_finite(parts.batches, history, task))
        task.checked_cost.verify()
        overflowed = has_overflowed(task.model)
    except RefusedStepError:
        undo = roll_back
        raise
    finally:
        undo()

    history.mark()
    end = task.glance()
    if not task.arrays:  # one batch can clear a run, but it takes all the rows to condemn it
        if not overflowed and is_within_bounds(start.cost, end.cost):
            history.score = final_cost_of(task)
            return
        start, end = _over_all_rows(task, roll_back)
    history.final_cost = end.cost
    if error := divergence(parts, task, start.cost, overflowed):
        roll_back()
        if overflowed and end.cost < start.cost:  # patience had found something better
            restore_best()
        raise error


def _over_all_rows(task: Task, roll_back: Callable[[], None]) -> tuple[Score, Score]:
    """At the start and at the end. If the start has no cost, the model is left there."""
    end = task.score()
    return_to_the_end = snapshot(task.model, task.settings.step)
    roll_back()
    start = task.score()
    _require_a_cost(start, task)
    return_to_the_end()
    return start, end


def _require_a_cost(start: Score, task: Task) -> None:
    if not math.isfinite(start.cost):
        require_finite_batches(task.supply.in_order())
        task.ranks.gather(None)  # another rank may have found the cause
        if not (start.targets and batch_norms(task.model)):  # whose statistics are not yet learnt
            raise InputError(
                f"The cost is {start.cost} before the first step. Check the model's starting "
                "values, the cost function and that it has labels to score, or scale the data down."
            )


def _while_finite(batches: Iterable[Item], history: History, task: Task) -> Iterator[Item]:
    """Reading a cost makes the host wait for a GPU, so there it is read at most once an epoch.

    A cost alone proves nothing: it is also NaN for a batch whose labels are all ignored.
    """
    epoch = 0 if task.feed.device.type == "cpu" else task.supply.steps or 0
    between_checks = max(STEPS_BETWEEN_CHECKS, epoch)
    for steps, batch in enumerate(batches, start=1):
        yield batch
        if steps % between_checks == 0:
            task.checked_cost.verify()
            if not math.isfinite(history.latest_cost()) and has_overflowed(task.model):
                return
