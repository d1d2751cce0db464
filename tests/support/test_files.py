"""A file that another program has open, which Windows refuses to replace."""

import errno
import os
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import torch_linreg as tl

X, y = tl.load_houses()


@pytest.fixture
def refusing(monkeypatch):
    """Refuse those renames whose numbers, from 0, are given."""
    replace = Path.replace
    numbers = count()

    def refuse(refused):
        def unless_refused(draft, target):
            if next(numbers) in refused:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return replace(draft, target)

        monkeypatch.setattr(Path, "replace", unless_refused)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)

    return refuse


def run(path, **settings):
    return tl.train(tl.LinearModel(1), X, y, lr=0.01, epochs=9, checkpoint=path, **settings)


def assert_finished(path):
    history = run(path, progress=lambda *_: pytest.fail("a step was taken again"))
    assert np.array_equal(history.cost, run(None).cost)
    assert list(path.parent.iterdir()) == [path]


def test_a_brief_refusal_is_waited_out(tmp_path, refusing):
    refusing({0, 1, 2, 4, 5})
    run(tmp_path / "c")
    assert_finished(tmp_path / "c")


def test_a_run_outlasts_a_longer_one(tmp_path, refusing, limits):
    limits(checkpoint_interval=0)
    refusing(range(1, 12))
    with pytest.warns(UserWarning, match="The run goes on"):
        run(tmp_path / "c")
    assert_finished(tmp_path / "c")


def test_a_lasting_refusal_is_explained_and_loses_nothing(tmp_path, refusing):
    result = tl.fit_table({"area": X[:, 0].numpy(), "price": y.numpy()}, "price")
    (tmp_path / "m").write_bytes(b"earlier")
    refusing(range(100))
    with pytest.raises(tl.InputError, match="Close whatever has it open"):
        result.save(tmp_path / "m")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]
