"""Each rule beside its counterpart in torch.optim, step for step."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import torch_linreg as tl


class Network(nn.Module):
    """One layer is frozen, one is never used, and one is used by every other batch."""

    def __init__(self, dtype):
        super().__init__()
        self.frozen = nn.Linear(3, 3, dtype=dtype).requires_grad_(False)
        self.always, self.never, self.sometimes = (nn.Linear(3, 2, dtype=dtype) for _ in range(3))

    def forward(self, X):
        X = self.frozen(X.to(self.frozen.weight.dtype)).tanh()
        return self.always(X) + (self.sometimes(X) if len(X) % 2 else 0)


def objective(model, X):
    return (model(X) - X[:, :2]).abs().square().mean()


def warm_then_cosine(optimiser):
    rising = lr_scheduler.LambdaLR(optimiser, lambda t: (t + 1) / 5)
    falling = lr_scheduler.CosineAnnealingLR(optimiser, 25)
    return lr_scheduler.SequentialLR(optimiser, [rising, falling], [5])


ADAM = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
RULES = {
    "sgd": (lambda lr: tl.sgd(lr), optim.SGD, {}),
    "momentum": (lambda lr: tl.sgd(lr, 0.9), optim.SGD, {"momentum": 0.9}),
    "decay": (lambda lr: tl.sgd(lr, 0.5, 0.3), optim.SGD, {"momentum": 0.5, "weight_decay": 0.3}),
    "adam": (lambda lr: tl.adam(lr), optim.Adam, {}),
    "adamw": (lambda lr: tl.adam(lr, **ADAM), optim.AdamW, ADAM),
}
RATES = {
    "constant": (0.1, lambda optimiser: lr_scheduler.ConstantLR(optimiser, 1)),
    "own": (lambda t: 0.1 * 0.9**t, lambda optimiser: lr_scheduler.ExponentialLR(optimiser, 0.9)),
    "warm cosine": (tl.warm_up(tl.cosine(0.1, 25), 5), warm_then_cosine),
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_same_path_as_torch_optim(device, rule, rate, max_norm, dtype):
    torch.manual_seed(0)
    model = Network(dtype).to(device)
    twin, batches = copy.deepcopy(model), [torch.randn(n, 3).to(device) for n in range(2, 32)]
    (ours, theirs, settings), (lr, schedule) = RULES[rule], RATES[rate]
    optimiser = theirs(twin.parameters(), lr=0.1, foreach=False, **settings)
    scheduler = schedule(optimiser)
    step = tl.Clipped(ours(lr), max_norm) if max_norm else ours(lr)
    for X in batches:
        tl.descend(model, objective, [X], step)
        optimiser.zero_grad()
        objective(twin, X).backward()
        for parameter in twin.parameters():  # the pretend GPU does not see inside backward
            parameter.grad = None if parameter.grad is None else parameter.grad.to(device)
        nn.utils.clip_grad_norm_(twin.parameters(), max_norm or math.inf, foreach=False)
        optimiser.step()
        scheduler.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("make", [*(ours for ours, _, _ in RULES.values())], ids=RULES)
def test_sparse_gradients_take_the_same_steps(make):
    dense = nn.Embedding(4, 2)
    sparse = nn.Embedding.from_pretrained(dense.weight.detach().clone(), False, sparse=True)
    for model in dense, sparse:
        batches = torch.tensor([[0, 0, 1], [2, 1, 1]])
        tl.descend(
            model, lambda table, x: table(x).square().sum(), batches, tl.Clipped(make(0.1), 1)
        )
    torch.testing.assert_close(sparse.weight, dense.weight)


def test_adam_moves_a_float16_parameter_whose_gradient_is_tiny_or_zero():
    theta = torch.ones(2, dtype=torch.float16)
    tl.adam(0.5)([theta], [torch.tensor([1e-4, 0], dtype=torch.float16)])
    assert theta.tolist() == [0.5, 1.0]


def test_a_schedule_goes_on_across_calls_and_layers_and_starts_afresh_on_another_model():
    asked = []
    step = tl.sgd(lambda t: asked.append(t) or 0.01)
    first, second = (nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(2))
    for model, layer in (first, 0), (first, 1), (second, 0):
        model.requires_grad_(False)[layer].requires_grad_(True)
        tl.train(model, [1.0], [1.0], step=step, epochs=2)
    assert asked == [0, 1, 2, 3, 0, 1]


@pytest.mark.cuda
def test_a_rules_state_follows_the_model_to_another_device():
    def costs(*devices):
        model, step = tl.LinearModel(1), tl.adam(0.1)
        return [
            tl.train(model, [1.0], [5.0], step=step, epochs=3, device=d).final_cost for d in devices
        ]

    assert costs("cpu", "cuda") == pytest.approx(costs("cpu", "cpu"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tl.sgd(0), "learning rate is 0"),
        (lambda: tl.sgd("0.1"), "learning rate is '0.1'"),
        (lambda: tl.sgd(0.1, momentum=1), "momentum is 1"),
        (lambda: tl.sgd(0.1, weight_decay=-1), "weight_decay is -1"),
        (lambda: tl.adam(math.nan), "learning rate is nan"),
        (lambda: tl.adam(0.1, betas=(0.9, 1.0)), "beta is 1.0"),
        (lambda: tl.adam(0.1, betas=0.9), "two numbers"),
        (lambda: tl.adam(0.1, eps=-1), "eps is -1"),
        (lambda: tl.Clipped(tl.sgd(0.1), 0), "max_norm is 0"),
        (lambda: tl.Clipped(tl.adam, 1), "such as tl.adam"),
        (lambda: tl.Clipped(lambda theta, g, alpha, state: None, 1), "tl.Rule"),
        (lambda: tl.cosine(0.1, 0), "steps is 0"),
        (lambda: tl.sgd(lambda t: -1)([torch.ones(1)], [torch.ones(1)]), "at step 0 is -1"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(tl.InputError, match=message):
        make()
