"""Sparse parameters and gradients either move as dense ones do, or are refused."""

import pytest
import torch
from by_hand import assert_same_values
from torch import nn

import torch_linreg as tl

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

WEIGHT = torch.tensor([[1.0, 0, 2], [0, 3, 0]])
X = torch.linspace(-1, 1, 18).view(6, 3)
y = X[:, :2].sin()


class Layer(nn.Module):
    def __init__(self, weight, product=torch.sparse.mm):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))
        self.weight = nn.Parameter(weight.clone())
        self.product = product

    def forward(self, X):
        return self.product(self.weight, X.T).T + self.bias


def rmsprop(theta, g, alpha, state):
    state["s"] = 0.99 * state.get("s", 0) + 0.01 * g**2
    theta -= alpha * g / (state["s"].sqrt() + 1e-8)


@pytest.mark.parametrize(
    "make",
    [lambda: tl.sgd(0.1), lambda: tl.sgd(0.1, 0.5, 0.1), lambda: tl.Clipped(tl.sgd(0.1), 0.1)],
)
def test_sgd_moves_the_values_of_a_sparse_parameter(make):
    sparse = Layer(WEIGHT.to_sparse())
    masked = Layer(WEIGHT, lambda weight, X: (weight * (WEIGHT != 0)) @ X)
    found, expected = (tl.train(model, X, y, step=make(), epochs=5) for model in (sparse, masked))
    torch.testing.assert_close(sparse.weight.to_dense(), masked.weight)
    assert found.cost == pytest.approx(expected.cost, rel=1e-5)
    assert found.parameters == {}


@pytest.mark.parametrize(
    ("layout", "product", "step"),
    [
        (torch.sparse_coo, torch.sparse.mm, tl.adam(0.1, weight_decay=0.1)),
        (torch.sparse_coo, torch.sparse.mm, tl.Clipped(tl.adam(0.1), 1)),
        (torch.sparse_coo, torch.sparse.mm, tl.Rule(rmsprop, 0.1)),
        (torch.sparse_coo, torch.matmul, tl.sgd(0.1)),
        (torch.sparse_csr, torch.sparse.mm, tl.sgd(0.1)),
        (torch.sparse_csr, torch.sparse.mm, tl.adam(0.1)),
    ],
)
def test_a_step_that_cannot_move_a_sparse_parameter_says_so(layout, product, step):
    model = Layer(WEIGHT.to_sparse(layout=layout), product)
    with pytest.raises(tl.InputError, match=r"sparse.*dense"):
        tl.train(model, X, y, step=step, epochs=2)
    assert torch.equal(model.weight.to_dense(), WEIGHT)
    assert not model.bias.any()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_adam_alone_refuses_one_too(layout):
    theta = WEIGHT.to_sparse(layout=layout)
    with pytest.raises(tl.InputError, match="sparse parameter"):
        tl.adam(0.1)([theta], [theta.clone()])


def test_a_checkpoint_refuses_one_before_any_step(tmp_path):
    with pytest.raises(tl.InputError, match="weight is sparse"):
        tl.train(Layer(WEIGHT.to_sparse()), X, y, lr=0.1, epochs=2, checkpoint=tmp_path / "c")


def test_a_rule_that_cannot_take_a_sparse_gradient_says_so():
    model = nn.Embedding(6, 2, sparse=True)
    with pytest.raises(tl.InputError, match=r"sparse gradient.*to_dense"):
        tl.train(model, torch.arange(6), y, step=tl.Rule(rmsprop, 0.1), epochs=1)


def test_momentum_takes_sparse_and_dense_gradients_in_turn():
    def objective(table, whole):
        return (table.weight if whole else table(torch.tensor([0, 0, 1]))).square().sum()

    models = [nn.Embedding.from_pretrained(WEIGHT.clone(), False, sparse=s) for s in (True, False)]
    for model in models:
        tl.descend(model, objective, [False, True, False], tl.sgd(0.1, momentum=0.5))
    assert_same_values(*models, 1e-6)
