"""The eight houses of Bharathi Kannan's "A Visual Intro to Linear Regression Math" (2020)."""

import torch
from torch import Tensor

AREA = (2.5, 2.7, 3.0, 3.2, 3.4, 3.6, 3.8, 4.0)
PRICE = (55.0, 55.0, 56.5, 61.0, 64.0, 68.0, 70.0, 72.5)


def load_houses() -> tuple[Tensor, Tensor]:
    """Return X (8, 1), the area in 1000 m², and y (8,), the price in $10,000, both float64."""
    area, price = torch.tensor((AREA, PRICE), dtype=torch.float64)
    return area[:, None], price
