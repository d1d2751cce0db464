"""Keep the state of a model and its step, and put it back."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from ..steps import Step
from ..support.parallel import moved
from .holdings import rules_in


def state_of_rules(step: Step, model: nn.Module) -> list[dict[str, Any]]:
    """What each rule in the step remembers of this model, by the parameters' names."""
    return [
        {
            "lr": None if callable(rule.lr) else rule.lr,  # which on_epoch may have changed
            "taken": rule.taken,
            "states": {k: rule.states[p] for k, p in model.named_parameters() if p in rule.states},
        }
        for rule in rules_in(step)
    ]


def load_rules(step: Step, model: nn.Module, saved: list[dict[str, Any]]) -> None:
    """A state goes to its parameter's device. A rule that has not met the model counts from 0."""
    for rule, kept in zip(rules_in(step), saved, strict=False):
        rule.lr = rule.lr if kept["lr"] is None else kept["lr"]
        rule.taken = kept["taken"] if kept["states"] else 0
        for name, parameter in model.named_parameters():
            rule.states.pop(parameter, None)
            if name in kept["states"]:
                rule.states[parameter] = moved(kept["states"][name], parameter.device)


def snapshot(model: nn.Module, step: Step) -> Callable[[], None]:
    """A function that rolls the model and the step back to what they are now."""
    values, rules = copy.deepcopy((model.state_dict(), state_of_rules(step, model)))

    def roll_back() -> None:
        model.load_state_dict(values)
        load_rules(step, model, copy.deepcopy(rules))

    return roll_back
