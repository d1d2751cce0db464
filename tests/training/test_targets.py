"""Targets that a cost would misread are refused, wherever they come."""

import copy

import pytest
import second_device
import torch
from by_hand import assert_same_values, by_hand
from torch import nn
from torch.nn import functional as F

import torch_linreg as tl

X = torch.linspace(-1, 1, 24).view(12, 2)
LABELS = torch.arange(12) % 2
SETTINGS = {"lr": 0.1, "epochs": 2}


def batches_of(y):
    return list(zip(X.split(4), y.split(4), strict=True))


def flat():
    return nn.Sequential(nn.Linear(2, 1), nn.Flatten(0))


@pytest.mark.parametrize("make", [lambda: tl.LinearModel(2), flat])
@pytest.mark.parametrize("y", [LABELS, LABELS.float(), LABELS.bool(), LABELS[:, None]])
@pytest.mark.parametrize("cost", [F.cross_entropy, nn.CrossEntropyLoss()])
def test_cross_entropy_of_one_output_is_refused(device, make, y, cost):
    for data in (X, y), [batches_of(y)], [[(X[:2], y[:2])]] if make is not flat else (X, y):
        with pytest.raises(tl.InputError, match=r"one output per class.*costs\.logistic"):
            tl.train(make(), *data, cost=cost, device=device, **SETTINGS)


@pytest.mark.parametrize(
    "cost",
    [
        lambda h, y: -(y * h.log_softmax(-1)).mean(),
        lambda h, y: F.kl_div(F.log_softmax(h, dim=-1), y, reduction="batchmean"),
        lambda h, y: -(y * torch.softmax(h, dim=-1).log()).mean(),
    ],
)
def test_a_softmax_by_hand_over_one_output_is_refused(cost):
    with pytest.raises(tl.InputError, match="one output per class"):
        tl.train(tl.LinearModel(2), X, LABELS, cost=cost, **SETTINGS)


def test_labels_of_the_predictions_shape_are_not_probabilities():
    with pytest.raises(tl.InputError, match="labels for probabilities"):
        tl.train(
            nn.Linear(2, 3), X, torch.arange(36).view(12, 3) % 3, cost=F.cross_entropy, **SETTINGS
        )


def test_a_complex_target_does_not_lose_its_imaginary_part():
    def cost(h, y):
        return (h - y).abs().square().mean()

    history = tl.train(tl.LinearModel(2), [(X, torch.full((12,), 3 + 4j))], cost=cost, **SETTINGS)
    assert history.cost[0] == pytest.approx(25)


@pytest.mark.parametrize(
    ("outputs", "y", "as_torch_takes_it", "cost"),
    [
        (2, F.one_hot(LABELS), F.one_hot(LABELS).float(), F.cross_entropy),
        (2, LABELS.bool(), LABELS, F.cross_entropy),
        (2, LABELS.bool(), LABELS.bool(), lambda h, y: h[y].mean() - h[~y].mean()),
        (1, LABELS, LABELS[:, None], lambda h, y: -(y * h.log_softmax(dim=0)).mean()),
        (1, LABELS + 1, LABELS[:, None] + 1, lambda h, y: tl.costs.logistic(h, y - 1)),
    ],
    ids=["one-hot", "two classes", "a mask", "a ranking", "recoded"],
)
def test_targets_with_one_meaning_train_as_in_torch(outputs, y, as_torch_takes_it, cost):
    model = nn.Linear(2, outputs)
    twin = copy.deepcopy(model)
    tl.train(model, X, y, cost=cost, **SETTINGS)
    by_hand(twin, [(X, as_torch_takes_it)], cost, torch.optim.SGD(twin.parameters(), 0.1), 2)
    assert_same_values(model, twin, 1e-6)


SHARES = F.one_hot(LABELS).float()
OUTSIDE = {
    "logistic above": (tl.costs.logistic, 1, LABELS, 2, "from 0 to 1, not 2"),
    "logistic below": (tl.costs.logistic, 1, LABELS, -1, "from 0 to 1, not -1"),
    "poisson": (tl.costs.poisson, 1, LABELS.float(), -0.5, "0 or more, not -0.5"),
    "class above": (tl.costs.softmax, 2, LABELS, 2, "class 2, .* 0 to 1"),
    "class below": (tl.costs.softmax, 2, LABELS, -1, "class -1, .* 0 to 1"),
    "sum of shares": (tl.costs.softmax, 2, SHARES, 1, "add up to 1 in each row, not 2"),
    "negative share": (tl.costs.softmax, 2, SHARES, torch.tensor([2, -1]), "not -1"),
    "inside another": (lambda h, y: 2 * tl.costs.logistic(h, y), 1, LABELS, 2, "not 2"),
}


@pytest.mark.parametrize("case", OUTSIDE)
@pytest.mark.parametrize("place", ["arrays", "loader", "validation", "validation loader"])
@pytest.mark.parametrize("row", [0, -1])
def test_a_target_outside_a_costs_domain_is_refused(device, case, place, row):
    cost, outputs, good, value, message = OUTSIDE[case]
    bad = good.clone()
    bad[row] = value
    data = {
        "arrays": {"X": X, "y": bad, "batch_size": 4},
        "loader": {"X": batches_of(bad)},
        "validation": {"X": X, "y": good, "validation": (X, bad)},
        "validation loader": {"X": X, "y": good, "validation": batches_of(bad)},
    }[place]
    model = tl.LinearModel(2, outputs)
    with pytest.raises(tl.InputError, match=message) as caught:
        tl.train(model, **data, cost=cost, device=device, **SETTINGS)
    assert ("validation" in str(caught.value)) == ("validation" in place)
    assert not model.weight.any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pretend GPU counts the waits")
@pytest.mark.parametrize("cost", [tl.costs.logistic, tl.costs.softmax])
def test_the_host_does_not_wait_to_check_each_batch(cost):
    def waits(epochs):
        with second_device.pretend() as gpu:
            batches = [(X.cuda(), LABELS.cuda())] * 40
            model = tl.LinearModel(2, 2 if cost is tl.costs.softmax else 1)
            tl.train(model, batches, lr=0.1, epochs=epochs, cost=cost, device="cuda")
            return gpu.syncs.total()

    assert waits(2) - waits(1) <= 4


@pytest.mark.cuda
def test_steps_on_a_bad_target_are_not_saved(tmp_path):
    run = {"cost": tl.costs.logistic, "device": "cuda", "checkpoint": tmp_path / "c"}
    batches = [(X, LABELS), (X, LABELS + 1)]
    for _ in range(2):
        with pytest.raises(tl.InputError, match="not 2"):
            tl.train(tl.LinearModel(2), batches, **run, **SETTINGS)
