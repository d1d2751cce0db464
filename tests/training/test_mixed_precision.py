import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_linreg as tl


def test_autocast_gives_the_usual_loops_numbers(device):
    """bfloat16 cannot hold these targets, so they must not take the prediction's type."""
    torch.manual_seed(0)
    X, model = torch.randn(32, 3), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    y, twin = X.sum(dim=1, keepdim=True) + 10, copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16):
        history = tl.train(
            model, X, y, lr=0.02, momentum=0.5, epochs=9, cost=F.mse_loss, device=device
        )
    optimiser, losses = torch.optim.SGD(twin.parameters(), 0.02, 0.5), []
    for _ in range(9):
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(F.mse_loss(twin(X), y))
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    np.testing.assert_allclose(history.cost, torch.stack(losses).detach(), rtol=1e-5)
    assert model[0].weight.dtype == torch.float32


@pytest.mark.parametrize(("size", "multiple"), [(1.0, 1e-6), (300.0, 1.0)], ids=["tiny", "huge"])
def test_gradients_beyond_float16s_range_lose_no_step(size, multiple):
    """Without scaling the first round to zero, and the second overflow."""
    torch.manual_seed(0)
    X = size * torch.randn(500, 2)

    def run():
        model, y, lr = tl.LinearModel(2, bias=False), X @ torch.tensor([2.0, -1]), 0.2 / size**2
        history = tl.train(
            model, X, y, lr=lr / multiple, epochs=5, cost=lambda *a: multiple * tl.cost(*a)
        )
        return history.parameters["weight"]

    with torch.autocast("cpu", torch.float16):
        found = run()
    np.testing.assert_allclose(found, run(), rtol=5e-3)


def test_a_transformer_with_padding_trains_and_is_scored_under_autocast():
    class Padded(nn.TransformerEncoder):
        def forward(self, X):
            return super().forward(X, src_key_padding_mask=torch.arange(3).expand(len(X), 3) > 1)[
                :, 0
            ]

    torch.manual_seed(0)
    model, X = (
        Padded(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 1),
        torch.randn(9, 3, 4),
    )
    with torch.autocast("cpu", torch.bfloat16):
        history = tl.train(model, [(X, X[:, 1])], lr=0.1, epochs=9)
    assert history.final_cost < history.cost[0]
    assert torch.backends.mha.get_fastpath_enabled()
