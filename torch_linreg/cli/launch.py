"""Join the other processes that torchrun started. Only rank 0 prints or writes."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress

import torch
import torch.distributed as dist

from ..errors import LinregError
from ..support.devices import choose_device
from ..support.ranks import Ranks


@contextmanager
def joined() -> Iterator[None]:
    local = int(os.environ["LOCAL_RANK"])
    one_gpu_each = int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
    on_cpu = any(argument in ("cpu", "--device=cpu") for argument in sys.argv)
    if one_gpu_each and not on_cpu:
        torch.cuda.set_device(local)
    dist.init_process_group("nccl" if one_gpu_each and not on_cpu else "gloo")
    ranks = launched_ranks()
    with ExitStack() as stack:
        if ranks.index:
            stack.enter_context(redirect_stdout(io.TextIOWrapper(io.BytesIO())))
            stack.enter_context(redirect_stderr(io.StringIO()))
        try:
            yield
        finally:
            # torchrun ends every rank once one fails, so wait until rank 0 has said why.
            with suppress(LinregError):
                ranks.gather(None)
            dist.destroy_process_group()


def launched_ranks() -> Ranks:
    return Ranks(dist.group.WORLD if dist.is_initialized() else None)


def launched_device(request: str) -> str:
    """Under NCCL, "auto" is this rank's own GPU. One that is absent is refused at once."""
    choose_device(request, torch.device("cpu"), worth_a_gpu=False)
    on_gpus = dist.is_initialized() and dist.get_backend() == "nccl"
    return "cuda" if request == "auto" and on_gpus else request
