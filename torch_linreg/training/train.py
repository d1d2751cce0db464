"""`train` runs the loop as it is written, on any nn.Module, with the user's data and step.

It checks what it was given, builds the arguments of `descend`, and wraps them to catch divergence
and to save checkpoints.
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
from .checkpoints import RunState, resumable
from .divergence import guarded
from .feeding import Feed, feed_for, needs_two_rows
from .objective import Backward, objective_of
from .scoring import LESS_MEMORY, DomainCheck
from .sources import BatchSource, CheckedData, Indexed, InMemory, Loader, as_x_and_y, checked_data
from .state import (
    evaluating,
    in_training_mode,
    is_lazy,
    is_plain_linear,
    load_rules,
    modes_restored,
    persistent_buffers,
    random_state_restored,
    reachable_from,
    seed_for_call,
    seeded,
    state_of_rules,
    tensors_of,
    using_values,
)
from .task import Epochs, Parts, Settings, Task, step_from
from .validation import OnEpoch, Validator, about_validation

TRIAL_STEP = 0.1  # the most that a trial step moves a number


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
    placed = list(model.parameters()) if isinstance(model, nn.Module) else X
    ranks = Ranks.for_data(group, device, placed)
    with ranks.failing_together(), plain_memory_errors(LESS_MEMORY):
        step = step_from(lr, momentum, step)
        settings = Settings(step, epochs, batch_size, patience, seed, device, checkpoint)
        with _prepared(model, cost, X, y, validation, settings, ranks) as task:
            history = History(dict(model.named_parameters()))
            backward = Backward(task.feed.device)
            objective = objective_of(task, backward)
            _require_symmetry_breaking(task)
            validator = Validator(task, history, on_epoch)
            batches = Epochs(task, int(epochs), progress, validator)

            parts = Parts(model, objective, batches, step, history)
            with (
                guarded(parts, task, validator.restore_best) as parts,
                resumable(parts, RunState(task, batches, validator, backward, history)) as parts,
            ):
                descend(*parts)
    return history


# Making the model and the data ready for each other


@contextmanager
def _prepared(
    model: nn.Module, cost: Cost, X: Any, y: Any, validation: Any, settings: Settings, ranks: Ranks
) -> Iterator[Task]:
    """Check the arguments, place the model, and yield the task.

    Inside the context the model is in training mode, and what it and a loader draw is seeded.
    """
    _require_trainable(model)
    _refuse_what_is_too_sparse(model, settings, ranks)
    ranks.require_same(**settings.summary(), validation=validation is not None)
    given = checked_data(X, y, settings.batch_size, ranks)
    is_large = given.size > LIMITS.gpu_numbers
    may_move = settings.device == "auto" and is_large and not _holds_host_tensors(cost, model)
    device = _place(model, settings.device, may_move)
    seed = seed_for_call(model, settings.short_seed + ranks.index)
    with seeded(seed, device), in_training_mode(model), ExitStack() as stack:
        fingerprint = None if settings.checkpoint is None else given.fingerprint(device)
        data = given.batches(settings.batch_size, seed, device, ranks)
        if isinstance(data, Loader):
            stack.callback(data.reset_samplers)
        feed = _connect(model, cost, data, ranks)
        # A step that has been used before follows the model to its device.
        load_rules(settings.step, model, state_of_rules(settings.step, model))
        if validation is None:
            held_out = None
            held_out_fingerprint = None
        elif validation is X and y is None:  # two open readings of one source could clash
            held_out = data
            held_out_fingerprint = fingerprint
        else:
            with random_state_restored(device), about_validation():
                rows = _checked_validation(validation, given, settings.batch_size, ranks)
                held_out_fingerprint = (
                    None if settings.checkpoint is None else rows.fingerprint(device)
                )
                held_out = _held_out(rows, data, feed, ranks)
                held_out.connect(feed, copy=not is_plain_linear(model))
        yield Task(
            model=model,
            cost=cost,
            checked_cost=DomainCheck(cost),
            settings=settings,
            data=data,
            held_out=held_out,
            feed=feed,
            ranks=ranks,
            fingerprint=fingerprint,
            held_out_fingerprint=held_out_fingerprint,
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


def _refuse_what_is_too_sparse(model: nn.Module, settings: Settings, ranks: Ranks) -> None:
    advice = "Keep its values as a dense tensor, and build the sparse one from them in forward."
    for name, parameter in model.named_parameters():
        if parameter.layout not in (torch.strided, torch.sparse_coo):
            raise InputError(f"{name} is sparse in a layout that cannot be trained. {advice}")
    if settings.checkpoint is not None or ranks.group is not None:
        for name, tensor in (dict(model.named_parameters()) | persistent_buffers(model)).items():
            if tensor.layout != torch.strided:
                raise InputError(f"{name} is sparse, so cannot be saved or shared. {advice}")


def _holds_host_tensors(cost: Cost, model: nn.Module) -> bool:
    """Tell whether a cost has tensors, such as class weights, that a move would leave behind."""
    moving = set(tensors_of(model).values())
    tensors = (held for held in reachable_from(cost) if isinstance(held, torch.Tensor))
    return any(tensor.is_cpu and tensor.ndim and tensor not in moving for tensor in tensors)


def _place(model: nn.Module, request: Device | None, worth_a_gpu: bool) -> torch.device:
    """Move the model to the requested device, if there is one, and return where it is."""
    home = next(model.parameters()).device
    if request is None:
        return home
    device = choose_device(request, home, worth_a_gpu)
    types = {tensor.dtype for tensor in tensors_of(model).values()}
    if torch.float64 in types and not has_float64(device):
        raise DeviceError(f"Device {request} has no float64. Call model.float() first, or use cpu.")
    model.to(device)
    return device


def _connect(model: nn.Module, cost: Cost, data: BatchSource, ranks: Ranks) -> Feed:
    """Adapt the model and the data to each other. A LinearModel widens to hold float64 data."""
    first = data.first
    device = next(model.parameters()).device
    wide = first is not None and getattr(first[0], "dtype", None) in (torch.float64, torch.int64)
    if any(ranks.gather(wide)) and isinstance(model, LinearModel) and has_float64(device):
        model.double()
    feed = feed_for(model, cost, first, arrays=isinstance(data, InMemory))
    data.connect(feed, copy=not is_plain_linear(model))
    if first and is_lazy(model):
        with evaluating(model):
            model(feed(*first, copy=True).X)
    if any(ranks.gather(first is not None and needs_two_rows(model, feed, first))):
        data.avoid_a_lone_row()
    return feed


def _checked_validation(
    validation: Any, trained: CheckedData, batch_size: int | None, ranks: Ranks
) -> CheckedData:
    X, y = as_x_and_y(validation)
    given = checked_data(X, y, batch_size if isinstance(X, IterableDataset) else None, ranks)
    if given.names and trained.names and given.names != trained.names:
        raise InputError(f"Its columns are {given.names}. Give {trained.names}, in that order.")
    return given


def _held_out(given: CheckedData, data: BatchSource, feed: Feed, ranks: Ranks) -> BatchSource:
    """Return the validation data, in batches of the size that is trained on."""
    whole = isinstance(data, Indexed) and data.steps == 1
    held_out = given.batches(None if whole else data.batch_size, 0, feed.device, ranks)
    if isinstance(held_out, Loader):
        held_out.rewind()
    return held_out


# Networks that cannot break the symmetry of a start of zeros


def _require_symmetry_breaking(task: Task) -> None:
    """Refuse a network that gradient descent cannot move from its start of zeros.

    A layer of zeros passes no gradient back, and its units may all get the same one for ever.
    Whether they do depends on the layers round it, so a few steps are tried on the first batch. A
    layer that would be no better from a random start is only idle in that batch.
    """
    model = task.model
    if is_plain_linear(model) or task.data.first is None:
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
        stuck = _stuck_layers(task, weights, zeros, spread=0)
        idle = _stuck_layers(task, weights, zeros, spread=TRIAL_STEP) if stuck else []
    except REFUSALS:  # the first real step meets the same fault, and explains it
        return
    names = [repr(name or "model") for name in stuck if name not in idle]
    if names:
        raise InputError(
            "A LinearModel starts from zeros, and in this network that leaves the units of layer "
            f"{listed(names)} still or all alike. Build the layers with nn.Linear, or with "
            "LinearModel(..., random=True)."
        )


def _starts_from_zeros(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or parameter.is_sparse:
        return False
    return parameter.requires_grad and not parameter.any()


def _stuck_layers(
    task: Task, weights: Mapping[str, Tensor], zeros: Mapping[str, Tensor], spread: float
) -> list[str]:
    """Return the layers whose units stay alike for a few steps, from noise of this spread.

    Each step can open the way back to one more layer. The model is left as it was.
    """
    model = task.model
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)

    values = {name: spread * noise(parameter) for name, parameter in zeros.items()}
    values |= {name: buffer.clone() for name, buffer in model.named_buffers()}
    stuck = list(weights)
    with using_values(model, values), random_state_restored(task.feed.device):
        for _ in range(len(weights) + 2):
            with modes_restored(model):
                outputs = _differentiable(model(task.first_batch(task.data)[0].X))
                grad_outputs = [noise(output) for output in outputs]
                found = torch.autograd.grad(
                    outputs, list(zeros.values()), grad_outputs, materialize_grads=True
                )
            gradients = dict(zip(zeros.values(), map(Tensor.to_dense, found), strict=True))
            stuck = [name for name in stuck if _is_symmetric(gradients[weights[name]])]
            if not stuck:
                break
            for name, parameter in zeros.items():
                gradient = gradients[parameter]
                if gradient.any():
                    values[name] -= TRIAL_STEP * gradient / gradient.abs().max()
    return stuck


def _differentiable(prediction: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(prediction) if getattr(leaf, "requires_grad", False)]


def _is_symmetric(gradient: Tensor) -> bool:
    """Tell whether a weight's gradient is zero, or the same for each of several units."""
    if not gradient.any():
        return True
    apart = (gradient - gradient[0]).abs().max()
    return len(gradient) > 1 and bool(apart <= 1e-4 * gradient.abs().max())
