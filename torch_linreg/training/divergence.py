"""Tell a run that diverged from one that is only noisy, and find the rate that would be stable."""

import math

import numpy as np

from ..errors import DivergenceError
from ..history import History
from ..loop import descend
from ..steps import Rule, Step
from ..support.tensors import Floats
from .bowl import find_bowl
from .epochs import Epochs
from .holdings import rules_in
from .snapshots import snapshot
from .task import Parts, Task

BLOW_UP = 10  # a cost this many times its start is beyond minibatch noise
STEADY_RISE = 10  # so are this many rises in a row, in a full-batch run
CHEAP_COLUMNS = 100  # up to here the stable rate costs about as much as a few steps


def is_within_bounds(start: float, end: float) -> bool:
    return end - start <= (BLOW_UP - 1) * abs(start)


def divergence(parts: Parts, task: Task, start: float, overflowed: bool) -> DivergenceError | None:
    """A run may have diverged without getting as far as overflow."""
    history = parts.history
    end = parts.history.final_cost
    step = task.settings.step
    finite = math.isfinite(end) and not overflowed
    rate = None
    # Jitter multiplies a cost that starts near 0, but stays below that of predicting 0.
    grew = finite and not is_within_bounds(start, end)
    diverged = not finite or (grew and not end <= task.score(constant=0).cost)
    lrs = [rule.lr for rule in rules_in(step)]
    lr = lrs[0] if len(lrs) == 1 and not callable(lrs[0]) else None
    if lr and task.arrays and (momentum := _momentum_of_plain_descent(step)) is not None:
        diverged, rate = _of_plain_descent(parts, task, start, diverged, finite, lr, momentum)
    if not diverged:
        return None
    at = f" at learning rate {lr:g}" if lr else ""
    message = (
        f"Training diverges{at}: in {len(history)} steps the cost went from {start:.6g} to "
        f"{f'{end:.6g}' if finite else 'overflow'}. {_advice(lr, rate)}."
    )
    if overflowed and not task.arrays:
        message += " If the source is random, check too that it never gives NaN."
    return DivergenceError(message, history, rate)


def _momentum_of_plain_descent(step: Step) -> float | None:
    settings = step.settings if isinstance(step, Rule) else {}
    plain = settings.get("step") == "sgd" and not settings.get("weight_decay")
    return float(settings["momentum"]) if plain else None


def _of_plain_descent(
    parts: Parts, task: Task, start: float, blew_up: bool, finite: bool, lr: float, momentum: float
) -> tuple[bool, float | None]:
    """Whether it diverged, and the stable rate. At a constant rate more can be said, and sooner."""
    costs = np.append(parts.history.cost, parts.history.final_cost)
    rate = None
    full_batch = task.supply.steps == 1
    rose = costs[-1] > start
    if not (full_batch or rose or blew_up):
        return False, None
    if (bowl := find_bowl(task)) is None:
        return blew_up or (full_batch and rose and _keeps_rising(parts, task, costs)), None
    cheap = bowl.X.shape[1] <= CHEAP_COLUMNS
    suspect = rose or (full_batch and (cheap or (costs[1:] > costs[:-1]).any()))
    if blew_up or (suspect and not bowl.is_surely_stable(lr)):
        rate = bowl.stable_rate(lr, momentum, task.supply.batch_size if blew_up else bowl.rows)
    overshoots = full_batch and momentum > 0  # a stable run may, on its way
    return (rate is not None and lr > rate) or not finite or (blew_up and not overshoots), rate


def _keeps_rising(parts: Parts, task: Task, costs: Floats) -> bool:
    """A full-batch run too short to tell is taken further, and then put back where it ended."""
    if len(costs) <= STEADY_RISE and (costs[1:] > costs[:-1]).all():
        roll_back = snapshot(task.model, task.settings.step)
        further = Epochs(task, STEADY_RISE + 2 - len(costs), None, review=lambda: False)
        trial = descend(*parts._replace(batches=further, history=History({})))
        roll_back()
        costs = np.append(costs[:-1], trial.cost)
    return not (costs[1:] <= costs[:-1])[-STEADY_RISE:].any()


def _advice(lr: float | None, rate: float | None) -> str:
    if lr is None or rate is None or not 0 < rate < lr:
        lower = f"{lr / 10:.2g}" if lr else "a lower learning rate"
        return f"Try {lower}, or scale the columns and the target to about 1"
    digits = 5 if float(f"{rate:.5g}") < lr else 12
    return (
        f"On this data the rate is stable below {rate:.{digits}g}. Try {rate / 2:.2g}, or use fit "
        "without a rate: it needs none"
    )
