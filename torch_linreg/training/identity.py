"""What tells one run from another, for ranks to agree on and a checkpoint to be held to.

It takes in the values of the model and the cost that the run does not move, which must be the same
to resume. Which those are is seen by comparing each value at the start of the run with the one that
was saved.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..costs import Cost
from ..steps import Clipped, Rule, Step, rate_at
from ..support.compat import upstream
from ..support.devices import autocasting
from ..support.files import checksum
from ..support.ranks import SINGLE_PROCESS
from ..support.references import captured_by
from ..support.tensors import Batch
from .feeding import as_pair
from .fingerprints import Fingerprint, ValueDigests, are_same_rows, digest_of
from .scoring import cost_of_batch, score
from .sources import BatchSource, Indexed, InMemory
from .state import evaluating, random_state_restored, reachable_from, rules_in, using_values
from .task import Task

RATES = 256  # of a schedule, at evenly spaced steps

Digests: TypeAlias = dict[str, str]  # by name
AsSaved: TypeAlias = Callable[[str], set[str]]  # the digests that a checkpoint has for a name

KINDS = ("frozen parameters", "buffers", "attributes", "trainable parameters")
DEVICES = ("cpu", "cuda", "mps", "xpu")
SHORT = 16  # items in a list of settings


def identity_of(task: Task) -> dict[str, Any]:
    """Describe a run for a checkpoint. The keys are part of the format, and name a difference."""
    settings = task.settings
    model = task.model
    shapes = [(name, list(p.shape), str(p.dtype)) for name, p in model.named_parameters()]
    kinds = sorted(autocasting(task.feed.device))
    first = _first_batch(task)
    return describe_step(task) | {
        "schedule": _schedules(task),
        "numbers in the step": _numbers_in(settings.step),
        "epochs": int(settings.epochs),
        "batch size": task.data.batch_size if isinstance(task.data, Indexed) else None,
        "patience": None if settings.patience is None else int(settings.patience),
        "seed": settings.short_seed,
        "ranks": task.ranks.size,
        "data": _digests_by_rank(task, task.data, task.fingerprint),
        "validation": _digests_by_rank(task, task.held_out, task.held_out_fingerprint),
        "model": portable(f"{model} {shapes}"),
        "layers in eval mode": [name for name, part in model.named_modules() if not part.training],
        "autocast": sorted({str(torch.get_autocast_dtype(kind)) for kind in kinds}),
        **fixed_values(task),
        "trainable parameters": _digests_of(_trainable_in(model)),
        "cost": str(cost_at_fixed_prediction(task, _at_fixed_values(model, task.cost), first)),
        "cost function": _name_of(task.cost),
        "targets of that cost": task.ranks.gather(ValueDigests([b.y for b in first]).digests()),
    }


def differences(saved: dict[str, Any], current: dict[str, Any], floats: torch.dtype) -> list[str]:
    """Return the keys in which two identities differ, but for those of `fixed_differences`."""
    tests: dict[str, Callable[[Any, Any], bool]] = {
        "data": _are_same_on_each_rank,
        "validation": _are_same_on_each_rank,
        "cost": partial(_are_close_costs, floats),
    }
    are_random = saved["targets of that cost"] != current["targets of that cost"]
    skipped = {*KINDS, "targets of that cost", "cost" if are_random else "cost function"}
    unequal = (key for key in current | saved if saved.get(key) != current.get(key))
    return [
        key
        for key in unequal
        if key not in skipped and not (key in tests and tests[key](saved[key], current[key]))
    ]


def _are_same_on_each_rank(saved: Any, current: Any) -> bool:
    comparable = (
        isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current)
    )
    return comparable and all(map(are_same_rows, saved, current))


def _are_close_costs(floats: torch.dtype, saved: str, current: str) -> bool:
    """Compare two costs loosely, since one may come out a little differently on another device."""
    return math.isclose(
        float(saved), float(current), rel_tol=max(1e-5, 2 * torch.finfo(floats).eps)
    )


def portable(printed: str) -> str:
    """Drop from a printed model its addresses, and the `bias=` that only newer torch shows."""
    return re.sub(r" at 0x\w+|, bias=(True|False)", "", printed)


def _digests_by_rank(
    task: Task, data: BatchSource | None, fingerprint: Fingerprint | None
) -> list[Digests] | None:
    if data is None:
        return None
    if fingerprint is not None:
        return task.ranks.gather(fingerprint.digests)
    assert isinstance(data, InMemory)
    rows = checksum("", {"X": data.X, "y": data.y})
    return task.ranks.gather({"known by": "its arrays", "rows": rows})


# The step


def describe_step(task: Task) -> dict[str, str]:
    """Describe the step, for ranks and checkpoints. A schedule is known by a few rates."""
    step = task.settings.step
    steps = _steps(task)
    found: dict[str, list[Any]] = defaultdict(list)
    if not isinstance(step, Rule | Clipped):
        found["step"].append(_name_of(step))
    for part in reachable_from(step):
        if isinstance(part, Clipped):
            found["max_norm"].append(float(part.max_norm))
        if isinstance(part, Rule):
            taken = sorted({0, steps // 8, steps // 2, max(steps - 1, 0)})
            rates = [rate_at(part.lr, t) for t in taken] if callable(part.lr) else part.lr
            for key, value in (
                {"step": _name_of(part.update), "lr": rates} | part.settings
            ).items():
                found[key].append(value)
    return {key: json.dumps(values, default=str) for key, values in found.items()}


def _steps(task: Task) -> int:
    return int(task.settings.epochs) * (task.data.steps or 1)


def _schedules(task: Task) -> list[str]:
    """Return a digest of each schedule's rates, to six digits."""
    taken = range(0, _steps(task), max(_steps(task) // RATES, 1))
    schedules = [rule.lr for rule in rules_in(task.settings.step) if callable(rule.lr)]
    return [checksum(" ".join(f"{rate_at(lr, t):.6g}" for t in taken), {}) for lr in schedules]


def _numbers_in(step: Step) -> list[str]:
    """Return the floats that the user's own functions read, such as a rate in a closure."""
    found: list[Any] = []
    while isinstance(step, Clipped):
        step = step.step
    for function in step, *(rule.update for rule in rules_in(step)):
        if isinstance(function, partial):
            found += [*function.args, *function.keywords.values()]
        elif isinstance(function, FunctionType) and function.__module__ != Rule.__module__:
            found += captured_by(function).values()
    return sorted(str(value) for value in found if isinstance(value, float))


# The cost function


def cost_at_fixed_prediction(task: Task, cost: Cost, batches: list[Batch]) -> float:
    """Return the cost of a fixed prediction, which depends on the cost function and y alone."""
    return score(task.model, cost, batches, task.ranks, instead=_fixed_pattern).cost


def _fixed_pattern(like: Tensor) -> Tensor:
    """Return values that could be probabilities, and that differ from class to class."""
    steps = torch.arange(like.numel(), device=like.device) % 7
    return (0.125 + steps / 8).to(like.dtype).view(like.shape)


def _first_batch(task: Task) -> list[Batch]:
    """Return the first batch. A shuffled source's is that under fixed seeds, whatever the start."""
    if task.fingerprint is None or task.fingerprint.first is None:
        return task.first_batch(task.data)
    return [task.feed(*as_pair(task.fingerprint.first), copy=True)]


def _at_fixed_values(model: nn.Module, cost: Cost) -> Cost:
    """Wrap `cost` so that it sees fixed parameters.

    A cost may read the model's parameters, as a penalty does, and those may start anywhere.
    """

    def fixed(prediction: Any, y: Any) -> Tensor:
        with using_values(model, values):
            return cost(prediction, y)

    values = {
        name: _fixed_pattern(parameter)
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter)
    }
    return fixed


# Values that the run does not move


def fixed_values(task: Task) -> dict[str, Digests]:
    """Return a digest of each value that no step moves."""
    frozen = {name: p for name, p in task.model.named_parameters() if not p.requires_grad}
    return {
        "frozen parameters": _digests_of(frozen),
        "buffers": _digests_of(_buffers_in(task.model)),
        "attributes": attributes_of(task),
    }


def _digests_of(tensors: Mapping[str, Tensor]) -> Digests:
    return {name: digest_of(t) for name, t in tensors.items() if not nn.parameter.is_lazy(t)}


def frozen_in(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def _trainable_in(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def _buffers_in(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers, but for those of torch's parametrizations, which start at random."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if type(model.get_submodule(name.rpartition(".")[0])).__module__
        != nn.utils.parametrizations.__name__
    }


def attributes_of(task: Task) -> Digests:
    """Describe the settings of each layer and of the cost, which their printed form may omit."""
    found = {}
    for name, value in [*_named_in("model", task.model), *_named_in("cost", task.cost)]:
        text = _described(value)
        if text is not None:
            found[name] = text
    return found


def _named_in(place: str, holder: Any) -> Iterator[tuple[str, Any]]:
    """Yield the public values that an object, its layers or a function's closure hold."""
    named = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, FunctionType):
        named = captured_by(holder)
    elif isinstance(holder, partial):
        named = dict(holder.keywords)
        yield from _named_in(place, holder.func)
    for name, value in named.items():
        if not name.startswith("_") and name != "training":
            yield f"{place}.{name}", value
    if isinstance(holder, nn.Module):
        for name, layer in holder.named_children():
            yield from _named_in(f"{place}.{name}", layer)


def _described(value: Any) -> str | None:
    """Return None for what may differ between processes, such as a path, a device or a logger."""
    if isinstance(value, Tensor):
        return None if value.requires_grad else digest_of(value)
    if isinstance(value, list | tuple):
        parts = list(map(_described, value[: SHORT + 1]))
        return None if len(parts) > SHORT or None in parts else str(parts)
    if isinstance(value, str):
        return value if value.isidentifier() and value not in DEVICES else None
    if isinstance(value, Real):
        return str(float(value))
    if value is None:
        return "None"
    return _name_of(value) if callable(value) else None


def fixed_differences(
    task: Task,
    saved: dict[str, Any],
    current: dict[str, Any],
    state: Mapping[str, Tensor],
    run: dict[str, Any],
) -> Iterator[str]:
    """Yield the kinds of value that are neither as the run began nor as it saved them.

    What the run itself moves, such as a running mean, may start anywhere.
    """

    def as_saved(name: str) -> set[str]:
        return {digest_of(values[name]) for values in (state, run["best"]) if name in values}

    if list(current["frozen parameters"]) not in (list(saved["frozen parameters"]), run["frozen"]):
        yield "frozen parameters"
    others = {
        kind: list(_other_tensors(saved[kind], current[kind], as_saved, may_move=kind == "buffers"))
        for kind in ("frozen parameters", "buffers")
    }
    if run["position"]["done"]:  # before the first step, nothing has shown that it moves
        others["attributes"] = _unmoved(
            saved["attributes"], current["attributes"], lambda name: {run["attributes"].get(name)}
        )
        still = _unmoved(saved["trainable parameters"], current["trainable parameters"], as_saved)
        untrained = _outside_the_graph(task, still) if still else []
        if untrained and _affect_the_cost(task, state, untrained):
            others["untrained parameters"] = untrained
    for kind, names in others.items():
        if names:
            yield f"{kind} (such as {names[0]})"


def _other_tensors(
    starts: Digests, current: Digests, as_saved: AsSaved, may_move: bool
) -> Iterator[str]:
    for name, digest in current.items():
        start = starts.get(name)
        if digest == start:
            continue
        later = as_saved(name)
        is_moved = may_move and bool(later - {start})
        is_new = start is None and not later  # a cache that was made since
        if digest not in later and not is_moved and not is_new:
            yield name


def _unmoved(starts: Digests, current: Digests, as_saved: AsSaved) -> list[str]:
    """Name the values that differ from the run's start, though the run saved them as they began."""
    differing = (name for name, digest in current.items() if digest != starts.get(name, digest))
    return [name for name in differing if as_saved(name) == {starts[name]}]


def _outside_the_graph(task: Task, names: list[str]) -> list[str]:
    """Keep the parameters that get no gradient, as opposed to one too small to move them."""
    with evaluating(task.model), torch.enable_grad(), random_state_restored(task.feed.device):
        losses = [cost_of_batch(task.cost, task.model, b) for b in task.first_batch(task.data)]
    reached = upstream(loss.grad_fn for loss in losses)
    return [name for name in names if task.model.get_parameter(name) not in reached]


def _affect_the_cost(task: Task, state: Mapping[str, Tensor], names: list[str]) -> bool:
    """Tell a backbone that runs under `no_grad` from a layer that is simply not used."""
    model = task.model
    saved = {n: state[n].to(p.device) for n, p in model.named_parameters() if n in state}
    costs = []
    for values in saved, {name: value for name, value in saved.items() if name not in names}:
        with using_values(model, values):
            costs.append(score(model, task.cost, task.first_batch(task.data), SINGLE_PROCESS).cost)
    return abs(costs[0] - costs[1]) > 1e-6 * abs(costs[0])


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)
