"""What a rank asks of torch.distributed, on pretend GPUs."""

import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from second_device import pretend

from torch_linreg.cli.launch import joined, launched_device


def launch(monkeypatch, rank, ranks, options="", has_nccl=True):
    """Set up as torchrun would, and return the mock that stands for joining the group."""
    monkeypatch.setattr(sys, "argv", ["torch-linreg", "fit", "data", *options.split()])
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(dist, "init_process_group", join := mock.Mock())
    monkeypatch.setattr(dist, "destroy_process_group", mock.Mock())
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "is_initialized", lambda: join.called)
    return join


@pytest.mark.parametrize(
    ("gpus", "has_nccl", "options", "backend", "gpu", "auto"),
    [
        (4, True, "--target y", "nccl", 3, "cuda"),
        (4, True, "--target cpu", "nccl", 3, "cuda"),
        (4, True, "--device cpu --device cuda", "nccl", 3, "cuda"),
        (4, False, "--target y", "gloo", 3, "cuda"),
        (2, True, "--target y", "gloo", 1, "auto"),
        (4, True, "--device cpu", "gloo", 0, None),
        (4, True, "--device=cpu --target y", "gloo", 0, None),
    ],
)
def test_the_last_of_four_ranks(monkeypatch, gpus, has_nccl, options, backend, gpu, auto):
    join = launch(monkeypatch, 3, 4, options, has_nccl)
    with pretend(count=gpus), joined():
        assert (join.call_args.args, torch.cuda.current_device()) == ((backend,), gpu)
        assert join.call_args.kwargs["timeout"] >= timedelta(days=1)
        assert launched_device("auto" if auto else "cpu") == (auto or "cpu")


def test_gpus_that_torch_has_no_kernels_for_are_passed_over(monkeypatch):
    join = launch(monkeypatch, 1, 2)
    with pretend(count=2) as gpu:
        gpu.has_kernels = False
        with joined():
            assert join.call_args.args == ("gloo",)
            assert launched_device("auto") == "auto"
