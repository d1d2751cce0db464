from pathlib import Path

import pytest
from launching import finish, torchrun

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def test_train_on_three_ranks(port, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent))
    job = HERE / "ranks_job.py"
    out, err, code = finish(torchrun(*port, "--nproc-per-node", 3, job, tmp_path))
    assert ("".join(out.split()), code) == ("666", 0), err
