"""Real torchrun, on loopback."""

import subprocess
import sys


def torchrun(*arguments):
    line = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", *arguments]
    return subprocess.Popen(list(map(str, line)), stdout=-1, stderr=-1, text=True)


def finish(process):
    try:
        return *process.communicate(timeout=120), process.returncode
    finally:
        process.terminate()
