import json
import os
import socket
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from second_device import pretend

from torch_linreg.support.limits import LIMITS

os.environ["SCIPY_ARRAY_API"] = "1"  # without it scikit-learn skips one of its estimator checks
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    stand_in = item.get_closest_marker("cuda") and not torch.cuda.is_available()
    with pretend() if stand_in else nullcontext():
        return (yield)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], scope="session")
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference():
    def path(name):
        if not (DATA / name).exists():
            pytest.skip(f"the reference file {name} is not beside the checkout")
        return DATA / name

    return path


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def houses_csv(write):
    rows = "2.5,55\n2.7,55\n3.0,56.5\n3.2,61\n3.4,64\n3.6,68\n3.8,70\n4.0,72.5\n"
    return write("area,price\n" + rows, "houses.csv")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run torch-linreg in this process. Any traceback fails the test."""
    from torch_linreg.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["torch-linreg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def limits(monkeypatch):
    """Change some of the package's limits, until the test ends."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setattr(LIMITS, name, value)

    return change


@pytest.fixture
def by_a_sample(limits):
    """Only far larger problems than a test's are quicker that way."""
    limits(condensing_passes=100)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return ["--master-port", server.getsockname()[1]]


@pytest.fixture
def blocks_of(limits):
    return lambda size: limits(text_block=size)
