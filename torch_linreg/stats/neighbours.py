"""How alike the residuals of neighbouring rows are."""

import math
from typing import NamedTuple

from ..support.tensors import Floats
from .windows import Windows


class Neighbours(NamedTuple):
    rows: int
    total: float  # Σ r
    squares: float  # Σ r²
    windows: Windows

    @staticmethod
    def of(residuals: Floats, file: int = 0) -> "Neighbours":
        sums = float(residuals.sum()), float(residuals @ residuals)
        return Neighbours(len(residuals), *sums, Windows.of(residuals[:, None], 1, file))

    def merge(self, later: "Neighbours") -> "Neighbours":
        return Neighbours(
            rows=self.rows + later.rows,
            total=self.total + later.total,
            squares=self.squares + later.squares,
            windows=self.windows.merge(later.windows),
        )

    def durbin_watson(self, centred: bool) -> float:
        """Σ (rᵢ₊₁ − rᵢ)² over the squares about zero, or about the mean."""
        products, (first, last) = self.windows.joined()  # Σ r² + Σ rᵢ rᵢ₊₁
        differences = 4 * self.squares - (2 * products + first**2 + last**2).item()
        spread = self.squares - centred * self.total * self.total / self.rows
        return float(differences / spread) if spread > 0 else math.nan
