"""`train`: the loop run literally, on any nn.Module, with the user's data and step.

Check what `train` was given, and make the model and the data ready for each other.

Refuse a network that gradient descent cannot move from its start of zeros.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import REFUSALS, DeviceError, InputError, plain_memory_errors
from ..history import History
from ..loop import descend
from ..model import LinearModel
from ..steps import Schedule, Step
from ..support.compat import tree_leaves
from ..support.devices import Device, autograd_on, choose_device, has_float64
from ..support.files import PathLike
from ..support.limits import LIMITS
from ..support.ranks import Ranks
from ..support.tensors import Array, Progress
from ..support.text import listed
from .checkpoints import Run, resumable
from .divergence import guarded
from .feeding import Feed, feed_for, needs_two_rows
from .objective import Backward, objective_of
from .scoring import LESS_MEMORY, DomainCheck
from .sources import CheckedData, Indexed, InMemory, Loader, Supply, as_x_and_y, checked_data
from .state import (
    draws_undone,
    evaluating,
    held_by,
    holding,
    in_training_mode,
    is_lazy,
    is_plain,
    kept_buffers,
    load_rules,
    modes_restored,
    seed_for_call,
    seeded,
    state_of_rules,
    tensors_of,
)
from .task import Epochs, Parts, Settings, Task, step_from
from .validation import OnEpoch, Review, about_validation

NUDGE = 0.1  # the most that a trial step moves a number


@autograd_on()
def train(
    model: nn.Module,
    X: Any,
    y: Array | None = None,
    *,
    epochs: int,
    lr: float | Schedule | None = None,
    step: Step | None = None,
    batch_size: int | None = None,
    momentum: float = 0.0,
    cost: Cost = half_mse,
    validation: Any = None,
    patience: int | None = None,
    on_epoch: OnEpoch | None = None,
    seed: int = 0,
    device: Device | None = None,
    checkpoint: PathLike | None = None,
    group: Any = None,
    progress: Progress | None = None,
) -> History:
    """Train `model` in place by θ ← θ − lr·∂cost(model(X), y)/∂θ, or by `step`.

    Without y, X is a Dataset, a DataLoader or another source of (X, y) batches. A run that
    diverges raises DivergenceError, and puts the starting values back.

    >>> from torch_linreg import LinearModel
    >>> model = LinearModel(1)
    >>> history = train(model, [1.0, 2.0, 3.0], [3.0, 5.0, 7.0], lr=0.3, epochs=500)
    >>> round(model.weight.item(), 6), round(model.bias.item(), 6)
    (2.0, 1.0)
    """
    ranks = Ranks.beside(
        group, device, [*model.parameters()] if isinstance(model, nn.Module) else X
    )
    with ranks.failing_together(), plain_memory_errors(LESS_MEMORY):
        step = step_from(lr, momentum, step)
        settings = Settings(step, epochs, batch_size, patience, seed, device, checkpoint)
        with prepared(model, cost, X, y, validation, settings, ranks) as task:
            history = History(dict(model.named_parameters()))
            backward = Backward(task.feed.device)
            objective = objective_of(task, backward)
            require_a_start_that_can_move(task)
            review = Review(task, history, on_epoch)
            batches = Epochs(task, int(epochs), progress, review)

            parts = Parts(model, objective, batches, step, history)
            with (
                guarded(parts, task, review.restore_best) as parts,
                resumable(parts, Run(task, batches, review, backward, history)) as parts,
            ):
                descend(*parts)
    return history


# Making the model and the data ready for each other


@contextmanager
def prepared(
    model: nn.Module, cost: Cost, X: Any, y: Any, validation: Any, asked: Settings, ranks: Ranks
) -> Iterator[Task]:
    """Inside, the model is in training mode, and what it and a loader draw is seeded."""
    _require_trainable(model)
    _refuse_what_is_too_sparse(model, asked, ranks)
    ranks.require_same(**asked.summary(), validation=validation is not None)
    given = checked_data(X, y, asked.batch_size, ranks)
    is_large = given.size > LIMITS.gpu_numbers
    may_move = asked.device == "auto" and is_large and not _holds_host_tensors(cost, model)
    device = _place(model, asked.device, may_move)
    seed = seed_for_call(model, asked.short_seed + ranks.index)
    with seeded(seed, device), in_training_mode(model), ExitStack() as stack:
        contents = None if asked.checkpoint is None else given.contents(device)
        supply = given.supply(asked.batch_size, seed, device, ranks)
        if isinstance(supply, Loader):
            stack.callback(supply.reset_samplers)
        feed = _connect(model, cost, supply, ranks)
        # A step that has been used before follows the model to its device.
        load_rules(asked.step, model, state_of_rules(asked.step, model))
        if validation is None:
            held_out = held_out_contents = None
        elif validation is X and y is None:  # two open readings of one source could clash
            held_out = supply
            held_out_contents = contents
        else:
            with draws_undone(device), about_validation():
                rows = _checked_validation(validation, given, asked.batch_size, ranks)
                held_out_contents = None if asked.checkpoint is None else rows.contents(device)
                held_out = _held_out(rows, supply, feed, ranks)
                held_out.connect(feed, copy=not is_plain(model))
        yield Task(
            model=model,
            cost=cost,
            checked_cost=DomainCheck(cost),
            settings=asked,
            supply=supply,
            held_out=held_out,
            feed=feed,
            ranks=ranks,
            contents=contents,
            held_out_contents=held_out_contents,
        )


def _require_trainable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise InputError("There is nothing to train. Pass an nn.Module with trainable parameters.")
    if any(not nn.parameter.is_lazy(p) and p.is_inference() for p in model.parameters()):
        raise InputError(
            "The model was built in inference_mode, so has no gradients. Build it outside."
        )
    if isinstance(model, DistributedDataParallel):
        raise InputError("train shares the gradients itself. Pass model.module, and group=.")


def _refuse_what_is_too_sparse(model: nn.Module, asked: Settings, ranks: Ranks) -> None:
    advice = "Keep its values as a dense tensor, and build the sparse one from them in forward."
    for name, parameter in model.named_parameters():
        if parameter.layout not in (torch.strided, torch.sparse_coo):
            raise InputError(f"{name} is sparse in a layout that cannot be trained. {advice}")
    if asked.checkpoint is not None or ranks.group is not None:
        for name, tensor in (dict(model.named_parameters()) | kept_buffers(model)).items():
            if tensor.layout != torch.strided:
                raise InputError(f"{name} is sparse, so cannot be saved or shared. {advice}")


def _holds_host_tensors(cost: Cost, model: nn.Module) -> bool:
    """Tell whether a cost has tensors, such as class weights, that a move would leave behind."""
    moving = set(tensors_of(model).values())
    tensors = (held for held in held_by(cost) if isinstance(held, torch.Tensor))
    return any(tensor.is_cpu and tensor.ndim and tensor not in moving for tensor in tensors)


def _place(model: nn.Module, request: Device | None, worth_a_gpu: bool) -> torch.device:
    home = next(model.parameters()).device
    if request is None:
        return home
    device = choose_device(request, home, worth_a_gpu)
    types = {tensor.dtype for tensor in tensors_of(model).values()}
    if torch.float64 in types and not has_float64(device):
        raise DeviceError(f"Device {request} has no float64. Call model.float() first, or use cpu.")
    model.to(device)
    return device


def _connect(model: nn.Module, cost: Cost, supply: Supply, ranks: Ranks) -> Feed:
    """Fit the model and the data to each other. A LinearModel widens to hold float64 data."""
    first = supply.first
    device = next(model.parameters()).device
    wide = first is not None and getattr(first[0], "dtype", None) in (torch.float64, torch.int64)
    if any(ranks.gather(wide)) and isinstance(model, LinearModel) and has_float64(device):
        model.double()
    feed = feed_for(model, cost, first, arrays=isinstance(supply, InMemory))
    supply.connect(feed, copy=not is_plain(model))
    if first and is_lazy(model):
        with evaluating(model):
            model(feed(*first, copy=True).X)
    if any(ranks.gather(first is not None and needs_two_rows(model, feed, first))):
        supply.avoid_a_lone_row()
    return feed


def _checked_validation(
    validation: Any, trained: CheckedData, batch_size: int | None, ranks: Ranks
) -> CheckedData:
    X, y = as_x_and_y(validation)
    given = checked_data(X, y, batch_size if isinstance(X, IterableDataset) else None, ranks)
    if given.names and trained.names and given.names != trained.names:
        raise InputError(f"Its columns are {given.names}. Give {trained.names}, in that order.")
    return given


def _held_out(given: CheckedData, supply: Supply, feed: Feed, ranks: Ranks) -> Supply:
    """It is scored in batches of the size that is trained on."""
    whole = isinstance(supply, Indexed) and supply.steps == 1
    held_out = given.supply(None if whole else supply.batch_size, 0, feed.device, ranks)
    if isinstance(held_out, Loader):
        held_out.rewind()
    return held_out


# Networks that cannot break the symmetry of a start of zeros


def require_a_start_that_can_move(task: Task) -> None:
    """A layer of zeros passes no gradient back, and its units may all get the same one for ever.

    Whether they do depends on the layers round it, so a few steps are tried on the first batch.
    A layer that would be no better from a random start is only idle in that batch.
    """
    model = task.model
    if is_plain(model) or task.supply.first is None:
        return
    weights = {
        name: parameter
        for name, layer in model.named_modules()
        for role, parameter in layer.named_parameters(recurse=False)
        if isinstance(layer, LinearModel) and role == "weight" and _starts_from_zeros(parameter)
    }
    if not weights:
        return
    zeros = {name: p for name, p in model.named_parameters() if _starts_from_zeros(p)}
    try:
        stuck = _stuck(task, weights, zeros, spread=0)
        idle = _stuck(task, weights, zeros, spread=NUDGE) if stuck else []
    except REFUSALS:  # the first real step meets the same fault, and explains it
        return
    if names := [repr(name or "model") for name in stuck if name not in idle]:
        raise InputError(
            "A LinearModel starts from zeros, and in this network that leaves the units of layer "
            f"{listed(names)} still or all alike. Build the layers with nn.Linear, or with "
            "LinearModel(..., random=True)."
        )


def _starts_from_zeros(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or parameter.is_sparse:
        return False
    return parameter.requires_grad and not parameter.any()


def _stuck(
    task: Task, weights: Mapping[str, Tensor], zeros: Mapping[str, Tensor], spread: float
) -> list[str]:
    """The layers whose units do not part in a few steps, from noise of this spread.

    Each step can open the way back to one more layer. The model is left as it was.
    """
    model = task.model
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)

    values = {name: spread * noise(parameter) for name, parameter in zeros.items()}
    values |= {name: buffer.clone() for name, buffer in model.named_buffers()}
    stuck = list(weights)
    with holding(model, values), draws_undone(task.feed.device):
        for _ in range(len(weights) + 2):
            with modes_restored(model):
                outputs = _differentiable(model(task.first_batch(task.supply)[0].X))
                pulls = [noise(output) for output in outputs]
                found = torch.autograd.grad(
                    outputs, list(zeros.values()), pulls, materialize_grads=True
                )
            gradients = dict(zip(zeros.values(), map(Tensor.to_dense, found), strict=True))
            stuck = [name for name in stuck if _moves_as_one(gradients[weights[name]])]
            if not stuck:
                break
            for name, parameter in zeros.items():
                if (gradient := gradients[parameter]).any():
                    values[name] -= NUDGE * gradient / gradient.abs().max()
    return stuck


def _differentiable(prediction: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(prediction) if getattr(leaf, "requires_grad", False)]


def _moves_as_one(gradient: Tensor) -> bool:
    """Whether a weight's gradient is zero, or the same for each of several units."""
    if not gradient.any():
        return True
    apart = (gradient - gradient[0]).abs().max()
    return len(gradient) > 1 and bool(apart <= 1e-4 * gradient.abs().max())
