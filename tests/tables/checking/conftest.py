import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm


@pytest.fixture
def panel(rng):
    """Thirty firms over twenty years, with shocks to each firm and each year."""
    firm, year = np.divmod(np.arange(600), 20)
    x = rng.normal(size=600) + rng.normal(size=30)[firm]
    h = 0.5 * x + 0.5 * rng.normal(size=30)[firm] + 0.3 * rng.normal(size=20)[year]
    table = pd.DataFrame({"firm": [f"firm {n}" for n in firm], "year": 2000 + year, "x": x})
    table["kind"], table["v"] = rng.choice(list("abc"), 600), rng.uniform(1, 5, 600)
    table["y"], table["n"] = h + rng.normal(size=600), rng.poisson(np.exp(h))
    return table.assign(up=1 * (table.y > 0), band=np.digitize(table.y, [-0.5, 0.5]))


@pytest.fixture
def classic():
    return lambda name: getattr(sm.datasets, name).load_pandas().data


@pytest.fixture(params=["held", "streamed"])
def as_source(request, limits, tmp_path):
    """The table itself, or a folder of uneven files that is read in small batches."""

    def folder(table):
        (path := tmp_path / "parts").mkdir(exist_ok=True)
        for number, (start, end) in enumerate([(0, 250), (250, 252), (252, None)]):
            table[start:end].to_parquet(path / f"{number}.parquet", index=False)
        return path

    if request.param == "held":
        return lambda table: table
    limits(stored_cells=1024, batch_cells=0, batch_rows=83, sorted_values=0)
    return folder
