"""Join the other processes that torchrun started. Only rank 0 prints or writes."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ..errors import LinregError
from ..support.devices import choose_device, has_kernels
from ..support.ranks import Ranks

# A rank with no file waits while the others parse theirs. torchrun ends them all if one dies.
PATIENCE = timedelta(days=7)


@contextmanager
def joined() -> Iterator[None]:
    """Join the process group, and silence every rank but the first."""
    gpus = 0 if _asked_device(sys.argv) == "cpu" else torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    backend = "nccl" if gpus and _one_gpu_each() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=PATIENCE)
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


def _asked_device(arguments: list[str]) -> str:
    """Find --device by hand: the ranks join before parsing, so a bad option is reported once."""
    asked = re.findall(r"\0--device[\0=]([^\0]*)", "\0".join(arguments))
    return str(asked[-1]) if asked else "auto"


def launched_ranks() -> Ranks:
    return Ranks(dist.group.WORLD if dist.is_initialized() else None)


def launched_device(request: str) -> str:
    """Resolve "auto" to this rank's GPU where each has one, and refuse an absent device at once."""
    choose_device(request, torch.device("cpu"), worth_a_gpu=False)
    return "cuda" if request == "auto" and dist.is_initialized() and _one_gpu_each() else request


def _one_gpu_each() -> bool:
    """Return whether every rank on this machine has its own GPU, and this rank can use its one."""
    enough = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    return enough and has_kernels("cuda")
