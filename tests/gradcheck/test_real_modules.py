"""Modules as people have them, on the host and on a GPU."""

import copy
import functools
import threading
from collections import deque
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gradient_cases import with_backward
from second_device import pretend
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_linreg as tl

HAS_A_GPU = torch.cuda.is_available()  # asked before any is pretended
slightly_off = with_backward(torch.clone, lambda g, x: 1.00002 * g)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_cudnn_on_the_pretend_gpu(monkeypatch):
    """A CUDA build of torch would hand an RNN's weights to cuDNN, and a CPU build would warn."""
    if not HAS_A_GPU:
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def first_squared(output, _):
    return (output[0] if isinstance(output, tuple) else output).square().sum()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_given_or_closed_over(kind, device):
    layer, x = kind(2, 2).to(device), torch.randn(3, 1, 2, device=device, requires_grad=True)
    before = layer(x)[0]
    tl.assert_gradients(layer, [x])
    (finding,) = tl.check_gradients(lambda x: layer(slightly_off(x))[0], [x]).findings
    assert finding.factor == pytest.approx(1.00002, abs=2e-6)
    assert torch.equal(layer(x)[0], before)
    layer(x)[0].sum().backward()
    assert layer.weight_ih_l0.grad.dtype == torch.float32


def test_a_module_too_deep_to_be_found_is_still_checked():
    nest, x = [[[[[[[nn.GRU(2, 2)]]]]]]], torch.randn(3, 2, requires_grad=True)
    tl.assert_gradients(lambda x: nest[0][0][0][0][0][0][0](x), [x])


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, mask: (((q, k, k), None), {"key_padding_mask": mask}),
        lambda q, k, mask: (([q, k, k, mask], None), {"need_weights": False}),
        lambda q, k, mask: ((q, k, k, mask, None), {}),
        lambda q, k, mask: (({"query": q, "key": k, "value": k, "key_padding_mask": mask}, 0), {}),
        lambda q, k, mask: ((tuple(x.numpy() for x in (q, k, k, mask)), [1.0]), {}),
    ],
)
def test_several_inputs_and_keywords(call, device):
    attention, masks = nn.MultiheadAttention(4, 2).to(device), []

    def note(_, args, kwargs):
        masks.append(kwargs.get("key_padding_mask", args[-1] if args else None))

    attention.register_forward_pre_hook(note, with_kwargs=True)
    mask = torch.tensor([[False, False, True]])
    batch, keywords = call(torch.randn(2, 1, 4), torch.randn(3, 1, 4), mask)
    report = tl.check_module(attention, first_squared, batch, **keywords)
    assert list(report.outcomes) == [name for name, _ in attention.named_parameters()]
    assert report.ok, report
    assert masks[0].tolist() == mask.tolist()


def test_a_module_to_second_order_and_in_forward_mode():
    network = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    report = tl.check_module(
        network, tl.cost, (torch.randn(4, 2), torch.randn(4)), order=2, forward=True
    )
    assert report.outcomes["0.bias"] == dict.fromkeys(["autograd", "jvp", "second order"], "ok")


def test_a_lazy_module_is_refused_and_left_lazy():
    network, x = nn.Sequential(nn.LazyLinear(1)), torch.randn(3, 2, requires_grad=True)
    with pytest.raises(tl.InputError, match=r"lazy.*Call it once"):
        tl.check_module(network, first_squared, (x, None))
    with pytest.raises(tl.InputError, match="lazy"):
        tl.check_gradients(network, [x])
    network(x)
    assert tl.check_module(network, first_squared, (x, None)).ok


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_refused_but_can_be_checked_by_its_input():
    x = torch.randn(3, 2, requires_grad=True)
    scripted, traced = torch.jit.script(nn.Linear(2, 2)), torch.jit.trace(nn.Linear(2, 2), x)
    for module in scripted, traced, nn.Sequential(nn.Linear(2, 2), scripted):
        with pytest.raises(tl.InputError, match="scripted or traced"):
            tl.check_module(module, first_squared, (x, None))
        tl.assert_gradients(module, [x])
        assert module(x).dtype == torch.float32


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.table, self.by_length, self.calls = None, {}, 0
        self.register_buffer("seen", None)

    def forward(self, x):
        self.calls += 1
        if self.table is None:
            self.table = torch.eye(3)
            self.register_buffer("late", torch.ones(3, 3, dtype=x.dtype))
        self.seen = x.detach().mean()
        return (
            super().forward(x) @ self.table @ self.late @ self.by_length.setdefault(3, torch.eye(3))
        )


@pytest.mark.parametrize("how", ["module", "given", "closed over", "functional"])
def test_a_module_that_caches_is_left_as_it_was(how):
    layer, x = Caching(), torch.randn(4, 3, requires_grad=True)
    twin, weight = copy.deepcopy(layer), layer.weight
    report = {
        "module": lambda: tl.check_module(layer, first_squared, (x, None)),
        "given": lambda: tl.check_gradients(layer, [x]),
        "closed over": lambda: tl.check_gradients(lambda x: layer(x).sin(), [x]),
        "functional": lambda: tl.check_gradients(
            lambda w: torch.func.functional_call(layer, {"weight": w}, x), [weight]
        ),
    }[how]()
    assert report.ok, report
    assert (layer.table, layer.by_length, layer.calls, layer.seen) == (None, {}, 0, None)
    assert (layer.weight is weight, list(layer.state_dict())) == (True, ["weight", "bias"])
    assert torch.equal(layer(x), twin(x))


def test_a_cache_outside_any_module_gets_its_usual_type():
    table = functools.cache(lambda n: torch.linspace(0, 1, n))
    tl.assert_gradients(lambda x: x * table(3), [torch.randn(3, requires_grad=True)])
    assert table(3).dtype == torch.float32


def test_other_threads_see_no_change():
    seen = set()

    def look():
        seen.update([torch.get_default_dtype(), torch.zeros(1).dtype, torch.ones(1).float().dtype])

    def fn(x):
        (other := threading.Thread(target=look)).start()
        other.join()
        return x.float() + torch.zeros(2)

    tl.assert_gradients(fn, [torch.randn(2, requires_grad=True)])
    assert seen == {torch.float32}


def test_a_module_is_put_back_after_an_error():
    layer = nn.LSTM(2, 2).eval()
    with pytest.raises(ZeroDivisionError):
        tl.check_module(layer, lambda *_: 1 / 0, (torch.randn(3, 2), None))
    assert (layer.training, layer(torch.randn(3, 2))[0].dtype) == (False, torch.float32)


def test_a_closed_over_parameter_passed_as_an_input_is_refused():
    layer = nn.Linear(2, 1)
    with pytest.raises(tl.InputError, match="check_module"):
        tl.check_gradients(lambda _: layer(torch.ones(2)), [layer.weight])


class Checkpointed(nn.Linear):
    def forward(self, x):
        sine = with_backward(torch.sin, lambda g, x: g * x.float().cos())
        return checkpoint(
            lambda x: sine(F.linear(x, self.weight, self.bias)), x, use_reentrant=False
        )


def tied():
    network = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    network[2].weight = network[0].weight
    return network


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.orthogonal(nn.Linear(3, 3)),
        lambda: Checkpointed(3, 3),
        tied,
    ],
)
def test_no_false_alarm_on_wrapped_layers(make):
    module = make()
    before = copy.deepcopy(module.state_dict())
    report = tl.check_module(module, lambda y, _: y.exp().sum(), (torch.randn(4, 3), None))
    assert report.ok, report
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training for layer in module.modules())


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile's own
def test_a_compiled_function_is_judged_as_compiled_by_a_reference():
    graphs = []
    fn = torch.compile(lambda x: x.float().sin() * 2, backend=lambda g, _: graphs.append(g) or g)
    x = torch.randn(3, requires_grad=True)
    tl.assert_gradients(fn, [x])
    assert not graphs
    tl.assert_gradients(fn, [x], reference=lambda x: 2 * x.sin())
    assert len(graphs) == 1


@pytest.mark.parametrize("p", [0.9999, 1 - 1e-12, 1e-12])
def test_a_probe_outside_the_domain_leaves_the_device_alive(p, device):
    x = torch.tensor([p, 0.5], dtype=torch.float64, device=device, requires_grad=True)
    target = torch.tensor([1.0, 0.0], dtype=torch.float64, device=device)
    assert not tl.check_gradients(lambda x: F.binary_cross_entropy(x, target), [x]).findings
    wrong = tl.check_gradients(lambda x: F.binary_cross_entropy(slightly_off(x), target), [x])
    assert wrong.status == "wrong"
    assert float(target.sum()) == 1


def test_nor_does_an_index_out_of_range(device):
    table, x = torch.randn(4, 2).to(device), torch.tensor([0.9999]).to(device).requires_grad_()

    def looked_up(x):
        return F.embedding(3 + (x > 1).long(), table) * slightly_off(x)

    assert tl.check_gradients(looked_up, [x]).findings[0].kind == "scale"


@pytest.mark.parametrize("seed", range(12))
def test_rare_dropout_is_random_on_any_device(seed, device):
    torch.manual_seed(seed)
    x = torch.randn(3).to(device).requires_grad_()
    state = getattr(torch, device, torch).get_rng_state if device == "cuda" else torch.get_rng_state
    before, report = state(), tl.check_gradients(nn.Dropout(0.02), [x])
    assert (report.status, "random" in report.inconclusive[0]) == ("inconclusive", True)
    assert torch.equal(state(), before)


@pytest.mark.parametrize("seed", range(6))
def test_rare_dropout_by_numpy_is_never_called_wrong(seed):
    np.random.seed(seed)
    x = torch.randn(30, requires_grad=True)
    report = tl.check_gradients(lambda x: x * torch.tensor(np.random.rand(30) > 0.005), [x])
    assert not report.findings


@pytest.mark.cuda
def test_with_a_gpu_as_the_default_device():
    torch.set_default_device("cuda")
    try:
        x, network = torch.randn(100, requires_grad=True), nn.Sequential(nn.Linear(2, 1))
        tl.assert_gradients(torch.sin, [x], order=2, forward=True)
        assert tl.check_module(network, tl.cost, (np.eye(2), [1.0, 2.0])).ok
        for options in {}, {"reference": torch.clone}:
            assert tl.check_gradients(lambda x: x + x.detach().sin(), [x], **options).findings
    finally:
        torch.set_default_device(None)


def test_an_rnn_in_eval_mode_runs_as_cudnn_can_differentiate_it(device):
    layer, modes = nn.LSTM(2, 2, num_layers=2, dropout=0.5).to(device), set()
    layer.register_forward_pre_hook(lambda rnn, _: modes.add((rnn.training, rnn.dropout)))
    batch = torch.randn(3, 2), None
    assert "eval" not in tl.check_module(layer, first_squared, batch).inconclusive[0]
    modes.clear()
    assert tl.check_module(layer.eval(), first_squared, batch).ok
    assert (modes, layer.training, layer.dropout) == ({(True, 0.0)}, False, 0.5)


def test_a_gpu_without_float64():
    with pretend("mps"):
        x = torch.randn(5).to("mps").requires_grad_()
        for options in {}, {"reference": torch.square}:
            tl.assert_gradients(lambda x: x * x, [x], **options)
            assert tl.check_gradients(lambda x: x * x.detach(), [x], **options).status == "wrong"


class TakesOne(nn.Linear):
    def forward(self, parts):
        return sum(super(TakesOne, self).forward(parts[k]).sum() for k in (0, 1))


def test_what_a_module_takes_as_one_argument_is_not_spread(device):
    a, b = torch.randn(3, 2), torch.randn(2, 2)
    for X in [a, b], (a, b), {0: a, 1: b}:
        assert tl.check_module(TakesOne(2, 1).to(device), first_squared, (X, None)).ok
    packed = nn.utils.rnn.pack_sequence([a, b])
    assert tl.check_module(nn.GRU(2, 2), lambda y, _: y[0].data.sin().sum(), (packed, None)).ok


def test_state_in_nested_containers_helpers_and_generators():
    layer, generator = nn.Linear(3, 3), torch.Generator()
    layer.history, helper = {"sizes": [deque(maxlen=50)]}, SimpleNamespace()
    state, x = generator.get_state(), torch.randn(3, requires_grad=True)

    def fn(x):
        layer.history["sizes"][0].append(len(x))
        helper.last = layer(x).detach()
        return layer(x) + 0 * torch.rand(3, generator=generator)

    tl.assert_gradients(fn, [x])
    assert (layer.history, helper.last.dtype) == ({"sizes": [deque()]}, torch.float32)
    assert torch.equal(generator.get_state(), state)


def test_outputs_in_a_dataclass_are_checked_and_other_objects_refused():
    Output, x = make_dataclass("Output", ["y", "extra"]), torch.randn(3, requires_grad=True)
    assert tl.check_gradients(lambda x: Output(slightly_off(x), None), [x]).status == "wrong"
    with pytest.raises(tl.InputError, match="returned a Normal"):
        tl.check_gradients(lambda x: (x, torch.distributions.Normal(x, 1)), [x])


def test_a_penalty_on_parameters_set_aside_earlier_is_checked(device):
    layer, batch = nn.Linear(2, 2).to(device), (torch.randn(3, 2), None)
    kept = list(layer.parameters())

    def with_penalty(penalty):
        return tl.check_module(layer, lambda y, _: y.sin().sum() + penalty(), batch)

    assert with_penalty(lambda: torch.cat([p.flatten() for p in kept]).square().sum()).ok
    report = with_penalty(lambda: (kept[1] * kept[1].detach()).sum())
    assert [finding.name for finding in report.findings] == ["bias"]
    with pytest.raises(tl.InputError, match="Read the parameter from its module"):
        with_penalty(lambda: slightly_off(kept[0]).sum())
