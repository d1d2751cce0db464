"""The step rules: how the parameters move, given their gradients."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .errors import (
    InputError,
    bad_option,
    require_count,
    require_fraction,
    require_non_negative,
    require_positive,
)
from .support.matching import refuse_if_sparse
from .support.tensors import real_numbers

Step: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], None]  # parameters, gradients
Schedule: TypeAlias = Callable[[int], float]  # the learning rate, given the steps already taken
State: TypeAlias = dict[str, Any]  # what a rule remembers about one parameter


def sgd(lr: float | Schedule, momentum: float = 0.0, weight_decay: float = 0.0) -> "Rule":
    """Return the step θ ← θ − α·g, for the gradient g and the learning rate α.

    Weight decay λ first adds λ·θ to g. Momentum β steps along v ← β·v + g in its place.

    >>> theta = torch.tensor(0.5)
    >>> sgd(lr=0.1)([theta], [torch.tensor(-1.0)])
    >>> theta
    tensor(0.6000)
    """
    momentum = require_fraction(momentum, "The momentum")
    weight_decay = require_non_negative(weight_decay, "The weight_decay")

    def update(theta: Tensor, g: Tensor, alpha: float, state: State) -> None:
        if weight_decay:
            g = weight_decay * theta + g
        if momentum:
            if "v" not in state:
                state["v"] = torch.zeros_like(theta)
            g = state["v"].mul_(momentum).add_(g)
        theta.sub_(g, alpha=alpha)

    return Rule(update, lr, step="sgd", momentum=momentum, weight_decay=weight_decay)


def adam(
    lr: float | Schedule,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> "Rule":
    """Return Adam: momentum, divided by the usual size of the gradient. At step t, from 1:

        m ← β₁·m + (1 − β₁)·g          m̂ = m / (1 − β₁ᵗ)
        s ← β₂·s + (1 − β₂)·g²         ŝ = s / (1 − β₂ᵗ)
        θ ← θ − α·(m̂ / (√ŝ + ε) + λ·θ)

    >>> theta = torch.tensor([0.5, 0.5])
    >>> adam(lr=0.1)([theta], [torch.tensor([-1000.0, 0.001])])
    >>> theta
    tensor([0.6000, 0.4000])
    """
    if np.shape(betas) != (2,):
        raise bad_option("betas", betas, "Give two numbers, such as (0.9, 0.999)")
    beta1, beta2 = (require_fraction(beta, "A beta") for beta in betas)
    eps = require_non_negative(eps, "The eps")
    weight_decay = require_non_negative(weight_decay, "The weight_decay")

    def update(theta: Tensor, g: Tensor, alpha: float, state: State) -> None:
        if theta.is_complex():
            theta = torch.view_as_real(theta)
        g = real_numbers(g)
        t = state["t"]
        if t == 1:  # in float16, g² and ε would round to zero
            wide = torch.promote_types(g.dtype, torch.float32)
            state["m"] = torch.zeros_like(g, dtype=wide)
            state["s"] = torch.zeros_like(g, dtype=wide)
        m = state["m"].mul_(beta1).add_(g, alpha=1 - beta1)
        s = state["s"].mul_(beta2).addcmul_(g, g, value=1 - beta2)
        size = s.div(1 - beta2**t).sqrt_().add_(eps)
        theta.mul_(1 - alpha * weight_decay).addcdiv_(m, size, value=-alpha / (1 - beta1**t))

    return Rule(update, lr, step="adam", betas=(beta1, beta2), eps=eps, weight_decay=weight_decay)


class Rule:
    """A rule is a step that calls `update(parameter, gradient, rate, state)` for each parameter.

    `state` is that parameter's own dict, in which "t" counts its steps from 1. Checkpoints save it,
    and tell one rule from another by `settings`.
    """

    def __init__(
        self,
        update: Callable[[Tensor, Tensor, float, State], None],
        lr: float | Schedule,
        **settings: Any,
    ) -> None:
        self.update = update
        self.settings = settings
        self.lr = lr if callable(lr) else require_positive(lr, "The learning rate", example=0.01)
        self.states: dict[Tensor, State] = defaultdict(dict)
        self.taken = 0

    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        alpha = rate_at(self.lr, self.taken)
        self.taken += 1
        for theta, g in zip(parameters, gradients, strict=True):
            state = self.states[theta]
            state["t"] = state.get("t", 0) + 1
            try:
                self.update(theta, g, alpha, state)
            except RuntimeError as error:
                refuse_if_sparse(theta, g, error)
                raise


@dataclass(frozen=True)
class Clipped:
    """Take `step` on g ← g·min(1, max_norm/‖g‖), for the length ‖g‖ of all gradients together."""

    step: Step
    max_norm: float

    def __post_init__(self) -> None:
        require_step(self.step)
        require_positive(self.max_norm, "The max_norm", example=1.0)

    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        length = torch.stack([real_numbers(g).norm() for g in gradients]).norm()
        shrink = (self.max_norm / (length + 1e-6)).clamp(max=1)
        self.step(parameters, [g * shrink for g in gradients])


def cosine(lr: float, steps: int) -> Schedule:
    """Return the schedule α = lr·(1 + cos(π·t/steps))/2, which falls to 0 and stays there."""
    require_positive(lr, "The learning rate", example=0.01)
    require_count(steps, "steps")
    return lambda t: lr * (1 + math.cos(math.pi * min(t / steps, 1))) / 2


def warm_up(lr: float | Schedule, steps: int) -> Schedule:
    """Return a schedule that rises linearly over `steps`. Then `lr` takes over, from its start.

    >>> [warm_up(cosine(1.0, steps=2), steps=2)(t) for t in range(6)]
    [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    require_count(steps, "steps")
    return lambda t: rate_at(lr, max(t - steps, 0)) * min((t + 1) / steps, 1)


def rate_at(lr: float | Schedule, t: int) -> float:
    return require_non_negative(lr(t), f"The learning rate at step {t}") if callable(lr) else lr


def require_step(step: Any) -> None:
    try:
        inspect.signature(step).bind("parameters", "gradients")
        usable = step not in (sgd, adam)
    except TypeError:
        usable = False
    if not usable:
        raise InputError(
            "A step is a function of (parameters, gradients). Give one such as tl.adam(0.001), or "
            "tl.Rule(update, lr) for a function of one parameter."
        )
