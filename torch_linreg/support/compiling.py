"""Compile a loop with Numba. Importing this is slow, so only large problems do.

Kernels release the GIL and start no threads of their own, so they are safe under threads and forks.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from numpy.typing import NDArray

from .compat import cache_if_possible
from .tensors import Floats

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
CACHE_LINE = 64  # bytes
DSYRK = "torch_linreg_dsyrk"

binding.add_symbol(DSYRK, get_cython_function_address("scipy.linalg.cython_blas", "dsyrk"))


def compiled(reorder_sums: bool) -> Callable[[Kernel], Kernel]:
    """Reordering lets sums use vector instructions. NaN and infinity still propagate."""
    flags = {"reassoc", "contract"} if reorder_sums else False

    def decorate(function: Kernel) -> Kernel:
        kernel = numba.njit(function, nogil=True, fastmath=flags)
        cache_if_possible(kernel, function)
        return cast(Kernel, kernel)

    return decorate


@cast(Callable[[Any], Callable[[NDArray[Any], int], None]], intrinsic)
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading array[index] into the cache. It is only a hint, and harmless out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # to read, keep near, and is data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, *flags])

    return numba.void(array, index), generate


@compiled(reorder_sums=False)
def add_and_clear(total: Floats, part: Floats) -> None:
    """Add to total[0], keeping the rounding errors in total[1]."""
    high = total[0]
    low = total[1]
    for j in range(len(part)):
        added = high[j] + part[j]
        kept = added - high[j]
        low[j] += (high[j] - (added - kept)) + (part[j] - kept)
        high[j] = added
        part[j] = 0.0


@cast(Callable[[Any], Callable[[int, int, int, int, int], None]], intrinsic)
def dsyrk(_: Any, n: Any, k: Any, A: Any, stride: Any, C: Any) -> Any:
    """Add A·Aᵀ to the upper triangle of C, for the addresses of A (n, k) and C (n, n).

    Numba itself has only BLAS's general product, which is twice the work.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(value: Any) -> Any:  # BLAS takes every argument by one
            return builder.ptrtoint(cgutils.alloca_once_value(builder, value), cgutils.intp_t)

        n, k, A, stride, C = arguments
        n, k, stride = (address(builder.trunc(size, cgutils.int32_t)) for size in (n, k, stride))
        lower, turned = (address(cgutils.int8_t(letter)) for letter in b"LT")  # to Fortran
        kind = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * 10)
        function = cgutils.get_or_insert_function(builder.module, kind, DSYRK)
        one = ir.DoubleType()(1)
        builder.call(function, [lower, turned, n, k, address(one), A, stride, address(one), C, n])

    return numba.void(n, k, A, stride, C), generate
