"""torch's own operator samples as cases for a gradient checker, as they are or with a mistake."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db

from torch_linreg.support.compat import tree_flatten, tree_leaves, tree_unflatten

MAX_ELEMENTS = 1000  # of the inputs, and of the outputs: gradcheck makes a pass for each


class Sample(NamedTuple):
    name: str
    fn: Callable[..., Any]
    inputs: list[Tensor]


def samples(dtype: torch.dtype, each: int, operators: slice = slice(None)) -> Iterator[Sample]:
    """The first few of each operator that has a backward in this type."""
    for op in op_db[operators]:
        if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
            torch.manual_seed(0)
            made = (_sample(op, x) for x in op.sample_inputs("cpu", dtype, requires_grad=True))
            yield from list(islice(filter(_is_small, made), each))


def _is_small(sample: Sample) -> bool:
    def size(tree: Any) -> int:
        return sum(x.numel() for x in tree_leaves(tree) if isinstance(x, Tensor))

    if not sample.inputs or size(sample.inputs) > MAX_ELEMENTS:
        return False
    return size(sample.fn(*sample.inputs)) <= MAX_ELEMENTS


def _sample(op: Any, given: Any) -> Sample:
    leaves, structure = tree_flatten(
        (given.input, given.args, given.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )
    checked = [k for k, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]

    def fn(*tensors: Tensor) -> Any:
        moved = dict(zip(checked, tensors, strict=True))
        values = [moved.get(k, x) for k, x in enumerate(leaves)]
        first, args, kwargs = tree_unflatten(values, structure)
        return given.output_process_fn_grad(op.gradcheck_wrapper(op.op, first, *args, **kwargs))

    return Sample(op.full_name, fn, [leaves[k] for k in checked])


def _last_times(gradient: Tensor, factor: float) -> Tensor:
    changed = gradient.flatten().clone()
    changed[-1] *= factor
    return changed.view(gradient.shape)


MISTAKES: dict[str, Callable[[Tensor], Tensor]] = {
    "twice the gradient": lambda g: 2 * g,
    "its negative": torch.neg,
    "1.0005 times it": lambda g: 1.0005 * g,
    "its last element dropped": lambda g: _last_times(g, 0.0),
    "its last element 0.05% too large": lambda g: _last_times(g, 1.0005),
    "its elements shifted by one": lambda g: g.roll(1),
    "its absolute value": torch.abs,
}


def planted(sample: Sample, mistake: Callable[[Tensor], Tensor]) -> Sample | None:
    """With the mistake in the gradient by its first input, or None if that changes nothing."""

    class Mistaken(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Tensor:
            return mistake(gradient)

    first, *rest = sample.inputs
    outputs = [y for y in tree_leaves(sample.fn(*sample.inputs)) if _needs_grad(y)]
    if not outputs or not first.numel() or first.layout != torch.strided:
        return None
    torch.manual_seed(0)
    total = sum((y.to_dense() * torch.randn(y.shape, dtype=y.dtype)).sum().real for y in outputs)
    (true,) = torch.autograd.grad(total, first, materialize_grads=True)
    if torch.allclose(mistake(true), true, rtol=1e-4, atol=1e-9):
        return None
    return Sample(
        sample.name, lambda x, *others: sample.fn(Mistaken.apply(x), *others), [first, *rest]
    )


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
