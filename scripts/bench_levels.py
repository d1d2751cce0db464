"""A text column of 1,000 levels on 200,000 rows, beside pyfixest, which absorbs the levels.

pip install pyfixest; python scripts/bench_levels.py
"""

import timeit

import numpy as np
import pandas as pd
import pyfixest

import torch_linreg as tl

rng = np.random.default_rng(0)
shops = rng.integers(0, 1000, 200_000)
table = pd.DataFrame(rng.normal(size=(len(shops), 3)), columns=list("abc"))
table["y"] = table.a + 2 * table.b + np.sin(shops) + rng.normal(size=len(shops))
table["shop"] = [f"shop {number}" for number in shops]

works = {
    "pyfixest": lambda: pyfixest.feols("y ~ a + b + c | shop", table, vcov="iid").se().to_numpy(),
    "every coefficient and error": lambda: tl.fit_table(table, "y").fit.stderr[:3],
    "the printed summary": lambda: str(tl.fit_table(table, "y")),
}
np.testing.assert_allclose(works["every coefficient and error"](), works["pyfixest"](), rtol=1e-8)
times = np.min([[timeit.timeit(work, number=1) for work in works.values()] for _ in range(7)], 0)
for name, taken in zip(works, times, strict=True):
    print(f"{name}: {taken:.2f} s, {taken / times[0]:.2g}×")
