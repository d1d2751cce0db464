import pandas as pd
import pytest


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "x": [1.5, None, 1.234, 7.0],
            "k": pd.Categorical(["b", "a", None, "a"]),
            "on": pd.to_datetime(["2024-01-31", "2024-02-01", "1999-12-31", "2030-06-01"]),
            "flag": [True, False, False, True],
            "y": [1, 2, 3, 4],
        },
        index=[9, 7, 5, 1],
    )
