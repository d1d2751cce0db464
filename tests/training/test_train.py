import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from oracles import exact_fit
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_linreg as tl


@pytest.mark.parametrize(("start", "slope", "end"), [(0.5, -1, 0.6), (3.0, 1, 2.9)])
def test_one_update(start, slope, end):
    model = tl.LinearModel(1, bias=False)
    nn.init.constant_(model.weight, start)
    tl.train(model, [1.0], [start - slope], lr=0.1, epochs=1)
    assert model.weight.item() == pytest.approx(end, rel=1e-15)


def test_weight_and_bias_move_together():
    model = tl.LinearModel(1)
    nn.init.constant_(model.bias, 25.0)
    tl.train(model, *tl.load_houses(), lr=0.01, epochs=1)
    assert (model.weight.item(), model.bias.item()) == pytest.approx((1.267625, 25.3775), rel=1e-14)


def test_houses_after_100_steps(device):
    model = tl.LinearModel(1)
    history = tl.train(model, *tl.load_houses(), lr=0.01, epochs=100, device=device)
    assert model.weight.device.type == device
    assert (round(model.weight.item(), 6), round(model.bias.item(), 6)) == (17.380132, 5.529788)
    assert round(model([[2.8]]).item() * 1e4, 2) == 541_941.58
    assert len(history) == 100
    assert history.cost[0] == 1989.96875
    assert history.final_cost < history.cost[-1]


def test_a_random_start_reaches_the_same_minimum():
    torch.manual_seed(1)
    model = tl.LinearModel(1, random=True)
    tl.train(model, *tl.load_houses(), lr=0.15, momentum=0.9, epochs=1500)
    assert (model.weight.item(), model.bias.item()) == pytest.approx(
        (1670 / 129, 5251 / 258), 1e-11
    )


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize("deep", [False, True])
def test_same_path_as_torch_optim(rng, device, momentum, batch_size, deep):
    torch.manual_seed(0)
    X, y = (torch.tensor(rng.normal(size=(30, n)), device=device) for n in (3, 2))
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model = (network if deep else tl.LinearModel(3, 2)).to(device, torch.float64)
    twin = copy.deepcopy(model)
    history = tl.train(model, X, y, lr=0.05, epochs=20, batch_size=batch_size, momentum=momentum)

    optimiser = torch.optim.SGD(twin.parameters(), lr=0.05, momentum=momentum)
    generator, step = torch.Generator().manual_seed(0), 0
    for _ in range(20):
        for rows in torch.randperm(30, generator=generator).split(batch_size or 30):
            optimiser.zero_grad()
            (nn.functional.mse_loss(twin(X[rows]), y[rows]) / 2).backward()
            optimiser.step()
            step += 1
            for name, value in twin.state_dict().items():
                np.testing.assert_allclose(history.parameters[name][step], value.cpu(), atol=1e-13)
    assert step == len(history)


def test_sorted_rows_train_as_well_as_shuffled(rng):
    X = rng.normal(size=(2000, 2))
    y = X @ [2.0, -1.0] + 3 + rng.normal(size=2000)
    model, order = tl.LinearModel(2), np.argsort(y)
    tl.train(model, X[order], y[order], lr=0.02, epochs=8, batch_size=32)
    w, b = exact_fit(X, y)
    assert [*model.weight[0].tolist(), model.bias.item()] == pytest.approx([*w, b], abs=0.06)


def test_the_seed_decides_shuffling_and_dropout_and_the_global_state_is_kept(rng):
    X, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    start = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1))
    state = torch.get_rng_state()
    first, again, other = (
        tl.train(copy.deepcopy(start), X, y, lr=0.01, epochs=3, batch_size=8, seed=seed).cost
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_other_costs_see_matching_shapes_and_class_labels(rng):
    X = rng.normal(size=(200, 2))
    labels, functional = (X[:, 0] > X[:, 1]).astype(np.int32), nn.functional
    logistic, softmax, median = tl.LinearModel(2), tl.LinearModel(2, 2), tl.LinearModel(2)
    tl.train(
        logistic, X, labels, lr=1, epochs=200, cost=functional.binary_cross_entropy_with_logits
    )
    tl.train(softmax, X, labels, lr=1, epochs=200, cost=functional.cross_entropy)
    tl.train(median, X, 3 * X[:, 0], lr=0.02, epochs=400, cost=lambda p, y: (p - y).abs().mean())
    assert ((logistic(X)[:, 0] > 0).numpy() == labels).mean() > 0.97
    assert (softmax(X).argmax(dim=1).numpy() == labels).mean() > 0.97
    assert median.weight[0].tolist() == pytest.approx([3, 0], abs=0.03)


@pytest.mark.parametrize(
    ("units", "bias", "lr", "epochs", "stable"),
    [
        ((1000, 1e4), True, 0.01, 100, 1.8236e-7),
        ((1, 1), True, 0.17, 100, 0.16740),
        ((1, 1), True, 0.1675, 2, 0.16740),
        ((1, 1), False, 0.183, 100, 0.18236),
        ((1, 1), True, 1e300, 5, 0.16740),
    ],
)
def test_divergence_gives_the_stable_rate_and_restores_the_model(units, bias, lr, epochs, stable):
    (X, y), model = tl.load_houses(), tl.LinearModel(1, bias=bias)
    with pytest.raises(tl.DivergenceError, match="stable below") as caught:
        tl.train(model, X * units[0], y * units[1], lr=lr, epochs=epochs)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.stable_rate == pytest.approx(stable, rel=5e-5)
    assert f"{error.stable_rate:.5g}" in str(error)
    assert 0 < len(error.history) <= epochs
    assert not any(parameter.any() for parameter in model.parameters())


@pytest.mark.slow
def test_just_below_the_stable_rate_converges():
    model = tl.LinearModel(1, bias=False)
    tl.train(model, *tl.load_houses(), lr=0.182, epochs=5000)
    assert model.weight.item() == pytest.approx(19.02325, abs=5e-6)
    tl.train(tl.LinearModel(1), *tl.load_houses(), lr=0.31, momentum=0.9, epochs=300)


def test_minibatches_that_diverge_are_given_a_rate_that_works(rng):
    X = rng.normal(size=(200, 20))
    y = X.sum(axis=1)
    with pytest.raises(tl.DivergenceError) as caught:
        tl.train(tl.LinearModel(20), X, y, lr=0.2, epochs=2, batch_size=1)
    rate = caught.value.stable_rate
    assert tl.train(tl.LinearModel(20), X, y, lr=rate, epochs=10, batch_size=1).final_cost < 1e-6


@pytest.mark.parametrize("lr", [0.168, 10.0])
def test_any_module_that_diverges_is_an_error(lr):
    with pytest.raises(tl.DivergenceError) as caught:
        tl.train(nn.Sequential(tl.LinearModel(1)), *tl.load_houses(), lr=lr, epochs=100)
    assert caught.value.stable_rate is None


@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_jitter_at_the_minimum_is_not_divergence(rng, noise, batch_size):
    X = rng.normal(size=(50, 3))
    y = X @ [1.0, 2.0, 3.0] + noise * rng.normal(size=50)
    model = tl.fit(X, y).model
    assert tl.train(model, X, y, lr=0.1, epochs=30, batch_size=batch_size).final_cost < 1


def test_works_inside_inference_mode():
    model = tl.LinearModel(1)
    with torch.inference_mode():
        tl.train(model, *tl.load_houses(), lr=0.01, epochs=100)
    assert round(model.weight.item(), 6) == 17.380132


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0}, "learning rate"),
        ({"lr": float("nan")}, "learning rate"),
        ({"epochs": 2.5}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"momentum": 1}, "momentum"),
        ({"lr": None}, "no learning rate"),
        ({"step": tl.adam(0.1)}, "its own lr"),
        ({"lr": None, "step": tl.adam}, "such as tl.adam"),
        ({"lr": None, "step": torch.optim.SGD([torch.ones(1)])}, "such as tl.adam"),
        ({"X": [1.0, float("nan")]}, "NaN at row 1"),
        ({"y": [1.0]}, "2 rows but y has 1"),
        ({"X": np.ones((2, 3))}, "takes 1 columns"),
        ({"model": nn.ReLU()}, "nothing to train"),
        ({"cost": lambda p, y: p - y}, "one number"),
    ],
)
def test_bad_input(change, message):
    good = {"model": tl.LinearModel(1), "X": [1.0, 2.0], "y": [1.0, 2.0], "lr": 0.1, "epochs": 1}
    with pytest.raises(tl.InputError, match=message):
        tl.train(**good | change)


def test_jitter_from_a_warm_start_is_not_divergence_under_another_cost(rng):
    X = rng.normal(size=(200, 3))
    y = X @ [1, 2, 3] + 0.001 * rng.normal(size=200)
    assert tl.train(tl.fit(X, y).model, X, y, lr=0.05, epochs=50, cost=nn.L1Loss()).final_cost < 0.1


def test_mse_loss_halves_the_stable_rate():
    with pytest.raises(tl.DivergenceError) as caught:
        tl.train(nn.Linear(1, 1), *tl.load_houses(), lr=0.1, epochs=5, cost=nn.MSELoss())
    assert caught.value.stable_rate == pytest.approx(0.16740 / 2, rel=1e-4)


def test_numpy_settings_lazy_layers_and_sparse_embeddings():
    settings = {"lr": 0.1, "epochs": np.int64(200), "batch_size": np.int64(2), "seed": np.int64(3)}
    embedding = nn.Sequential(nn.Embedding(3, 1, sparse=True), nn.Flatten())
    for model in (nn.LazyLinear(1), embedding):
        assert tl.train(model, [0, 1, 2], [1.0, 3, 5], momentum=0.5, **settings).final_cost < 1e-6


@pytest.mark.parametrize("batch_size", [None, 16])
def test_steps_under_autocast_see_the_weights_move(rng, batch_size):
    torch.manual_seed(0)
    X = torch.randn(64, 3)
    model, y = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 1)), X @ torch.tensor([1.0, 2, -2])
    with torch.autocast("cpu", torch.bfloat16):
        model(X)
        history = tl.train(model, X, y, lr=0.05, epochs=60, batch_size=batch_size)
        inside = tl.cost(model(X), y).item()
    assert history.cost[0] > 1
    assert max(history.cost[-1], history.final_cost, inside, tl.cost(model(X), y).item()) < 1e-3


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))


def costs(model, epochs=4, **settings):
    return tl.train(model, *tl.load_houses(), lr=1e-3, epochs=epochs, **settings).cost.tolist()


def test_training_is_in_training_mode_and_leaves_the_mode_as_it_was(network):
    expected, evaluated, watched = costs(copy.deepcopy(network)), copy.deepcopy(network), network
    assert costs(nn.Sequential(copy.deepcopy(network).eval())) == expected
    assert costs(evaluated.eval()) == expected
    assert costs(watched, progress=lambda *_: watched.eval()) == expected
    assert (evaluated[2].training, watched[2].training) == (False, True)


def test_a_layer_frozen_on_purpose_stays_frozen(network):
    network[1].eval()
    costs(network)
    assert (network[1].running_mean.any(), network[1].training) == (False, False)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 4}, {"batch_size": 4, "seed": 7}])
def test_successive_calls_differ_while_scripts_and_snapshots_repeat(network, settings):
    def draws(model):
        """The order in which the rows arrive, and what dropout keeps."""
        seen = []
        hooks = [
            model[0].register_forward_hook(lambda _, x, __: seen.append(x[0].tolist())),
            model[2].register_forward_hook(lambda _, __, out: seen.append((out != 0).tolist())),
        ]
        costs(model, 1, **settings)
        for hook in hooks:
            hook.remove()
        return seen

    twin, first = copy.deepcopy(network), draws(network)
    snapshot, second = copy.deepcopy(network.state_dict()), draws(network)
    assert first[1::2] != second[1::2]
    assert (first[::2] != second[::2]) == bool(settings)
    assert [draws(twin), draws(twin)] == [first, second]
    network.load_state_dict(snapshot)
    assert draws(network) == second


@pytest.mark.parametrize("first", [nn.ReLU(inplace=True), nn.Dropout(inplace=True)])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_work_in_place_does_not_reach_the_data(rng, first, batch_size):
    X, y = rng.normal(size=(8, 2)).astype("f4"), rng.normal(size=8).astype("f4")
    before = np.c_[X, y]
    tl.train(
        nn.Sequential(first, nn.Linear(2, 1)),
        X,
        y,
        lr=0.01,
        epochs=3,
        batch_size=batch_size,
        cost=lambda p, y: tl.cost(p, y.mul_(2)),
    )
    assert np.array_equal(np.c_[X, y], before)


class Subclass(tl.LinearModel):
    pass


class Halved(tl.LinearModel):
    def forward(self, X):
        return super().forward(X) / 2


@pytest.mark.parametrize("kind", [tl.LinearModel, Subclass])
@pytest.mark.parametrize("multiple", [1, 3])
@pytest.mark.parametrize("warm", [False, True])
def test_the_stable_rate_is_found_by_behaviour_not_by_type(kind, multiple, warm):
    (X, y), model = tl.load_houses(), kind(1)
    settings = {"epochs": 2, "cost": lambda p, y: multiple * tl.cost(p, y)}
    tl.train(model, X, y, lr=0.08 / multiple, **settings | {"epochs": 9 * warm})
    with pytest.raises(tl.DivergenceError) as caught:
        tl.train(model, X, y, lr=0.1675 / multiple, **settings)
    assert caught.value.stable_rate == pytest.approx(0.16740 / multiple, rel=5e-5)


def test_what_only_looks_like_the_linear_model_is_judged_by_its_run():
    X, y = tl.load_houses()
    assert tl.train(Halved(1), X, y, lr=0.5, epochs=9).final_cost < 300
    assert tl.train(Subclass(1), X, y, lr=0.5, epochs=9, cost=nn.HuberLoss()).final_cost < 20
    for model, lr in (Halved(1), 0.67), (nn.Sequential(tl.LinearModel(1)).double(), 0.1675):
        with pytest.raises(tl.DivergenceError, match="in 2 steps"):
            tl.train(model, X, y, lr=lr, epochs=2)


def test_a_short_run_that_only_overshoots_ends_where_its_steps_did():
    model = tl.LinearModel(1, bias=False)
    tl.train(model, [1.0], [1.0], lr=3, epochs=1, cost=nn.L1Loss())
    assert model.weight.item() == 3


def test_a_summed_cost_is_no_fixed_multiple_of_the_mean(rng):
    X, summed = rng.normal(size=(1000, 3)), nn.MSELoss(reduction="sum")
    y = X.sum(axis=1) + rng.normal(size=1000)
    with pytest.raises(tl.DivergenceError):
        tl.train(tl.LinearModel(3), X, y, lr=0.0015, epochs=30, cost=summed)
    model = tl.fit(X, y).model
    assert tl.train(model, X, y, lr=0.01, epochs=1, batch_size=8, cost=summed).final_cost < 12


def test_a_plain_function_is_a_step():
    def by_sign(parameters, gradients):
        for theta, g in zip(parameters, gradients, strict=True):
            theta -= 0.5 * g.sign()

    history = tl.train(tl.LinearModel(1), *tl.load_houses(), step=by_sign, epochs=3)
    assert history.parameters["bias"].ravel().tolist() == [0, 0.5, 1, 1.5]


def test_sgd_as_a_step_has_a_stable_rate_and_forgets_a_run_that_diverged():
    (X, y), model, step = tl.load_houses(), tl.LinearModel(1), tl.sgd(0.3, momentum=0.5)
    with pytest.raises(tl.DivergenceError) as caught:
        tl.train(model, X, y, step=step, epochs=900)
    assert caught.value.stable_rate == pytest.approx(1.5 * 0.16740, rel=1e-4)
    fresh = tl.train(tl.LinearModel(1), X / 2, y, lr=0.3, momentum=0.5, epochs=9)
    assert np.array_equal(tl.train(model, X / 2, y, step=step, epochs=9).cost, fresh.cost)


@pytest.mark.parametrize(
    "step", [tl.adam(0.5), tl.Clipped(tl.sgd(0.5), 1), tl.sgd(tl.cosine(0.2, 9))]
)
def test_other_rules_are_not_held_to_the_stable_rate_of_sgd(step):
    history = tl.train(tl.LinearModel(1), *tl.load_houses(), step=step, epochs=9)
    assert history.final_cost < history.cost[0]


def test_weight_decay_may_raise_the_cost():
    X, y = tl.load_houses()
    history = tl.train(tl.fit(X, y).model, X, y, step=tl.sgd(0.01, weight_decay=1), epochs=30)
    assert (np.diff(history.cost) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(300,), (300, 1), (300, 2), (300, 1, 1)])
@pytest.mark.parametrize("bias", [True, False])
def test_the_shortcut_for_a_long_run_of_a_line_takes_the_same_steps(rng, device, shape, bias):
    X, y = rng.normal(size=(300, 3)), rng.normal(size=shape)
    quick, literal = (
        tl.train(
            tl.LinearModel(3, y[0].size, bias),
            X,
            y,
            lr=0.1,
            epochs=2,
            batch_size=3,
            cost=cost,
            device=device,
        )
        for cost in (tl.cost, lambda *both: tl.cost(*both))
    )
    np.testing.assert_allclose(quick.cost, literal.cost, rtol=1e-12)
    np.testing.assert_allclose(quick.parameters["weight"], literal.parameters["weight"], atol=1e-13)


def test_a_hook_on_a_line_runs_at_every_step():
    model = tl.LinearModel(1, bias=False)
    model.register_forward_hook(lambda _, __, prediction: 2 * prediction)
    tl.train(model, np.ones(200), np.ones(200), lr=0.1, epochs=1, batch_size=1)
    assert model.weight.item() == pytest.approx(0.5)


def test_batchnorm_that_has_no_statistics_yet_does_not_stop_the_start():
    model, X = nn.Sequential(nn.BatchNorm1d(1, momentum=1)), torch.tensor([1e3, 2e3, 3e3])
    history = tl.train(model, X, [1.0, 2, 4], lr=0.1, epochs=20, cost=nn.PoissonNLLLoss())
    assert history.final_cost < history.cost[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_autograd_cannot_reach_are_an_error(reentrant):
    class Segmented(nn.Sequential):
        def forward(self, X):
            if not self.training:
                return super().forward(X)
            X = X.clone().requires_grad_()
            return self[1](checkpoint(self[0], X, use_reentrant=reentrant))

    model = Segmented(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.raises(tl.InputError, match="use_reentrant") if reentrant else nullcontext():
        path = tl.train(model, [1.0], [9.0], lr=0.01, epochs=1).parameters["0.bias"]
    assert reentrant or path[0] != path[1]
