"""A network of layers that start from zeros either learns, or is refused."""

import copy

import pytest
import torch
from by_hand import assert_same_values, by_hand
from torch import nn

import torch_linreg as tl
from torch_linreg import LinearModel

X = torch.linspace(-2, 2, 40)[:, None]
y = X.sin()


@pytest.mark.parametrize(
    "make",
    [
        lambda: [LinearModel(1, 32), nn.Tanh(), LinearModel(32, 1)],
        lambda: [LinearModel(1, 32), nn.ReLU(), LinearModel(32, 1)],
        lambda: [LinearModel(1, 32), nn.Sigmoid(), LinearModel(32, 1)],
        lambda: [LinearModel(1, 8), nn.ReLU(), nn.Linear(8, 1)],
        lambda: [LinearModel(1, 8), nn.BatchNorm1d(8), nn.GELU(), LinearModel(8, 1)],
        lambda: [LinearModel(1, 1, bias=False), LinearModel(1, 1, bias=False)],
        lambda: [nn.Linear(1, 4), LinearModel(4, 4), nn.Tanh(), LinearModel(4, 1)],
    ],
)
@pytest.mark.parametrize("data", [(X, y), [[(X, y)]]], ids=["arrays", "batches"])
def test_layers_that_would_stay_still_or_alike_are_refused(device, make, data):
    torch.manual_seed(0)
    model = nn.Sequential(*make())
    start = copy.deepcopy(model)
    with pytest.raises(tl.InputError, match=r"starts from zeros.*layer '[01]'.*random=True"):
        tl.train(model, *data, lr=0.05, epochs=3, device=device)
    assert_same_values(model, start)


class Residual(nn.Sequential):
    def forward(self, X):
        return X + super().forward(X)


class TwoHeads(nn.Module):
    """The first batch uses only one of them."""

    def __init__(self):
        super().__init__()
        self.left = LinearModel(1)
        self.right = LinearModel(1)

    def forward(self, X):
        return torch.where(X < 0, self.left(X), self.right(X))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [LinearModel(1)],
        lambda: [nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), LinearModel(8, 1)],
        lambda: [LinearModel(1, 8), nn.Tanh(), nn.Linear(8, 1)],
        lambda: [LinearModel(1, 8, random=True), nn.Tanh(), LinearModel(8, 1, random=True)],
        lambda: [LinearModel(1), nn.Sigmoid(), LinearModel(1)],
        lambda: [nn.Linear(1, 4), Residual(LinearModel(4, 4)), nn.Tanh(), LinearModel(4, 1)],
        lambda: [TwoHeads()],
    ],
)
def test_zeros_that_can_move_take_the_usual_steps(make):
    torch.manual_seed(0)
    model = nn.Sequential(*make())
    twin = copy.deepcopy(model)
    batches = list(zip(X.split(10), y.split(10), strict=True))
    tl.train(model, batches, lr=0.05, epochs=3)
    torch.manual_seed(0)
    by_hand(twin, batches, tl.cost, torch.optim.SGD(twin.parameters(), 0.05), 3)
    assert_same_values(model, twin, 1e-6)
    assert all(parameter.any() for parameter in model.parameters())
