"""Inspect, set and restore what a run changes: the model, the step and the random generators."""

import copy
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..costs import Cost
from ..costs import cost as half_mse
from ..model import LinearModel
from ..steps import Rule, Step
from ..support.compat import has_hooks, is_batch_norm, version_of
from ..support.devices import widest_float
from ..support.parallel import moved
from ..support.references import globals_named_by, reachable

# The modes and values of the model


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Put back each layer's mode afterwards, and clear autocast's copies of the weights."""
    modes = {layer: layer.training for layer in model.modules()}
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model with no gradients and no dropout, and move no running statistic."""
    mha = torch.backends.mha
    with modes_restored(model), torch.no_grad(), ExitStack() as stack:
        if torch.is_autocast_enabled("cpu"):  # where attention's path for inference fails
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
        model.eval()
        yield


@contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """Set training mode, unless only some layers are in eval mode, as if frozen on purpose."""
    with modes_restored(model):
        layers = (layer for layer in model.modules() if not any(True for _ in layer.children()))
        if not model.training or not any(layer.training for layer in layers):
            model.train()
        yield


@contextmanager
def using_values(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Have the model compute with these values for a while. Its own are set aside untouched."""
    own = {name: tensor for name, tensor in tensors_of(model).items() if name in values}
    before = {name: tensor.data for name, tensor in own.items()}
    try:
        for name, tensor in own.items():
            tensor.data = values[name]
        yield
    finally:
        for name, tensor in own.items():
            tensor.data = before[name]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers in the state_dict. The others are caches, which may differ in size."""
    buffers = dict(model.named_buffers())
    return {name: buffers[name] for name in model.state_dict() if name in buffers}


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """Return the batch norm layers that are in training mode."""
    return [layer for layer in model.modules() if is_batch_norm(layer) and layer.training]


def has_overflowed(model: nn.Module) -> bool:
    return any(bool(parameter.isnan().any()) for parameter in model.parameters())


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, tensors_of(model).values()))


def is_plain_linear(model: nn.Module) -> bool:
    """Tell whether the model computes X wᵀ + b and no more. Any other may change X in place."""
    hooked = has_hooks(model)
    return type(model) in (LinearModel, nn.Linear) and not hooked and "forward" not in vars(model)


def is_least_squares(model: nn.Module, cost: Cost) -> bool:
    """Tell whether none of the user's code runs, so no batch is changed and any size will do."""
    return is_plain_linear(model) and cost is half_mse


# The state of the step


def snapshot(model: nn.Module, step: Step) -> Callable[[], None]:
    """Return a function that rolls the model and the step back to what they are now."""
    values, rules = copy.deepcopy((model.state_dict(), state_of_rules(step, model)))

    def roll_back() -> None:
        model.load_state_dict(values)
        load_rules(step, model, copy.deepcopy(rules))

    return roll_back


def state_of_rules(step: Step, model: nn.Module) -> list[dict[str, Any]]:
    """Return what each rule in the step remembers of this model, by the parameters' names."""
    return [
        {
            "lr": None if callable(rule.lr) else rule.lr,  # which on_epoch may have changed
            "taken": rule.taken,
            "states": {k: rule.states[p] for k, p in model.named_parameters() if p in rule.states},
        }
        for rule in rules_in(step)
    ]


def load_rules(step: Step, model: nn.Module, saved: list[dict[str, Any]]) -> None:
    """Load each state onto its parameter's device. A rule new to the model counts from 0."""
    for rule, kept in zip(rules_in(step), saved, strict=False):
        if kept["lr"] is not None:
            rule.lr = kept["lr"]
        rule.taken = kept["taken"] if kept["states"] else 0
        for name, parameter in model.named_parameters():
            rule.states.pop(parameter, None)
            if name in kept["states"]:
                rule.states[parameter] = moved(kept["states"][name], parameter.device)


def rules_in(step: Step) -> list[Rule]:
    return [found for found in reachable_from(step) if isinstance(found, Rule)]


def stored_state(step: Step, model: nn.Module) -> dict[object, int]:
    """Return a step's rules, and the tensors outside them, each with a count of its changes."""
    own = set(tensors_of(model).values())
    found = dict[object, int]()
    for held in reachable_from(step):
        if isinstance(held, Rule):
            found[held] = 0
        elif isinstance(held, Tensor) and held not in own and not held.is_inference():
            found[held] = version_of(held)
    return found


DEPTH = 8  # of references followed from the step


def reachable_from(function: object) -> Iterator[object]:
    """Yield what a step or a cost refers to, however it was made of rules and wrappers.

    A checkpoint stores the rules in this order, so it must not change.
    """
    return reachable([function], _referents, DEPTH)


def _referents(value: object) -> list[object]:
    if isinstance(value, Rule):
        return [value.update]
    if isinstance(value, FunctionType):
        named = globals_named_by(value)
        return [*(value.__closure__ or ()), value.__defaults__, vars(value), *named]
    if isinstance(value, Tensor | type | ModuleType):
        return []
    return gc.get_referents(value)


# The random generators


_STARTS = WeakIdKeyDictionary()  # model → seed → the starting values of its calls, numbered


def seed_for_call(model: nn.Module, seed: int) -> int:
    """Return the seed itself for a model's first call, and another for each new start after that.

    So successive calls differ, a script repeats, and so does a run from a restored snapshot.
    """
    starts = _STARTS.setdefault(model, {}).setdefault(seed, {})
    call = starts.setdefault(_hash_of_parameters(model), len(starts))
    return int(np.random.default_rng([seed, call]).integers(2**62)) if call else seed


@torch.no_grad()
def _hash_of_parameters(model: nn.Module) -> int:
    known = (p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    wide = (p.to(torch.promote_types(p.dtype, widest_float(p.device))) for p in known)
    return hash(tuple(size.item() for p in wide for size in (p.sum(), p.norm())))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed what the model and a loader draw, and restore the caller's random state."""
    count = 0 if device.type == "cpu" else torch.get_device_module(device).device_count()
    with torch.random.fork_rng(range(count), device_type=device.type):
        if device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)  # the one call that reaches every kind of accelerator
        yield


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Return the states of the host's generator and the device's, by kind of device."""
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        module = torch.get_device_module(device)
        if module.device_count():
            state[device.type] = module.get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def random_state_restored(device: torch.device) -> Iterator[None]:
    """Put back the random state afterwards."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
