"""Check what `train` was given, and make the model and the data ready for each other."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from ..costs import Cost
from ..errors import DeviceError, InputError
from ..model import LinearModel
from ..support.devices import Device, choose_device, has_float64
from ..support.ranks import Ranks
from .holdings import held_by
from .modes import evaluating, in_training_mode, is_lazy, is_plain, kept_buffers, tensors_of
from .randomness import draws_undone, seed_for_call, seeded
from .review import about_validation
from .settings import Settings
from .snapshots import load_rules, state_of_rules
from .sources.choice import CheckedData, as_x_and_y, checked_data
from .sources.feeding import Feed
from .sources.indexed import Indexed, InMemory
from .sources.loader import Loader
from .sources.protocol import Supply
from .sources.trials import feed_for, needs_two_rows
from .targets import DomainCheck
from .task import Task

WORTH_A_GPU = 2**24  # numbers in X


@contextmanager
def prepared(
    model: nn.Module, cost: Cost, X: Any, y: Any, validation: Any, asked: Settings, ranks: Ranks
) -> Iterator[Task]:
    """Inside, the model is in training mode, and what it and a loader draw is seeded."""
    _require_trainable(model)
    _refuse_what_is_too_sparse(model, asked, ranks)
    ranks.require_same(**asked.summary(), validation=validation is not None)
    given = checked_data(X, y, asked.batch_size, ranks)
    is_large = given.size > WORTH_A_GPU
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
