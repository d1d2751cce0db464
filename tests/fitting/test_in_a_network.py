"""`fit` beside autograd, and its layer beside torch's tools."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_linreg as tl


@pytest.fixture
def rows():
    generator = torch.Generator().manual_seed(0)
    X = torch.randn(40, 6, generator=generator)
    return X, X[:, :2] + torch.randn(40, 2, generator=generator)


@pytest.mark.parametrize("name", ["l1", "l2", "weights"])
def test_a_setting_that_requires_grad_is_refused(name, rows):
    setting = {name: torch.full((40 if name == "weights" else 6,), 0.1, requires_grad=True)}
    with pytest.raises(tl.InputError, match=rf"{name} requires grad.*tl\.solve"):
        tl.fit(*rows, **setting)
    with torch.no_grad():
        found = tl.fit(*rows, **setting)
    assert (found.coef == tl.fit(*rows, **{name: setting[name].detach()}).coef).all()


def test_so_are_such_weights_in_a_batch(rows):
    with pytest.raises(tl.InputError, match="weights requires grad"):
        tl.fit([(*rows, torch.ones(40, requires_grad=True))])


@pytest.mark.parametrize("names", ["X", "y", "X and y"])
@pytest.mark.parametrize("source", [None, list, iter])
@pytest.mark.parametrize("cost", ["squares", "huber:1"])
def test_data_that_requires_grad_is_detached_with_one_warning(names, source, cost, rows):
    expected = tl.fit(*rows, cost=cost).coef
    X, y = (part.requires_grad_(name in names) for part, name in zip(rows, "Xy", strict=True))
    given = [source(zip(X.split(10), y.split(10), strict=True))] if source else [X, y]
    with pytest.warns(UserWarning, match=rf"fit detaches {names},.*tl\.solve") as caught:
        found = tl.fit(*given, cost=cost)
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(found.coef, expected, rtol=1e-10, atol=0)


def test_a_training_loop_is_told_once_and_not_at_all_under_no_grad(rows):
    rows[0].requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        with torch.no_grad():
            tl.fit(*rows)
        assert not caught
        for _ in range(3):
            tl.fit(*rows)
    assert len(caught) == 1


TOOLS = {
    "script": lambda network, X: torch.jit.script(network),
    "trace": torch.jit.trace,
    "fx": lambda network, X: torch.fx.symbolic_trace(network),
    "export": lambda network, X: torch.export.export(network, (X,)).module(),
}


@pytest.mark.filterwarnings("ignore:.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["layer", "model"])
def test_torchs_tools_take_it(tool, intercept, kind, rows):
    result = tl.fit(*rows, intercept=intercept)
    X = rows[0].double()
    network = nn.Sequential(result.layer(X.dtype) if kind == "layer" else result.model)
    made = TOOLS[tool](network, X)
    assert_close(made(2 * X).detach().numpy(), result.predict(2 * X))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_layer_is_quantized(rows):
    result = tl.fit(*rows)
    network = torch.ao.quantization.quantize_dynamic(nn.Sequential(result.layer()))
    assert network[0].weight().dtype == torch.qint8
    assert abs(network(rows[0]).numpy() - result.predict(rows[0])).max() < 0.1


@pytest.mark.parametrize("columns", [0, 6])
def test_the_layer_is_a_plain_linear_that_drew_no_random_numbers(columns, rows):
    state = torch.get_rng_state()
    layer = tl.fit(rows[0][:, :columns], rows[1]).layer()
    assert torch.equal(torch.get_rng_state(), state)
    assert (type(layer), layer.in_features, layer.out_features) == (nn.Linear, columns, 2)
