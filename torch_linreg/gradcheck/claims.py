"""The gradients that autograd and a formula claim."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import KeyPath, key_get

from ..errors import InputError
from ..support.tensors import as_tensor
from .diagnosis import Verdict
from .layouts import Layout, scattered
from .subject import Function, Subject, Watch

NESTS = (list, tuple, Mapping)
MAX_PARTS = 16  # further outputs share a backward pass with one of these
IGNORES_GRAD_OUTPUT = "It does not follow grad_output: does backward multiply by it?"
IGNORES_STRIDES = "It changes when {} is not contiguous: does backward ignore strides?"
NEEDS_EVERY_OUTPUT = "It is wrong when some outputs are unused: how does backward treat their None?"


class Claim(NamedTuple):
    """The gradient of Σ weights·output, or else why there is none to judge."""

    weights: Tensor
    gradient: Tensor | Verdict
    suspicion: str | None = None  # the likely cause, should it prove wrong


def by_autograd(subject: Subject, index: int, weights: Tensor) -> Iterator[Claim]:
    """The gradient, and then any other that autograd gives when asked for it in another way."""
    gradient = partial(_gradient, subject, index)
    try:
        found = gradient(weights)
    except NotImplementedError as error:
        yield Claim(weights, Verdict("missing", f"It is not implemented: {error}", 0.0))
        return
    except RuntimeError as error:
        if "returned an invalid gradient" not in str(error):
            raise
        yield Claim(weights, Verdict("shape", f"Its shape is not the input's: {error}"))
        return
    strided = any(isinstance(x, Tensor) and not x.is_contiguous() for x in subject.originals)
    if found.any() and torch.equal(found, gradient(2 * weights)):
        yield Claim(weights, found, IGNORES_GRAD_OUTPUT)
    elif strided and _differ(found, gradient(weights, layout="contiguous")):
        yield Claim(weights, found, IGNORES_STRIDES.format("an input"))
    else:
        yield Claim(weights, found)

    # A backward that refuses such a grad_output says so to its users, and misleads nobody.
    other = found
    with suppress(RuntimeError, AssertionError):
        other = gradient(weights, arrange=scattered) if len(weights) > 1 else found
    if _differ(found, other):
        yield Claim(weights, other, IGNORES_STRIDES.format("grad_output"))
    if (parts := min(subject.output_count, MAX_PARTS)) > 1:
        try:
            alone = [gradient(weights, used=slice(part, None, parts)) for part in range(parts)]
        except (RuntimeError, TypeError, AttributeError) as error:
            yield Claim(weights, Verdict("mismatch", f"It fails when an output is unused: {error}"))
            return
        if _differ(found, other := torch.stack(alone).sum(dim=0)):
            yield Claim(weights, other, NEEDS_EVERY_OUTPUT)


def _gradient(
    subject: Subject,
    index: int,
    weights: Tensor,
    layout: Layout = "given",
    arrange: Callable[[Tensor], Tensor] = torch.clone,  # a backward may overwrite its grad_output
    used: slice = slice(None),
) -> Tensor:
    leaves, arguments = subject.arguments(layout=layout)
    found = None
    with Watch():
        outputs = subject.outputs(arguments)
        pairs = list(zip(outputs, weights.split([part.numel() for part in outputs]), strict=True))
        if pairs := [(part, share) for part, share in pairs[used] if part.requires_grad]:
            found, bypass = torch.autograd.grad(
                [part for part, _ in pairs],
                [leaves[index], subject.originals[index]],
                [arrange(share.view(part.shape).to(part)) for part, share in pairs],
                allow_unused=True,
            )
            if found is None and bypass is not None and used == slice(None):
                raise InputError(
                    f"The function ignores input {subject.position(index)} and reaches the same "
                    "tensor another way. Use its arguments; for a module's parameters, use "
                    "check_module."
                )
    return torch.zeros_like(subject.point[index]) if found is None else found.to_dense().detach()


def _differ(one: Tensor, other: Tensor) -> bool:
    return not torch.allclose(one, other, rtol=1e-9, atol=1e-14 * float(one.nan_to_num().norm()))


def by_formula(subject: Subject, analytic: Function, weights: Tensor) -> Iterator[list[Claim]]:
    arguments = subject.arguments(layout="given")[1]
    with Watch():
        returned = analytic(*arguments)
    for index, given in zip(subject.checked, _one_for_each(subject, returned), strict=True):
        x = subject.point[index]
        gradient = torch.zeros_like(x) if given is None else as_tensor(given, "analytic's gradient")
        yield [Claim(torch.ones_like(weights), gradient.detach().double())]


def _one_for_each(subject: Subject, returned: Any) -> list[Any]:
    """Gradients in order, or nested in lists and dicts as their inputs are."""
    gradients = list(returned) if isinstance(returned, list | tuple) else [returned]
    positions = list(dict.fromkeys(map(subject.position, subject.checked)))
    if len(positions) < len(gradients) == len(subject.checked):
        return gradients
    nested = dict(zip(positions, gradients, strict=False))
    bare = [i for i in subject.checked if not isinstance(nested.get(subject.position(i)), NESTS)]
    if len(gradients) == len(positions) and len(bare) == len(set(map(subject.position, bare))):
        with suppress(LookupError, TypeError, AttributeError):
            return [_within(nested[subject.position(i)], subject.paths[i]) for i in subject.checked]
    raise InputError(
        f"analytic returned {len(gradients)} gradients for {len(subject.checked)} inputs with "
        "requires_grad. Return one for each, in order, or nested as the inputs are."
    )


def _within(gradient: Any, path: KeyPath) -> Any:
    return key_get(gradient, path[1:]) if isinstance(gradient, NESTS) else gradient
