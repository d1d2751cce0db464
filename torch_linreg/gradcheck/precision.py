"""Have float32 keep all its digits during a check.

torch may round the factors of a float32 product to TF32 or bfloat16. cuDNN does so by default. The
results are still float32, so that rounding would be taken for a mistake, or would hide one.

There are two sets of settings: the older `allow_tf32` and `set_float32_matmul_precision`, and an
`fp32_precision` for each kind of operation. Setting an older one also sets its newer ones. Reading
an older one raises while they disagree, and the user's code may read either, so both are set.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..support.compat import flags_unfrozen

FULL = "ieee"
INHERITED = "none"  # from the backend's setting, or from torch's; if they have none, it is full


@contextmanager
def full_float32() -> Iterator[None]:
    """The settings are those of the whole process, and are put back afterwards."""
    backends: Any = torch.backends
    products = [backends.cuda.matmul, backends.mkldnn.matmul]
    others = [backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as stack:
        stack.enter_context(_at_full_precision(products + others, _highest_matmul_precision))
        if torch.cuda.is_available():
            cudnn = [backends.cudnn.conv, backends.cudnn.rnn]
            stack.enter_context(_at_full_precision(cudnn, _disallow_cudnn_tf32))
        yield


@contextmanager
def _at_full_precision(
    operations: list[Any], set_older: Callable[[], Callable[[], None]]
) -> Iterator[None]:
    """`set_older` changes the older setting for these operations, and returns its undoing."""
    before = [operation.fp32_precision for operation in operations]
    if set(before) <= {FULL, INHERITED}:
        yield
        return
    with flags_unfrozen():
        for operation in operations:  # first, so that the older setting can be read
            operation.fp32_precision = FULL
        restore_older = set_older()
        for operation in operations:
            operation.fp32_precision = FULL
    try:
        yield
    finally:
        with flags_unfrozen():
            restore_older()
            for operation, precision in zip(operations, before, strict=True):
                operation.fp32_precision = INHERITED  # a reading does not say whether it was
                if operation.fp32_precision != precision:
                    operation.fp32_precision = precision


def _highest_matmul_precision() -> Callable[[], None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    return partial(torch.set_float32_matmul_precision, before)


def _disallow_cudnn_tf32() -> Callable[[], None]:
    try:
        before = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the newer settings, which now allow no TF32
        before = True
    torch.backends.cudnn.allow_tf32 = False
    return partial(setattr, torch.backends.cudnn, "allow_tf32", before)
