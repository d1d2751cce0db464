"""Keep the state of a model and its step, and put it back."""

import copy
from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from ..steps import State
from .holdings import rules_in
from .task import Task


def snapshot(task: Task) -> Callable[[], None]:
    """A function that rolls the model and the step back to what they are now."""
    values, rules = copy.deepcopy(task.model.state_dict()), rules_in(task.settings.step)
    kept = [_copied(rule.states) for rule in rules]

    def roll_back() -> None:
        task.model.load_state_dict(values)
        for rule, states in zip(rules, kept, strict=True):
            rule.states = _copied(states)

    return roll_back


def _copied(states: dict[Tensor, State]) -> dict[Tensor, State]:
    return defaultdict(dict, {key: copy.deepcopy(state) for key, state in states.items()})
