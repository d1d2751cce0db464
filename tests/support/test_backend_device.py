"""Where messages go under a backend that carries only tensors on a GPU, as NCCL does."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose
from second_device import pretend

import torch_linreg as tl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")

CALLS = {  # of X and y on the third GPU, while the first is current
    "arrays": (lambda X, y: ([X, y], {}), 2),
    "batches": (lambda X, y: ([[(X, y)]], {}), 2),
    "condensed": (lambda X, y: ([tl.Condensed().add(X, y)], {}), 2),
    "a device by number": (lambda X, y: ([X.cpu(), y.cpu()], {"device": "cuda:1"}), 1),
    "on the host": (lambda X, y: ([X.cpu(), y.cpu()], {}), 0),
}


@pytest.fixture
def sent(monkeypatch):
    """The GPUs that a group of one rank was given messages on."""
    places = set()

    def all_gather(frames, own, group):
        places.add(own.device.index)
        frames[0].copy_(own)

    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "broadcast", lambda own, **_: places.add(own.device.index))
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 1)
    return places


@pytest.mark.parametrize("bound", [None, torch.device("cuda:3")])
@pytest.mark.parametrize("name", CALLS)
def test_messages_go_to_the_gpu_of_the_group_or_else_of_the_data(sent, name, bound):
    call, gpu = CALLS[name]
    with pretend(count=4):
        X = torch.arange(5.0, device="cuda:2")
        data, options = call(X, 2 * X)
        result = tl.fit(*data, group=SimpleNamespace(bound_device_id=bound), **options)
    assert_allclose(result.coef, [2])
    assert sent == {3 if bound else gpu}


def test_trains_messages_go_to_the_gpu_of_the_model(sent, monkeypatch):
    monkeypatch.setattr(dist, "all_reduce", lambda own, **_: sent.add(own.device.index))
    with pretend(count=4):
        model = tl.LinearModel(1).to("cuda:2")
        group = SimpleNamespace(bound_device_id=None)
        tl.train(model, [1.0, 2.0], [2.0, 4.0], lr=0.1, epochs=2, group=group)
    assert sent == {2}
