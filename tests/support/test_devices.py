"""What only a second device shows: waits for it, and types that it lacks."""

import copy
from contextlib import suppress

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import exact_fit
from second_device import pretend
from torch import nn

import torch_linreg as tl
from torch_linreg import plots

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")


def waits(work, rows):
    X = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    with pretend() as gpu:
        X = X.cuda()
        y = X.sum(dim=1) + X[:, 0].square()
        gpu.syncs.clear()
        work(X, y)
        return gpu.syncs


@pytest.mark.parametrize("lr", [0.1, 1.5, 5], ids=["stable", "barely", "diverges"])
@pytest.mark.parametrize("batch_size", [None, 64])
def test_the_waits_of_train_do_not_grow_with_the_rows(lr, batch_size):
    def work(X, y):
        with suppress(tl.DivergenceError):
            tl.train(tl.LinearModel(4).cuda(), X, y, lr=lr, epochs=1, batch_size=batch_size)

    few, many = waits(work, 5000), waits(work, 80_000)
    assert 0 < many.total() <= few.total(), many


FITS = {
    "plain": lambda X, y: tl.fit(X, y).summary(),
    "robust": lambda X, y: tl.fit(X, y).summary(robust="HC1"),
    "exact": lambda X, y: tl.fit(X, X.double().sum(dim=1), l2=1e-30).r2,
    "weights of zero": lambda X, y: tl.fit(X, y, weights=y.abs().floor()).r2,
    "dependent": lambda X, y: tl.fit(torch.cat([X, X[:, :1]], dim=1), y).r2,
    "condensed": lambda X, y: tl.fit(tl.Condensed().add(X, y)).r2,
}


@pytest.mark.slow
@pytest.mark.parametrize("work", FITS.values(), ids=FITS)
def test_the_waits_of_fit_do_not_grow_with_the_rows(limits, work):
    limits(gpu_batch=2**18)  # so that batches are many
    few, many = waits(work, 700_000), waits(work, 1_400_000)
    assert 0 < many.total() <= few.total(), many - few


@pytest.fixture
def on_mps(rng):
    arrays = [np.float32(rng.uniform(1, 2, size)) for size in ((30, 1), 30, 30)]
    with pretend("mps"):
        yield arrays, [torch.tensor(array).to("mps") for array in arrays]


def test_fit_and_predict_on_a_device_without_float64(on_mps):
    (X, y, v), (mps_X, mps_y, mps_v) = on_mps
    (w,), b = exact_fit(X, y, weights=v)
    for result in tl.fit(mps_X, mps_y, weights=mps_v), tl.fit([(mps_X, mps_y, mps_v)]):
        assert_allclose(result.predict(mps_X), w * X[:, 0].astype(float) + b)
        assert_allclose(result.model(mps_X).detach()[:, 0], result.predict(X))
        found = result.prediction_interval(mps_X, weights=mps_v)
        assert_allclose(found, result.prediction_interval(X, weights=v))
    mixed = tl.fit([(mps_X, mps_y, np.full(30, 9.0)), (mps_X, mps_y)])
    assert_allclose(mixed.coef, exact_fit(X, y)[0])
    assert mixed.layer().weight.device == mps_X.device
    assert_allclose(tl.fit(mps_X, mps_y, l2=mps_v[0]).coef, exact_fit(X, y, l2=float(v[0]))[0])


def test_plots_and_the_stable_rate_on_a_device_without_float64(on_mps):
    (X, y, _), (mps_X, mps_y, _) = on_mps
    model = tl.LinearModel(1).to("mps")
    history = tl.train(model, mps_X, mps_y, lr=0.1, epochs=5)
    for draw in (
        lambda X, y: plots.plot_fit(model, X, y),
        lambda X, y: plots.plot_fit(tl.fit(X, y), X, y),
        lambda X, y: plots.plot_surface(X, y, history),
        lambda X, y: plots.plot_rates(X, y, [0.1, 5]),
        plots.plot_snapshots,
    ):
        assert draw(mps_X, mps_y).to_json() == draw(X, y).to_json()
    with pytest.raises(tl.DivergenceError) as raised:
        tl.train(model, mps_X, mps_y, lr=5, epochs=5)
    A = np.c_[X, np.ones(30)]
    assert raised.value.stable_rate == pytest.approx(2 / np.linalg.eigvalsh(A.T @ A / 30)[-1])


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_the_seed_decides_dropout_on_any_accelerator(rng, kind):
    X, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    start = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1))
    with pretend(kind) as gpu:

        def costs(seed):
            torch.rand(1, device=kind)
            model, before = copy.deepcopy(start), gpu.generators[0].get_state()
            history = tl.train(model, X, y, lr=0.01, epochs=3, seed=seed, device=kind)
            assert model[0].weight.device.type == kind
            assert torch.equal(gpu.generators[0].get_state(), before)
            return history.cost.tolist()

        assert costs(1) == costs(1) != costs(2)


def test_float64_data_on_a_device_without_it():
    X, y = (values.numpy() for values in tl.load_houses())
    with pretend("mps"):
        model = tl.LinearModel(1)
        tl.train(model, X, y, lr=0.01, epochs=100, device="mps")
        assert (model.weight.device.type, model.weight.dtype) == ("mps", torch.float32)
        assert model(X).cpu().detach()[0] == pytest.approx(17.380132 * 2.5 + 5.529788)
        assert tl.fit(X, y, device="mps").coef[0] == pytest.approx(1670 / 129, rel=1e-13)


def test_a_gpu_that_torch_has_no_kernels_for(rng, limits):
    limits(gpu_work=0)
    limits(gpu_numbers=0)
    X, y = rng.normal(size=(30, 2)), rng.normal(size=30)
    with pretend() as gpu:
        assert tl.fit(X, y).device.type == "cuda"
        gpu.has_kernels = False
        for result in tl.fit(X, y), tl.fit([(X, y)]):
            assert result.device.type == "cpu"
            assert_allclose(result.coef, exact_fit(X, y)[0])
        model = tl.LinearModel(2)
        tl.train(model, X, y, lr=0.1, epochs=1, device="auto")
        assert model.weight.is_cpu
        with pytest.raises(tl.DeviceError, match=r"no kernels for it.*use cpu"):
            tl.fit(X, y, device="cuda")


@pytest.mark.parametrize(
    ("kind", "device"),
    [("plain", "cuda"), ("penalty", "cuda"), ("module", "cpu"), ("lambda", "cpu")],
)
def test_train_stays_beside_the_tensors_of_its_cost(kind, device):
    model = torch.nn.Linear(2, 2)
    weight = torch.tensor([1.0, 3.0])
    plain = torch.nn.CrossEntropyLoss()
    costs = {
        "plain": plain,
        "penalty": lambda h, y: plain(h, y) + model.weight.square().sum(),
        "module": torch.nn.CrossEntropyLoss(weight),
        "lambda": lambda h, y: torch.nn.functional.cross_entropy(h, y, weight),
    }
    batches = [(torch.eye(2), torch.tensor([0, 1]))]
    with pretend():
        tl.train(model, batches, lr=0.1, epochs=1, cost=costs[kind], device="auto")
        assert model.weight.device.type == device
