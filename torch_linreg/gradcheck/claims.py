"""The gradients that autograd and a formula claim."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays import as_tensor
from ..errors import InputError
from .diagnosis import Verdict
from .sandbox import Subject, Watch


class Claim(NamedTuple):
    """The gradient of Σ weights·output, or else why there is none to judge."""

    weights: Tensor
    gradient: Tensor | Verdict
    suspicion: str | None = None  # the likely cause, should it prove wrong


def by_autograd(subject: Subject, position: int, weights: Tensor) -> Claim:
    index = subject.checked[position]

    def gradient(weights: Tensor) -> Tensor:
        leaves, arguments = subject.arguments()
        leaf, original, found = leaves[position], subject.originals[index], None
        with Watch():
            output = subject.output(arguments)
            if output.requires_grad:
                found, bypass = torch.autograd.grad(
                    output, [leaf, original], weights, allow_unused=True
                )
                if found is None and bypass is not None:
                    raise InputError(
                        f"The function ignores input {index} and reaches the same tensor another "
                        "way. Use its arguments; for a module's parameters, use check_module."
                    )
        return torch.zeros_like(leaf) if found is None else found.to_dense().detach()

    try:
        found = gradient(weights)
    except NotImplementedError as error:
        return Claim(weights, Verdict("missing", f"It is not implemented: {error}", 0.0))
    except RuntimeError as error:
        if "returned an invalid gradient" in str(error):
            return Claim(weights, Verdict("shape", f"Its shape is not the input's: {error}"))
        raise
    if found.any() and torch.equal(found, gradient(2 * weights)):
        return Claim(
            weights, found, "It does not follow grad_output: does backward multiply by it?"
        )
    return Claim(weights, found)


def by_formula(subject: Subject, analytic: Callable[..., Any], weights: Tensor) -> Iterator[Claim]:
    arguments = subject.arguments()[1]
    with Watch():
        returned = analytic(*arguments)
    gradients = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(gradients) != len(subject.checked):
        raise InputError(
            f"analytic returned {len(gradients)} gradients for {len(subject.checked)} inputs with "
            "requires_grad. Return one for each, in order."
        )
    for index, given in zip(subject.checked, gradients, strict=True):
        x = subject.point[index]
        gradient = torch.zeros_like(x) if given is None else as_tensor(given, "analytic's gradient")
        yield Claim(torch.ones_like(weights), gradient.detach().double())
