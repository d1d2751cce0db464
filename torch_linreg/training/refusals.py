"""Say why a model, a cost and a batch do not go together."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..costs import Cost
from ..errors import InputError, LinregError
from ..support.compat import tree_leaves, upstream
from ..support.tensors import Batch, require_finite

LESS_MEMORY = "a smaller batch_size or model"
LONE_ROW = (
    "A batch has one row, and BatchNorm needs at least two to train on. Use another batch_size, "
    "or give the DataLoader drop_last=True."
)


def require_one_number(found: object) -> None:
    if not isinstance(found, Tensor) or found.numel() != 1:
        raise InputError(
            "The cost function must return one number as a tensor. End it with .mean(), and "
            "without .item()."
        )


def cannot_take(refusals: Sequence[tuple[Batch, Exception]]) -> LinregError:
    """Each different reason, beside the first form of the batch that met it."""
    reasons: dict[str, str] = {}
    for batch, error in refusals:
        form = f"X of {_form(batch.X)} and y of {_form(batch.y)}"
        reasons.setdefault(str(error).rstrip("."), form)
    if len(reasons) == 1 and isinstance(only := refusals[0][1], LinregError):
        return type(only)(str(only))
    tried = "; nor ".join(f"{form}: {reason}" for reason, form in reasons.items())
    return InputError(
        f"The model and the cost function cannot take {tried}. Check their sizes and types."
    )


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)} in {str(value.dtype).removeprefix('torch.')}"
    return f"type {type(value).__name__}"


def require_finite_batches(batches: Iterable[Batch]) -> None:
    """For when a cost is not finite, in case that is why."""
    for number, batch in enumerate(batches):
        for part, values in ("X", batch.X), ("y", batch.y):
            for leaf in tree_leaves(values):
                if isinstance(leaf, Tensor):
                    require_finite(leaf.to_dense(), f"Batch {number}'s {part}")


def refusing_hidden_layers(cost: Cost) -> Cost:
    """`cost`, with a look at its first graphs: autograd.grad cannot see into some segments."""
    looks = 2  # the first may be at a blank prediction, to count its labels

    def checked(prediction: Any, y: Any) -> Tensor:
        nonlocal looks
        loss = cost(prediction, y)
        if looks:
            looks -= 1
            kinds = {type(node).__name__ for node in upstream([loss.grad_fn])}
            if "CheckpointFunctionBackward" in kinds:
                raise InputError(
                    "The model uses reentrant activation checkpointing, whose layers would not be "
                    "trained. Give torch.utils.checkpoint use_reentrant=False."
                )
        return loss

    return checked
