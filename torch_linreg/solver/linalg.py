"""Factorisations of a matrix, each by the routine that serves best."""

from contextlib import suppress
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..support.parallel import one_blas_thread
from ..support.tensors import in_torch, native

FEW = 128  # columns: torch would wake its threads for so few, and they spin in the way of a pass
PANEL = 256  # columns
NO_CONVERGENCE = torch.linalg.LinAlgError  # type: ignore[attr-defined]


def cholesky(H: Tensor) -> Tensor | None:
    """The upper triangle R with RᵀR = H, if H is positive definite."""
    if not H.is_cpu or len(H) > FEW:
        R, failed = torch.linalg.cholesky_ex(H, upper=True)
        return None if failed else cast(Tensor, R)
    with suppress(np.linalg.LinAlgError), one_blas_thread(len(H) ** 2):
        return in_torch(np.linalg.cholesky(native(H), upper=True))
    return None


def inverse(R: Tensor) -> Tensor:
    """Of an upper triangle. A panel at a time, its zeros cost nothing."""
    if R.is_cpu and len(R) <= FEW:
        with one_blas_thread(len(R) ** 2):
            return in_torch(np.linalg.inv(native(R)))
    P = torch.eye(len(R), dtype=R.dtype, device=R.device)
    for end in range(len(R), 0, -PANEL):
        panel = P[:end, max(end - PANEL, 0) : end]
        panel.copy_(torch.linalg.solve_triangular(R[:end, :end], panel, upper=True))
    return P


def svd(matrix: Tensor, full: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """LAPACK's quick driver now and then gives up on a cluster of zeros. Its slow one does not."""
    driver = "gesvd" if matrix.is_cuda else None  # CUDA's default is loose with small values
    with suppress(NO_CONVERGENCE):
        U, sizes, directions = torch.linalg.svd(matrix, full, driver=driver)
        return U, sizes, directions
    with suppress(NO_CONVERGENCE):
        V, sizes, Ut = torch.linalg.svd(matrix.T, full, driver=driver)
        return Ut.T, sizes, V.T
    from scipy import linalg

    slow = linalg.svd(matrix.cpu().numpy(), full, lapack_driver="gesvd")
    U, sizes, directions = (torch.from_numpy(part).to(matrix) for part in slow)
    return U, sizes, directions
