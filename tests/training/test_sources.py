import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from by_hand import assert_same_values, by_hand
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import torch_linreg as tl


@pytest.fixture
def data():
    torch.manual_seed(0)
    X = torch.randn(33, 3)
    return X, X.sum(dim=1, keepdim=True).sin()


def network(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 1))


class Counted:
    """A source with no length, which counts the batches that are read."""

    def __init__(self, batches):
        self.batches, self.read = batches, 0

    def __iter__(self):
        for batch in self.batches:
            self.read += 1
            yield batch


class NumPyRows:
    def __init__(self, X, y):
        self.X, self.y = X.double().numpy(), y.double().numpy()

    def __len__(self):
        return len(self.X)

    def __getitem__(self, row):
        return self.X[row], self.y[row]


class Streamed(IterableDataset):
    def __init__(self, X, y):
        self.rows = list(zip(X, y, strict=True))

    def __iter__(self):
        return iter(self.rows)


def batches_of(X, y, size=8):
    return list(zip(X.split(size), y.split(size), strict=True))


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_loader_gives_the_usual_loops_numbers(data, own_generator):
    def loader():
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return DataLoader(TensorDataset(*data), 7, shuffle=True, generator=generator)

    twin = copy.deepcopy(model := network(nn.BatchNorm1d(4), nn.Dropout(0.2)))
    history = tl.train(model, loader(), step=tl.adam(0.01), epochs=3, cost=F.mse_loss, seed=3)
    torch.manual_seed(3)
    losses = by_hand(twin, loader(), F.mse_loss, torch.optim.Adam(twin.parameters(), 0.01), 3)
    np.testing.assert_allclose(history.cost, losses, rtol=1e-4)
    assert history.final_cost == pytest.approx(F.mse_loss(model.eval()(data[0]), data[1]).item())


@pytest.mark.parametrize("kind", [TensorDataset, NumPyRows])
@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_dataset_is_shuffled_as_arrays_are(data, device, kind, batch_size):
    twin = copy.deepcopy(model := network())
    settings = {"lr": 0.1, "epochs": 3, "batch_size": batch_size, "device": device}
    found, expected = tl.train(model, kind(*data), **settings), tl.train(twin, *data, **settings)
    assert_same_values(model, twin)
    assert found.final_cost == pytest.approx(expected.final_cost)


def test_other_sources_give_the_same_run_a_batch_at_a_time(data, device):
    class WithoutGradients:
        def __iter__(self):
            with torch.inference_mode():
                yield from batches_of(*(values + 0 for values in data))

    start, batches = network(), batches_of(*data)
    by_hand(
        twin := copy.deepcopy(start), batches, tl.cost, torch.optim.SGD(twin.parameters(), 0.1), 2
    )
    for source, batch_size in (
        (batches, None),
        ([(X.double().numpy(), y[:, 0].tolist()) for X, y in batches], None),
        (Counted(batches), None),
        (WithoutGradients(), None),
        (Streamed(*data), 8),
        (DataLoader(Streamed(*data), 8), None),
    ):
        model = copy.deepcopy(start)
        tl.train(model, source, lr=0.1, epochs=2, batch_size=batch_size, device=device)
        assert_same_values(model, twin, 1e-6)
    assert all(X.is_cpu for X, _ in batches)


def test_a_source_is_read_once_an_epoch_and_once_more_if_the_final_cost_is_wanted(data):
    model, source, told = network(), Counted(batches_of(*data)), []
    history = tl.train(model, source, lr=0.1, epochs=2, progress=lambda *both: told.append(both))
    assert (repr(history), source.read, told[-2:]) == ("History(10 steps)", 10, [(9, 10), (10, 10)])
    expected = tl.cost(model(data[0]), data[1]).item()
    later = copy.deepcopy(nn.init.zeros_(model[0].weight))
    assert pickle.loads(pickle.dumps(history)).final_cost == pytest.approx(expected)
    assert (history.final_cost, source.read) == (pytest.approx(expected), 15)
    assert torch.equal(model[0].weight, later)


def test_a_distributed_sampler_shuffles_afresh_each_epoch(data):
    rows, model = TensorDataset(*data), network()
    loader = DataLoader(rows, 33, sampler=DistributedSampler(rows, num_replicas=2, rank=0))
    history = tl.train(model, loader, step=lambda *_: None, epochs=3)
    assert (len(set(history.cost.round(5))), loader.sampler.epoch) == (3, 0)


def test_work_in_place_does_not_reach_a_source(data):
    batches = copy.deepcopy(before := batches_of(*data))
    tl.train(nn.Sequential(nn.ReLU(inplace=True), network()), batches, lr=0.1, epochs=2)
    torch.testing.assert_close(batches, before, rtol=0, atol=0)


class Lookup(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.C, self.look_up = nn.Parameter(torch.zeros(5, 5)), forward

    def forward(self, x):
        return self.look_up(self.C, x)


@pytest.mark.parametrize(
    "look_up",
    [lambda C, x: F.embedding(x, C), lambda C, x: C[x], lambda C, x: F.one_hot(x, 5).float() @ C],
)
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint16])
@pytest.mark.parametrize("loaded", [False, True])
def test_tokens_reach_the_model_as_flat_integers(rng, look_up, dtype, loaded):
    tokens = rng.integers(5, size=41)
    x, y = tokens[:-1].astype(dtype), tokens[1:].astype(dtype)
    model, twin = Lookup(look_up), Lookup(look_up)
    tl.train(model, *([[(x, y)]] if loaded else [x, y]), lr=1, epochs=5, cost=F.cross_entropy)
    batch = torch.tensor(tokens[:-1]), torch.tensor(tokens[1:])
    by_hand(twin, [batch], F.cross_entropy, torch.optim.SGD(twin.parameters(), 1), 5)
    assert_same_values(model, twin, 1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1)),
        lambda: nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 1)),
        lambda: Lookup(lambda C, x: (x * C[0, :1]).sum(dim=-1)),
    ],
)
def test_whole_numbers_become_a_column_of_floats_for_a_model_that_needs_it(make):
    def costs(X):
        torch.manual_seed(0)
        return tl.train(make(), X, [1.0, 3, 5], lr=0.1, epochs=9, cost=F.mse_loss).cost.tolist()

    assert costs([0, 1, 2]) == costs(torch.tensor([[0.0], [1], [2]]))


def test_several_inputs_reach_the_model_in_their_container(data, device):
    model, seen = Lookup(lambda C, x: x["numbers"] @ C[:3, 0] + C[x["more"][0], 1]), []
    model.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    X = {"numbers": data[0].numpy(), "more": (np.arange(33) % 5, torch.ones(33) > 0), "ids": ["a"]}
    history = tl.train(model, [(X, data[1])], lr=0.1, epochs=9, device=device)
    tokens, mask = seen[-1]["more"]
    assert (tokens.dtype, mask.dtype, mask.device.type) == (torch.int64, torch.bool, device)
    assert (seen[-1]["ids"], history.cost[-1] < history.cost[0]) == (["a"], True)


@pytest.mark.parametrize("ignored", [-100, 0])
@pytest.mark.parametrize("empty", [0, 3])  # the 16th step is one at which overflow is looked for
def test_a_batch_with_no_labels_to_score(ignored, empty):
    x, y = torch.arange(16) % 5, torch.arange(16) % 4 + 1
    y[4 * empty : 4 * empty + 4] = y[5] = ignored
    cost, model = partial(F.cross_entropy, ignore_index=ignored), nn.Embedding(5, 5)
    twin, batches = copy.deepcopy(model), batches_of(x, y, 4)
    settings = {"lr": 0.5, "momentum": 0.5, "epochs": 9, "cost": cost}
    history = tl.train(model, batches, validation=batches, **settings)
    losses = by_hand(twin, batches, cost, torch.optim.SGD(twin.parameters(), 0.5, 0.5), 9)
    np.testing.assert_allclose(history.cost, losses, rtol=1e-5)
    assert [history.final_cost, history.validation[-1]] == pytest.approx(
        [cost(twin(x), y).item()] * 2
    )
    history = tl.train(model, x, y, batch_size=4, **settings)
    assert history.final_cost == pytest.approx(cost(model(x), y).item())


@pytest.mark.parametrize("kind", [lambda *arrays: arrays, lambda *arrays: [TensorDataset(*arrays)]])
def test_a_last_row_joins_the_batch_before_if_batchnorm_needs_it(data, kind):
    def sizes(*middle):
        model, seen = network(*middle), []
        model.register_forward_pre_hook(lambda m, x: seen.append(len(x[0])) if m.training else None)
        tl.train(model, *kind(*data), lr=0.01, epochs=2, batch_size=16)
        return seen

    assert sizes(nn.BatchNorm1d(4)) == [16, 17] * 2
    wide = nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten()
    assert sizes() == sizes(*wide) == sizes(nn.BatchNorm1d(4).eval()) == [16, 16, 1] * 2


def test_a_loaders_last_row_is_refused_with_a_remedy(data):
    twin = copy.deepcopy(model := network(nn.BatchNorm1d(4)))
    with pytest.raises(tl.InputError, match="drop_last=True"):
        tl.train(model, DataLoader(TensorDataset(*data), 16), lr=0.01, epochs=1)
    assert_same_values(model, twin)
    with pytest.raises(tl.InputError, match="drop_last=True"):
        tl.train(model, batches_of(*data), lr=0.01, epochs=1)


@pytest.mark.parametrize("lr", [0.2, 50])
def test_divergence_on_a_source_is_rolled_back(lr):
    model = tl.LinearModel(1)
    with pytest.raises(tl.DivergenceError, match=r"from 1989\.97 to"):
        tl.train(model, batches_of(*tl.load_houses(), 3), lr=lr, epochs=100)
    assert not model.weight.any()


def test_one_batch_that_got_worse_is_not_divergence():
    batches = [([1.0], [0.01]), *[([1.0], [5.0])] * 9]
    model = tl.LinearModel(1, bias=False)
    least = 0.1 * 0.9 * 4.99**2 / 2
    assert tl.train(model, batches, lr=0.1, epochs=5).final_cost == pytest.approx(least, rel=0.02)


@pytest.mark.parametrize("row", [0, 20])
def test_a_missing_value_is_named_and_not_called_divergence(data, row):
    twin = copy.deepcopy(model := network())
    data[0][row, 1] = torch.nan
    with pytest.raises(tl.InputError, match=f"Batch {row // 8}'s X has NaN at row {row % 8}"):
        tl.train(model, batches_of(*data), lr=0.1, epochs=50)
    assert_same_values(model, twin)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda X, y: iter(batches_of(X, y)), {}, "only once"),
        (lambda X, y: Counted(iter(batches_of(X, y))), {}, "no batches in epoch 2"),
        (lambda X, y: [], {}, "no batches"),
        (lambda X, y: TensorDataset(X[:0], y[:0]), {}, "empty"),
        (lambda X, y: X, {}, "no y"),
        (lambda X, y: {"a": X}, {"y": [1.0]}, "list of batches"),
        (lambda X, y: TensorDataset(X, y), {"y": [1.0]}, "Leave y out"),
        (lambda X, y: TensorDataset(X, y, y), {}, "list of 3"),
        (lambda X, y: [{"X": X, "y": y}], {}, "is a dict"),
        (lambda X, y: Streamed(X, y[:, 0]), {}, "rows and not batches"),
        (lambda X, y: batches_of(X, y), {"batch_size": 4}, "batch_size has no use"),
        (lambda X, y: batches_of(X[:, :2], y), {}, r"shape \(8, 2\)"),
        (
            lambda X, y: batches_of(X[:, :2].long(), y),
            {},
            "in int64.*in float32.*cannot be multiplied",
        ),
    ],
)
def test_bad_sources(data, make, settings, message):
    with pytest.raises(tl.InputError, match=message):
        tl.train(network(), make(*data), lr=0.1, epochs=2, **settings)


@pytest.mark.parametrize(
    "batch", [tuple, list, np.array, torch.tensor, lambda b: [*torch.tensor(b)]]
)
def test_a_batch_sampler_may_give_its_numbers_in_any_form(data, batch):
    loader = DataLoader(TensorDataset(*data), batch_sampler=[batch([5, 0]), batch([1, -2, 1])])
    twin = copy.deepcopy(model := network())
    tl.train(model, loader, lr=0.1, epochs=2)
    by_hand(twin, loader, tl.cost, torch.optim.SGD(twin.parameters(), 0.1), 2)
    assert_same_values(model, twin)


def test_a_layer_may_add_its_parameter_to_a_minibatch_in_place(data):
    def costs(forward):
        return tl.train(Lookup(forward), *data, lr=0.1, epochs=2, batch_size=4).cost.tolist()

    assert costs(lambda C, x: x.add_(C[0, :3]).sum(1)) == costs(lambda C, x: (x + C[0, :3]).sum(1))


def test_narrow_integers_never_wrap_round():
    pixels, wide = np.uint8([[0], [100], [200]]), np.array([[1000]])

    def run(X, *y):
        model = Lookup(lambda C, x: (x - 128) / 128 * C[0, 0])
        return tl.train(model, X, *y, lr=0.5, epochs=3, validation=(wide, [0.0])), model.C[0, 0]

    assert run(pixels, [1.0, 2, 3])[1] == run(np.float32(pixels), [1.0, 2, 3])[1]
    history, weight = run([(pixels, [1.0, 2, 3])])
    assert history.validation[-1] == pytest.approx((872 / 128 * weight.item()) ** 2 / 2)


def test_labels_are_counted_when_the_prediction_is_in_a_container():
    x, y = torch.arange(8) % 5, torch.tensor([-100, -100, -100, 1, 2, 3, 4, 0])
    model = Lookup(lambda C, x: {"logits": C[x], "more": (x, C.sum())})

    def cost(output, y):
        return F.cross_entropy(output["logits"], y)

    history = tl.train(model, batches_of(x, y, 4), lr=1, epochs=3, cost=cost)
    assert history.final_cost == pytest.approx(cost(model(x), y).item())


def test_a_final_cost_is_not_found_from_a_model_or_cost_that_has_changed(data):
    model, runs, batches = network(), [], batches_of(*data)
    for power in 2, 4:
        cost = lambda h, y: (h - y).pow(power).mean()  # noqa: B023, E731
        runs.append(tl.train(model, batches, lr=0.01, epochs=1, cost=cost))
    with pytest.raises(tl.InputError, match="have changed"):
        _ = runs[0].final_cost
    assert np.isnan(pickle.loads(pickle.dumps(runs[0])).final_cost)
    tl.descend(model, lambda m, batch: cost(m(batch[0]), batch[1]), batches, tl.sgd(0.1), runs[1])
    assert np.isnan(runs[1].final_cost)


WEIGHTS = torch.tensor([0.0, 1, 9, 0.2, 3])


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: nn.CrossEntropyLoss(weights, label_smoothing=0.1),
        lambda weights: lambda h, y: F.nll_loss(h.log_softmax(dim=1), y, weights),
    ],
)
def test_class_weights_count_across_batches(device, make):
    x, y = torch.arange(12) % 5, torch.tensor([-100] * 3 + [1, 1, 0, 2, 2, 2, 3, -100, 4])
    model, batches, cost = nn.Embedding(5, 5), batches_of(x, y, 3), make(WEIGHTS.to(device))
    history = tl.train(
        model, batches, lr=0.1, epochs=2, cost=cost, validation=(x, y), device=device
    )
    expected = make(WEIGHTS)(model.weight.cpu()[x], y).item()
    assert [history.final_cost, history.validation[-1]] == pytest.approx([expected] * 2)
