"""The tables and runs that the files in data/ were written from."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import torch_linreg as tl

FOLDER = Path(__file__).parent / "data"

# The options of `fit_table` for each model of format 2, and the number of rows that it had.
MODELS = {
    "formula": ({"formula": "log(y) ~ bs(x, df=4) + z * kind", "weights": "w"}, 60),
    "softmax": ({"target": "kind", "features": "x,z", "cost": "softmax"}, 60),
    "penalty": ({"target": "y", "features": "x,z,kind", "l1": 0.05, "l2": 0.1}, 60),
    "dependent": ({"formula": "y ~ x + z + I(x + z)"}, 60),
    "few-rows": ({"formula": "y ~ x + z + kind + I(x * z)"}, 4),
}


def table(rows=60, first=0):
    """Rows made by arithmetic, which no release of NumPy's generators can change."""
    i = np.arange(first, first + rows)
    x = (i * 37 % 101) / 10
    z = (i * 53 % 89) / 20 - 2
    kind = np.array(list("abc"))[(i * i + i // 2) % 3]
    y = 5 + np.sin(x) + z * (1 + (kind == "b")) / 2 + (i * 29 % 17) / 17
    return pd.DataFrame({"x": x, "z": z, "kind": kind, "w": 1 + i % 4, "y": y})


def adam_network():
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    for parameter in model.parameters():
        parameter.data.copy_(torch.linspace(-1, 0.7, parameter.numel()).view_as(parameter))
    return model


def adam_run(model, **settings):
    rows = table()
    X = rows[["x", "z"]].to_numpy()
    step = tl.adam(0.01, weight_decay=0.1)
    return tl.train(model, X, rows.y.to_numpy(), step=step, epochs=5, batch_size=16, **settings)
