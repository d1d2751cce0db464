"""Lend tensors to a collective, and have them all back before Python exits.

Gloo's threads let go of a tensor a little after its collective has ended, and need the GIL to do
so. If Python is exiting by then, the process aborts.
"""

import atexit
import sys
import time

from torch import Tensor

PATIENCE = 2.0  # seconds: a collective that failed may never let go
OURS = 2  # references to a loan, from the list and from the call that counts them

_LOANS: list[Tensor] = []


def lent(*tensors: Tensor) -> list[Tensor]:
    """The same memory, as objects that only the collective will refer to."""
    _forget_the_returned()
    aliases = [tensor.detach() for tensor in tensors]
    _LOANS.extend(aliases)
    return aliases


def _forget_the_returned() -> None:
    """For as long as torch holds a tensor, it holds one reference to its Python object."""
    counts = list(map(sys.getrefcount, _LOANS))
    _LOANS[:] = [loan for loan, count in zip(_LOANS, counts, strict=False) if count > OURS]


@atexit.register
def _wait_for_all() -> None:
    deadline = time.monotonic() + PATIENCE
    while _LOANS and time.monotonic() < deadline:
        time.sleep(0.001)
        _forget_the_returned()
