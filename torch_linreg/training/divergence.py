"""Tell a run that diverged from one that is only noisy, undo it, and find a stable rate.

The cost is scored at the start and the end of every run. For a linear model with the squared cost,
the Hessian gives the learning rate beyond which descent diverges.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import DivergenceError, InputError
from ..history import History
from ..loop import Item, descend
from ..steps import Rule, Step
from ..support.devices import autocasting, autograd_on, outside_autocast
from ..support.matching import RefusedStepError
from ..support.ranks import Ranks
from ..support.tensors import Batch, Floats, on_float64_device
from .scoring import Score, cost_of_batch, require_finite_batches
from .state import batch_norms, has_overflowed, rules_in, seeded, snapshot, tensors_of, using_values
from .task import Epochs, Parts, Task

STEPS_BETWEEN_CHECKS = 16  # for overflow

BLOW_UP = 10  # a cost this many times its start is beyond minibatch noise
STEADY_RISE = 10  # so are this many rises in a row, in a full-batch run
CHEAP_COLUMNS = 100  # up to here the stable rate costs about as much as a few steps

PROBE_ROWS = 256  # on which a model and a cost are tried, to see whether they are least squares


@contextmanager
def guarded(parts: Parts, task: Task, restore_best: Callable[[], None]) -> Iterator[Parts]:
    """Yield parts that stop at overflow. Afterwards, undo the run and raise if it diverged.

    However the loop ends, the best values of early stopping are restored, and they are what is
    scored. Only a fault that spoils the steps themselves puts back the starting values instead.
    """
    history = parts.history
    start = task.quick_score()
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
    end = task.quick_score()
    if not task.arrays:  # one batch can pass a run, but it takes all the rows to fail it
        if not overflowed and _is_within_bounds(start.cost, end.cost):
            history.score = _deferred_final_cost(task)
            return
        start, end = _over_all_rows(task, roll_back)
    history.final_cost = end.cost
    error = _divergence_error(parts, task, start.cost, overflowed)
    if error:
        roll_back()
        if overflowed and end.cost < start.cost:  # patience had found something better
            restore_best()
        raise error


def _over_all_rows(task: Task, roll_back: Callable[[], None]) -> tuple[Score, Score]:
    """Score all rows at the start and the end. A model with no cost at the start is left there."""
    end = task.score()
    return_to_the_end = snapshot(task.model, task.settings.step)
    roll_back()
    start = task.score()
    _require_a_cost(start, task)
    return_to_the_end()
    return start, end


def _require_a_cost(start: Score, task: Task) -> None:
    if not math.isfinite(start.cost):
        require_finite_batches(task.data.in_order())
        task.ranks.gather(None)  # another rank may have found the cause
        if not (start.targets and batch_norms(task.model)):  # whose statistics are not yet learnt
            raise InputError(
                f"The cost is {start.cost} before the first step. Check the model's starting "
                "values, the cost function and that it has labels to score, or scale the data down."
            )


def _while_finite(batches: Iterable[Item], history: History, task: Task) -> Iterator[Item]:
    """Pass the batches on until the parameters overflow.

    Reading a cost makes the host wait for a GPU, so there it is read at most once an epoch. A cost
    alone proves nothing: it is also NaN for a batch whose labels are all ignored.
    """
    epoch = 0 if task.feed.device.type == "cpu" else task.data.steps or 0
    between_checks = max(STEPS_BETWEEN_CHECKS, epoch)
    for steps, batch in enumerate(batches, start=1):
        yield batch
        if steps % between_checks == 0:
            task.checked_cost.verify()
            if not math.isfinite(history.latest_cost()) and has_overflowed(task.model):
                return


def _deferred_final_cost(task: Task) -> Callable[[], float]:
    """Return a function that finds the cost over all of a source's rows where the run ended.

    That takes one more reading, so it waits to be asked for, except on several ranks, which cannot
    ask one by one.
    """
    if task.ranks.group is not None:
        return partial(float, task.score().cost)
    tensors = tensors_of(task.model)
    device = task.feed.device
    values = {name: (t.detach().to("cpu", copy=True), t.device) for name, t in tensors.items()}
    precisions = [(kind, torch.get_autocast_dtype(kind)) for kind in autocasting(device)]

    def cost(measure: Callable[[], Score]) -> float:
        with autograd_on(), outside_autocast(device)(), seeded(0, device), ExitStack() as stack:
            for kind, dtype in precisions:
                stack.enter_context(torch.autocast(kind, dtype))
            return measure().cost

    def final_cost() -> float:
        with using_values(task.model, {name: t.to(place) for name, (t, place) in values.items()}):
            if not np.isclose(
                cost(task.quick_score), first_batch, rtol=1e-4, atol=0, equal_nan=True
            ):
                raise InputError(
                    "The model's layers or the cost function have changed since this run, so its "
                    "final_cost cannot be found now. Read it as soon as train returns."
                )
            return cost(task.score)

    first_batch = cost(task.quick_score)
    return final_cost


# Divergence, told from noise


def _is_within_bounds(start: float, end: float) -> bool:
    return end - start <= (BLOW_UP - 1) * abs(start)


def _divergence_error(
    parts: Parts, task: Task, start: float, overflowed: bool
) -> DivergenceError | None:
    """Return the error to raise if the run diverged, which it may have done without overflow."""
    history = parts.history
    end = parts.history.final_cost
    step = task.settings.step
    finite = math.isfinite(end) and not overflowed
    rate = None
    # Jitter multiplies a cost that starts near 0, but stays below that of predicting 0.
    grew = finite and not _is_within_bounds(start, end)
    diverged = not finite or (grew and not end <= task.score(constant=0).cost)
    lrs = [rule.lr for rule in rules_in(step)]
    lr = lrs[0] if len(lrs) == 1 and not callable(lrs[0]) else None
    momentum = _momentum_of_plain_descent(step)
    if lr and task.arrays and momentum is not None:
        diverged, rate = _of_plain_descent(parts, task, start, diverged, finite, lr, momentum)
    if not diverged:
        return None
    at = f" at learning rate {lr:g}" if lr else ""
    ending = f"{end:.6g}" if finite else "overflow"
    message = (
        f"Training diverges{at}: in {len(history)} steps the cost went from {start:.6g} to "
        f"{ending}. {_advice(lr, rate)}."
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
    """Return whether `sgd` at a constant rate diverged, and the stable rate.

    More can be said of it than of other steps, and sooner.
    """
    costs = np.append(parts.history.cost, parts.history.final_cost)
    rate = None
    full_batch = task.data.steps == 1
    rose = costs[-1] > start
    if not (full_batch or rose or blew_up):
        return False, None
    quadratic = _find_quadratic(task)
    if quadratic is None:
        return blew_up or (full_batch and rose and _keeps_rising(parts, task, costs)), None
    cheap = quadratic.X.shape[1] <= CHEAP_COLUMNS
    suspect = rose or (full_batch and (cheap or (costs[1:] > costs[:-1]).any()))
    if blew_up or (suspect and not quadratic.is_surely_stable(lr)):
        rate = quadratic.stable_rate(
            lr, momentum, task.data.batch_size if blew_up else quadratic.rows
        )
    overshoots = full_batch and momentum > 0  # a stable run may, on its way
    too_fast = rate is not None and lr > rate
    diverged = too_fast or not finite or (blew_up and not overshoots)
    return diverged, rate


def _keeps_rising(parts: Parts, task: Task, costs: Floats) -> bool:
    """Tell whether a full-batch cost rises steadily.

    A run too short to tell is taken further, and then put back where it ended.
    """
    if len(costs) <= STEADY_RISE and (costs[1:] > costs[:-1]).all():
        roll_back = snapshot(task.model, task.settings.step)
        further = Epochs(task, STEADY_RISE + 2 - len(costs), None, after_epoch=lambda: False)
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


# The stable learning rate of a linear model


@dataclass(frozen=True)
class _QuadraticCost:
    """This is the squared cost of a linear model, as far as its trainable parameters see it."""

    X: Tensor  # (m, d), without columns if the weight is frozen
    bias: bool
    rows: int  # on all ranks
    ranks: Ranks
    divisor: float  # the Hessian is XᵀX/m over this

    def is_surely_stable(self, lr: float) -> bool:
        """Test `lr` against the Hessian's trace, which bounds its eigenvalues in one read of X."""
        norms = torch.stack([part.norm() for part in self.X.split(4096)])
        squares = float(norms.cpu().double().square().sum())
        trace = self.ranks.merge(squares) / self.rows
        if self.bias:
            trace += 1
        return lr * trace < 1.9 * self.divisor

    def stable_rate(self, lr: float, momentum: float, batch_size: int) -> float:
        """Return 2(1 + β)/λ for the Hessian's largest eigenvalue λ. Beyond it every run diverges.

        Minibatches can diverge below that, so if `lr` is below it they get a rate that is safe.
        """
        X = on_float64_device(self.X)
        hessian = torch.zeros((), dtype=torch.float64, device=X.device)
        steepest = torch.zeros_like(hessian)  # the largest squared length of a row
        for part in X.split(4096):
            rows = part.double()
            if self.bias:
                rows = nn.functional.pad(rows, (0, 1), value=1.0)
            hessian = hessian + rows.T @ rows / self.rows
            steepest = torch.cat([steepest[None], rows.square().sum(dim=1)]).max()
        hessian = self.ranks.merge(hessian)
        steepest_row = self.ranks.merge(float(steepest), max)
        if not hessian.isfinite().all():
            return 0.0
        largest = float(torch.linalg.eigvalsh(hessian)[-1])
        limit = 2 * (1 + momentum) * self.divisor / largest if largest else math.inf
        if lr > limit or batch_size >= self.rows or not largest:
            return limit
        return 2 * (1 - momentum) * self.divisor / (largest + (steepest_row - largest) / batch_size)


def _find_quadratic(task: Task) -> _QuadraticCost | None:
    """Recognise least squares by what the model and the cost compute, whatever their types."""
    arrays = task.arrays
    if arrays is None:
        return None
    own = dict(task.model.named_parameters())
    X = arrays.X
    y = arrays.y
    shaped = own.keys() - {"bias"} == {"weight"} and own["weight"].shape[1:] == X.shape[1:]
    shaped = shaped and X.ndim == 2 and X.is_floating_point()
    if not all(task.ranks.gather(shaped)) or list(task.model.buffers()):
        return None
    multiples = (
        [_multiple_of_half_mse(task.model, X[:PROBE_ROWS], y[:PROBE_ROWS], task.cost)]
        if len(X)
        else []
    )
    found = task.ranks.merge(multiples)
    if not all(found):
        return None
    trainable = {name for name, parameter in own.items() if parameter.requires_grad}
    divisor = len(own["weight"]) / (found[0] or 1)
    columns = X if "weight" in trainable else X[:, :0]
    return _QuadraticCost(columns, "bias" in trainable, arrays.rows, task.ranks, divisor)


def _multiple_of_half_mse(model: nn.Module, X: Tensor, y: Tensor, cost: Cost) -> float | None:
    """Return c if cost(model(X), y) is c times half the mean square of X wᵀ + b − y.

    That is tried at parameters both small and large.
    """
    own = dict(model.named_parameters())
    generator = torch.Generator().manual_seed(0)
    ratios = []
    try:
        with torch.no_grad(), outside_autocast(X.device)():
            # A sum over the rows is no fixed multiple of their mean, so their number varies too.
            for size, rows in (0.01, len(X)), (1.0, 2), (100.0, len(X)), (-1e4, len(X)):
                draw = partial(torch.randn, generator=generator, device="cpu")
                values = {name: size * draw(p.shape).to(p) for name, p in own.items()}
                values["weight"] /= X.abs().sum(dim=1).mean().clamp(min=1)
                prediction = nn.functional.linear(X[:rows], values["weight"], values.get("bias"))
                squares = half_mse(prediction, y[:rows])
                if squares.isfinite():
                    batch = Batch(X[:rows].clone(), y[:rows].clone())
                    with using_values(model, values):
                        ratios.append(float(cost_of_batch(cost, model, batch) / squares))
    except Exception:  # whatever cannot take these rows and values is something else
        return None
    alike = all(math.isclose(ratio, ratios[0], rel_tol=1e-5) for ratio in ratios)
    return ratios[0] if alike and ratios and 0 < ratios[0] < math.inf else None
