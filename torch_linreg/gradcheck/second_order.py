"""A gradient as a function to be checked in its turn, and what a mistake in that one means."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..support.compat import tree_leaves
from ..support.tensors import real_numbers
from .diagnosis import MISSING, Verdict
from .subject import Function, Subject, outputs_of

CUT = (
    "is it marked once_differentiable, or does it use NumPy, a detach, or a tensor that forward "
    "computed and did not return?"
)
PERHAPS_CUT = "The first derivative is right, so perhaps backward is not itself differentiable:"


def differentiated(fn: Function, subject: Subject) -> Function:
    """(*inputs, grad_outputs) ↦ the gradients of `fn`, in one flat tensor."""
    inputs = subject.inputs
    counted = [part.real for part in subject.like_outputs(1.0 - subject.ignored)]

    def gradients(*arguments: Any) -> Tensor:
        leaves = tree_leaves(arguments[:-1])
        tensors = {i: leaves[i].clone() for i in inputs.tensors}
        outputs = outputs_of(fn(*inputs.with_tensors(tensors)))
        triples = zip(outputs, tree_leaves(arguments[-1]), counted, strict=True)
        pairs = [(y, (v * mask).to(y.dtype)) for y, v, mask in triples if y.requires_grad]
        by = [leaves[i] for i in inputs.checked]
        if not pairs:
            return torch.zeros(0, device=by[0].device)
        outputs, grad_outputs = map(list, zip(*pairs, strict=True))
        found = torch.autograd.grad(outputs, by, grad_outputs, create_graph=True, allow_unused=True)
        parts = [torch.zeros_like(x) if g is None else g for x, g in zip(by, found, strict=True)]
        return torch.cat([real_numbers(part).flatten().to(by[0].device) for part in parts])

    return gradients


def undifferentiable(error: object) -> Verdict:
    return Verdict("undifferentiable", f"The backward is not itself differentiable: {error}")


def as_second_order(verdict: Verdict) -> Verdict:
    if verdict.kind == "missing":
        return undifferentiable(CUT if verdict.cause == MISSING else verdict.cause)
    if verdict.kind in ("scale", "sign", "partial", "mismatch"):
        return replace(verdict, cause=f"{verdict.cause} {PERHAPS_CUT} {CUT}")
    return verdict
