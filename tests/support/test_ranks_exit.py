import os
import subprocess
import sys
import weakref

import pytest
import torch

from torch_linreg.support.ranks import tracked_aliases

# Gloo's threads run only when nothing else can, and Python never hands them the GIL.
STARVED = """
import os, sys, time, torch, torch.distributed as dist
from torch_linreg.support.ranks import Ranks

def work(store, rank):
    dist.init_process_group("gloo", store=dist.FileStore(store, 3), rank=rank, world_size=3)
    ranks = Ranks(dist.group.WORLD)
    for thread in os.listdir("/proc/self/task"):
        if "runloop" in open(f"/proc/self/task/{thread}/comm").read():
            os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(60)
    ranks.gather(None)
    eval(sys.argv[1])
    dist.destroy_process_group()
    end = time.monotonic() + 0.03
    while time.monotonic() < end:
        pass
    return ranks  # as a result does, it keeps the group alive, and so its threads

for run in range(5):
    for rank in range(3):
        if not os.fork():
            kept = work(f"{sys.argv[2]}/{run}", rank)
            sys.exit()
    print(*(os.wait()[1] for _ in range(3)), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "SCHED_IDLE"), reason="needs Linux's scheduler")
@pytest.mark.parametrize("last", ["gather('long' * 99)", "all_reduce(torch.ones(5))"])
def test_ranks_exit_cleanly_while_gloo_lags(last, tmp_path):
    job = [sys.executable, "-c", STARVED, f"ranks.{last}", tmp_path]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(job, env=loopback, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["0"] * 15, done.stderr


def test_an_alias_is_kept_only_while_torch_holds_it():
    (alias,) = tracked_aliases(torch.ones(3))
    watched, holder = weakref.ref(alias), alias.view(3)
    del alias
    tracked_aliases(torch.ones(1))
    del holder
    assert watched() is not None
    tracked_aliases(torch.ones(1))
    assert watched() is None
