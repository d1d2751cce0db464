import numpy as np
import pytest

from torch_linreg.rows.arrays import to_arrays
from torch_linreg.rows.folds import dealt
from torch_linreg.rows.order import median, quantiles


@pytest.mark.parametrize("held", [0, 10**6])
@pytest.mark.parametrize("spread", [1e-12, 1, 1e100])
def test_weighted_quantiles_are_those_of_repeated_rows(rng, device, limits, held, spread):
    limits(sorted_values=held)
    y, times = 1 + spread * rng.standard_cauchy(500).round(1), 2 * rng.integers(0, 4, 500)
    rows, shares = to_arrays(y, y, times, device, None), [0.0001, 0.2501, 0.9001, 1]
    expected = np.quantile(y.repeat(times), shares, method="inverted_cdf")
    assert quantiles(rows, lambda batch: batch.y, shares).tolist() == expected.tolist()
    assert median(rows, lambda batch: batch.y) == np.median(y.repeat(times))


def test_dealt_folds_are_even_in_every_stretch_and_in_step_with_no_cycle():
    folds = dealt(0, 5000, 5)
    assert (np.sort(folds.reshape(-1, 5)) == np.arange(5)).all()
    assert (dealt(1234, 100, 5) == folds[1234:1334]).all()
    for cycle in 2, 5, 7, 10, 25:
        assert np.bincount(folds[::cycle], minlength=5).min() > 0.6 * 1000 / cycle
