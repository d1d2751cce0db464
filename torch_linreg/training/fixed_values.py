"""The values in a model and a cost that a run does not move, and so must be the same to resume.

Which those are is seen by comparing each value at the start of the run with the one that was saved.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..support.compat import upstream
from ..support.ranks import ALONE
from .holdings import captured_by, name_of
from .modes import evaluating, holding
from .randomness import draws_undone
from .scoring import cost_of_batch, score
from .sources.inventory import digest_of
from .task import Task

Digests: TypeAlias = dict[str, str]  # by name
AsSaved: TypeAlias = Callable[[str], set[str]]  # the digests that a checkpoint has for a name

KINDS = ("frozen parameters", "buffers", "attributes", "trainable parameters")
DEVICES = ("cpu", "cuda", "mps", "xpu")
SHORT = 16  # items in a list of settings


def held_fixed(task: Task) -> dict[str, Digests]:
    """Return a digest of each value that no step moves."""
    frozen = {name: p for name, p in task.model.named_parameters() if not p.requires_grad}
    return {
        "frozen parameters": digests_of(frozen),
        "buffers": digests_of(_buffers_in(task.model)),
        "attributes": attributes_of(task),
    }


def digests_of(tensors: Mapping[str, Tensor]) -> Digests:
    return {name: digest_of(t) for name, t in tensors.items() if not nn.parameter.is_lazy(t)}


def trainable_in(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def attributes_of(task: Task) -> Digests:
    """Describe the settings of each layer and of the cost, which their printed form may omit."""
    found = {}
    for name, value in [*_named_in("model", task.model), *_named_in("cost", task.cost)]:
        if (text := _described(value)) is not None:
            found[name] = text
    return found


def fixed_differences(
    task: Task,
    saved: dict[str, Any],
    asked: dict[str, Any],
    state: Mapping[str, Tensor],
    run: dict[str, Any],
) -> Iterator[str]:
    """Yield the kinds of value that are neither as the run began nor as it saved them.

    What the run itself moves, such as a running mean, may start anywhere.
    """

    def as_saved(name: str) -> set[str]:
        return {digest_of(values[name]) for values in (state, run["best"]) if name in values}

    if list(asked["frozen parameters"]) not in (list(saved["frozen parameters"]), run["frozen"]):
        yield "frozen parameters"
    others = {
        kind: list(_other_tensors(saved[kind], asked[kind], as_saved, may_move=kind == "buffers"))
        for kind in ("frozen parameters", "buffers")
    }
    if run["position"]["done"]:  # before the first step, nothing has shown that it moves
        others["attributes"] = _unmoved(
            saved["attributes"], asked["attributes"], lambda name: {run["attributes"].get(name)}
        )
        still = _unmoved(saved["trainable parameters"], asked["trainable parameters"], as_saved)
        untrained = _outside_the_graph(task, still) if still else []
        if untrained and _bear_on_the_cost(task, state, untrained):
            others["untrained parameters"] = untrained
    for kind, names in others.items():
        if names:
            yield f"{kind} (such as {names[0]})"


def _other_tensors(
    starts: Digests, asked: Digests, as_saved: AsSaved, may_move: bool
) -> Iterator[str]:
    for name, digest in asked.items():
        if digest == (start := starts.get(name)):
            continue
        later = as_saved(name)
        is_moved = may_move and bool(later - {start})
        is_new = start is None and not later  # a cache that was made since
        if digest not in later and not is_moved and not is_new:
            yield name


def _unmoved(starts: Digests, asked: Digests, as_saved: AsSaved) -> list[str]:
    """Name the values that differ from the run's start, though the run saved them as they began."""
    differing = (name for name, digest in asked.items() if digest != starts.get(name, digest))
    return [name for name in differing if as_saved(name) == {starts[name]}]


def _outside_the_graph(task: Task, names: list[str]) -> list[str]:
    """Keep the parameters that get no gradient, as opposed to one too small to move them."""
    with evaluating(task.model), torch.enable_grad(), draws_undone(task.feed.device):
        losses = [cost_of_batch(task.cost, task.model, b) for b in task.first_batch(task.supply)]
    reached = upstream(loss.grad_fn for loss in losses)
    return [name for name in names if task.model.get_parameter(name) not in reached]


def _bear_on_the_cost(task: Task, state: Mapping[str, Tensor], names: list[str]) -> bool:
    """Tell a backbone that runs under `no_grad` from a layer that is simply not used."""
    model = task.model
    saved = {n: state[n].to(p.device) for n, p in model.named_parameters() if n in state}
    costs = []
    for values in saved, {name: value for name, value in saved.items() if name not in names}:
        with holding(model, values):
            costs.append(score(model, task.cost, task.first_batch(task.supply), ALONE).cost)
    return abs(costs[0] - costs[1]) > 1e-6 * abs(costs[0])


def _buffers_in(model: nn.Module) -> dict[str, Tensor]:
    """Leave out those of torch's parametrizations, which are part of a parameter's random start."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if type(model.get_submodule(name.rpartition(".")[0])).__module__
        != nn.utils.parametrizations.__name__
    }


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
    return name_of(value) if callable(value) else None
