import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import torch_linreg as tl
from torch_linreg.support.double_double import Wide
from torch_linreg.support.ranks import from_bytes, to_bytes
from torch_linreg.tables.cells.profile import Cell, Profile

VALUES = [
    None,
    (True, 2**70, -0.0, 5e-324, math.inf, math.nan, "a\nb\udc80é"),
    {(1, "a"): [{2.5}], 3: Counter({"b": 0})},
    [torch.bfloat16, torch.device("cuda:1"), np.float64(0.1), np.int32(3), np.True_],
    [np.arange(6.0).reshape(2, 3).T[::-1], np.zeros((0, 2), bool), np.array(1.5)],
    [torch.arange(6).view(2, 3).T, torch.ones(2, dtype=torch.bfloat16), torch.empty(0, 3)],
    Wide(torch.tensor(1.0), None),
    Profile(Counter(word=2), {"word": Cell(7, "x")}, words={"x"}, declared=["x"]),
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_arrives_as_it_was_sent(value):
    assert repr(from_bytes(to_bytes(value))) == repr(value)


@pytest.mark.parametrize(
    "label",
    [
        "builtins:open",
        "pathlib:Path",
        "subprocess:Popen",
        "torch_linreg.support.files:replacing",
        "torch_linreg.support.files:Path",
        "torch_linreg.model:LinearModel",
        "torch_linreg.__main__:main",
    ],
)
def test_a_message_can_name_nothing_but_a_record(label, tmp_path):
    with pytest.raises(tl.InputError, match="same release"):
        from_bytes(json.dumps([label, ["list", [str(tmp_path / "made"), "w"]]]).encode())
    assert not list(tmp_path.iterdir())


def test_a_pickle_is_not_a_message():
    with pytest.raises(tl.InputError, match="cannot be read"):
        from_bytes(pickle.dumps([1, 2]))
