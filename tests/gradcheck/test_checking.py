import copy
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gradient_cases import RIGHT, WRONG, changed_at, normal, with_backward
from torch import nn
from torch.nn import functional as F

import torch_linreg as tl

CASES = RIGHT | WRONG
SEEDS = range(3)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CASES)
def test_labels_against_closed_forms(name, seed):
    case = CASES[name]
    inputs = [x.double() if x.is_floating_point() else x for x in case.inputs(seed)]
    output, truth = case.fn(*inputs).sum(), case.truth(*inputs).detach().double()
    claims = [case.formula(*inputs).double()] if case.formula else []
    by_autograd = (
        torch.autograd.grad(3 * output, inputs[0])[0] / 3 if output.requires_grad else 0 * truth
    )
    atol = 1e-6 if "minimum" in name or "exact" in name else 1e-15
    right = [
        c.shape == truth.shape and torch.allclose(c, truth, 1e-7, atol)
        for c in [by_autograd, *claims]
    ]
    assert all(right) == (case.kind is None)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CASES)
def test_verdicts(name, seed):
    case = CASES[name]
    report = tl.check_gradients(case.fn, case.inputs(seed), case.formula)
    assert report.status == ("wrong" if case.kind else "ok"), report
    for finding in report.findings:
        assert case.kind in (finding.kind, "any"), report
        assert (finding.input, finding.source) == (0, "formula" if case.formula else "autograd")


@pytest.mark.parametrize(
    ("name", "factor", "words"),
    [
        ("dropped half", 2, "was the ½ dropped"),
        ("sum for mean", 30, "a sum where a mean"),
        ("m - 1 for m", 30 / 29, "30 − 1"),
        ("1.0005 in dollars", 1.0005, "1.0005 times"),
        ("one in 100,000", None, "[61803] is"),
        ("penalised intercept", None, "[0] is"),
        ("scalar ignores grad_output", None, "grad_output"),
    ],
)
def test_findings_name_the_mistake(name, factor, words):
    case = WRONG[name]
    (finding,) = tl.check_gradients(case.fn, case.inputs(0), case.formula).findings
    assert finding.factor == (factor and pytest.approx(factor))
    with pytest.raises(AssertionError, match=re.escape(words)):
        tl.assert_gradients(case.fn, case.inputs(0), case.formula)


def test_each_input_and_source_is_judged_apart(device):
    a, b = (normal(*shape).to(device).requires_grad_() for shape in [(2, 3), (3,)])
    report = tl.check_gradients(
        lambda k, a, b: k * (a @ b.detach()).sum(),
        [2, a, b],
        lambda k, a, b: [k * b.expand(2, 3).T, k * a.sum(dim=0)],
    )
    found = {(f.input, f.source, f.kind) for f in report.findings}
    assert found == {(2, "autograd", "missing"), (1, "formula", "transposed")}


def test_a_backward_of_the_wrong_shape():
    fn = with_backward(torch.sum, lambda g, x: g * torch.ones(2))
    assert tl.check_gradients(fn, normal(3).requires_grad_()).findings[0].kind == "shape"


@pytest.mark.parametrize(
    ("fn", "point", "cause"),
    [
        (torch.abs, 0.0, "kink"),
        (lambda x: 1e6 + x**2 + (x - 1).relu(), 1.0, "kink"),
        (torch.floor, 2.0, "jump"),
        (torch.sqrt, 0.0, "both sides"),
        (torch.log, -1.0, "NaN"),
        (lambda x: F.dropout(x, 0.01), 1.0, "random"),
        (lambda x: x + np.random.rand(), 1.0, "random"),
        (lambda x: x.argmax(), 1.0, "no floating-point numbers"),
        (lambda x: 1e30 + x, 1.0, "rounding"),
    ],
)
def test_inconclusive_is_neither_a_pass_nor_a_finding(fn, point, cause):
    report = tl.check_gradients(fn, [torch.tensor([point], requires_grad=True)])
    assert (report.ok, report.findings, report.status) == (False, [], "inconclusive")
    assert cause in str(report)


def test_float32_closures_and_casts_of_constants_are_fine():
    X, y, layer = torch.randn(9, 3), torch.randn(9), nn.Linear(3, 3)

    def fn(w, y):
        out = torch.zeros(9)
        out[:] = layer(X * w.sum()) @ w - y.float()
        return out * (w[0] > -9).float()

    tl.assert_gradients(fn, [torch.randn(3, requires_grad=True), y])


def test_nothing_is_changed(device):
    network = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).to(device)
    X, y = torch.randn(8, 3, device=device, requires_grad=True), torch.randn(8, device=device)
    before, values, state = copy.deepcopy(network.state_dict()), X.clone(), torch.get_rng_state()
    with torch.inference_mode():
        assert tl.check_module(network, tl.cost, (X, y)).ok
        assert tl.check_gradients(lambda X: network(X.mul_(2)), [X]).ok
        assert not tl.check_gradients(F.dropout, [X]).ok
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(tensor.grad is None for tensor in (X, *network.parameters()))
    assert torch.equal(X, values)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_default_dtype() == torch.float32


def test_a_module_is_reported_by_parameter_name():
    class Forgetful(nn.Linear):
        def forward(self, X):
            return F.linear(X, self.weight, self.bias.detach())

    module = nn.Sequential(Forgetful(2, 1))
    (finding,) = tl.check_module(module, tl.cost, (np.eye(2), [1.0, 2.0])).findings
    assert (finding.name, finding.input, finding.kind) == ("0.bias", 1, "missing")


def test_misuse_is_an_error_not_a_pass():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(tl.InputError, match="requires_grad"):
        tl.check_gradients(torch.sum, [torch.ones(2)])
    with pytest.raises(tl.InputError, match="check_module"):
        tl.check_gradients(lambda _: w.sum(), [w])
    with pytest.raises(tl.InputError, match="2 gradients for 1"):
        tl.check_gradients(torch.sum, [w], lambda w: (w, w))


LAYERS = [
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Softshrink, nn.GLU),
    lambda: nn.Softmax(-1),
    lambda: nn.LogSoftmax(-1),
    lambda: nn.Conv1d(4, 3, 3),
    lambda: nn.Conv2d(3, 2, 2),
    lambda: nn.ConvTranspose1d(4, 2, 2),
    lambda: nn.MaxPool1d(2),
    lambda: nn.AvgPool2d(2),
    lambda: nn.Upsample(scale_factor=2, mode="linear"),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.LayerNorm(6),
    lambda: nn.RMSNorm(6),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.InstanceNorm1d(4),
    lambda: nn.RNN(6, 2),
    lambda: nn.LSTM(6, 2),
    lambda: nn.GRU(6, 2),
    lambda: nn.TransformerEncoderLayer(6, 2, 4, dropout=0.0),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
]


@pytest.mark.parametrize("make", LAYERS, ids=lambda make: type(make()).__name__)
def test_no_false_alarm_on_torch_layers(make):
    def cost(output, _):
        return output.flatten().sin() @ torch.linspace(-1, 2, output.numel())

    class First(nn.Sequential):
        def forward(self, X):
            output = super().forward(X)
            return output[0] if isinstance(output, tuple) else output

    torch.manual_seed(0)
    report = tl.check_module(First(nn.Linear(2, 6), make()), cost, (torch.randn(3, 4, 2), [0.0]))
    assert report.ok, report


@pytest.mark.parametrize(
    "loss",
    [
        *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy),
        *(F.binary_cross_entropy_with_logits, F.cross_entropy, F.poisson_nll_loss),
        *(F.soft_margin_loss, F.multilabel_soft_margin_loss, F.cosine_similarity),
        lambda x, y: F.kl_div(x, y, reduction="batchmean"),
        lambda x, y: F.gaussian_nll_loss(x, y, x + 1),
        lambda x, y: F.nll_loss(x, y.argmax(dim=1)),
        lambda x, y: F.multi_margin_loss(x, y.argmax(dim=1)),
    ],
)
def test_no_false_alarm_on_torch_losses(loss):
    torch.manual_seed(0)
    tl.assert_gradients(loss, [torch.rand(5, 3, requires_grad=True), torch.rand(5, 3)])


def test_command_on_the_houses_and_a_table(command, write):
    outcome = command("gradcheck", "--json")
    assert (outcome.code, outcome.json["ok"]) == (0, True)
    for term, value in {"area": -126.7625, "(intercept)": -37.75}.items():
        sources = dict.fromkeys(["formula", "autograd", "numerical"], value)
        assert outcome.json["gradients"][term] == pytest.approx(sources)
    outcome = command("gradcheck", write("t,k,y\n1.7e9,a,1\n1.8e9,b,5\n2e9,a,2\n"), "--target", "y")
    assert outcome.code == 0
    assert all(word in outcome.out for word in ("k=b", "formula", "autograd", "numerical"))


def test_command_on_a_case_of_ones_own(command, write, monkeypatch, tmp_path):
    write(
        "import torch\nprint('loading')\n"
        "def right(): return torch.sin, [torch.ones(2, requires_grad=True)]\n"
        "def wrong(): return *right(), lambda x: [2 * x.cos()]\n"
        "def kinked(): return torch.abs, [torch.zeros(1, requires_grad=True)]\n"
        "def kernel(): return *right(), {'reference': lambda x: -x.sin()}\n"
        "def broken(): return 1 / 0\n",
        "own_cases.py",
    )
    monkeypatch.chdir(tmp_path)
    assert command("gradcheck", "own_cases:right", "--json").json["ok"]
    assert command("gradcheck", "own_cases:kinked").code == 1
    outcome = command("gradcheck", "own_cases:wrong", "--json")
    assert (outcome.code, outcome.json["findings"][0]["kind"]) == (1, "scale")
    findings = command("gradcheck", "own_cases:kernel", "--json").json["findings"]
    assert [(f["source"], f["kind"]) for f in findings] == [
        ("forward pass", "sign"),
        ("autograd", "sign"),
    ]
    assert "ZeroDivisionError" in command("gradcheck", "own_cases:broken").err
    assert "absent" in command("gradcheck", "own_cases:absent").err


@pytest.mark.parametrize("fn", [torch.sigmoid, lambda x: x.sigmoid().sum()])
def test_many_saturated_sigmoids(fn):
    tl.assert_gradients(fn, [torch.linspace(-70, 70, 300).requires_grad_()])


@pytest.mark.parametrize(
    ("fn", "point", "formula"),
    [
        (torch.floor, 2.3, torch.ones_like),
        (lambda x: 1e9 + x.sin(), 1.0, lambda x: 1.0005 * x.cos()),
        (lambda x: 1e3 + 1e-10 * x.sin(), 1.0, lambda x: -1e-10 * x.cos()),
        (torch.sigmoid, 28.0, lambda x: -0.25 / (x / 2).cosh() ** 2),
    ],
)
def test_a_faint_or_stepped_slope_never_lets_a_wrong_formula_pass(fn, point, formula):
    outcome = tl.check_gradients(fn, [torch.tensor([point], requires_grad=True)], formula).outcomes
    assert outcome["input 0"]["formula"] != "ok"
    assert outcome["input 0"]["autograd"] in ("ok", "inconclusive")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gap", [1e-5, 1e-6, 1e-7])
@pytest.mark.parametrize("label", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("others", [[], [0.4, 1e-7], [0.5] * 99], ids=len)
def test_cross_entropy_by_hand_beside_its_pole(others, label, gap, dtype):
    p = torch.tensor([1 - gap, *others], dtype=dtype, requires_grad=True)
    off = with_backward(torch.clone, lambda g, x: 1.0005 * g)

    def cross_entropy(p):
        return -(label * p.log() + (1 - label) * (1 - p).log()).mean()

    tl.assert_gradients(cross_entropy, [p])
    assert tl.check_gradients(lambda p: cross_entropy(off(p)), [p]).status == "wrong"


def test_a_backward_that_loses_the_sign_of_grad_output():
    fn = with_backward(lambda x: x.sin().sum(), lambda g, x: g.abs() * x.cos())
    assert tl.check_gradients(fn, [normal(3).requires_grad_()]).findings


def test_a_penalty_on_the_modules_own_parameters_is_checked():
    layer, batch = nn.Linear(2, 1), (torch.eye(2), torch.ones(2))
    assert tl.check_module(layer, lambda p, y: (p[:, 0] - y).norm() + layer.weight.norm(), batch).ok
    report = tl.check_module(layer, lambda p, y: p.sum() + layer.weight.detach().norm(), batch)
    assert [finding.name for finding in report.findings] == ["weight"]


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_backward_that_overwrites_grad_output(shape):
    x = [normal(*shape).requires_grad_()]
    wrong = tl.check_gradients(with_backward(torch.clone, lambda g, x: g.neg_()), x)
    assert [finding.kind for finding in wrong.findings] == ["sign"]
    assert "alters grad_output" in wrong.findings[0].cause
    right = tl.check_gradients(with_backward(lambda x: 3 * x, lambda g, x: g.mul_(3)), x)
    assert [finding.kind for finding in right.findings] == ["overwrite"]


def test_tensors_within_lists_and_dicts():
    a, b, c = (normal(3).requires_grad_() for _ in range(3))
    inputs = [a, {"pair": [2, b], "c": c}]
    report = tl.check_gradients(lambda a, d: a * d["pair"][1].detach() * d["c"], inputs)
    (finding,) = report.findings
    assert (finding.input, finding.name, finding.kind) == (1, "input 1['pair'][1]", "missing")

    def product(a, d):
        return a * d["pair"][1] * d["c"]

    tl.assert_gradients(product, inputs, lambda *_: [b * c, a * c, a * b])
    tl.assert_gradients(product, inputs, lambda *_: [b * c, {"c": a * b, "pair": [None, a * c]}])
    assert not tl.check_gradients(product, inputs, lambda *_: [b * c, a * b, a * c])
    tl.assert_gradients(torch.cat, [[a, b]], lambda _: [torch.ones(3), torch.ones(3)])
    with pytest.raises(tl.InputError, match=r"inputs\[1\] is a SimpleNamespace"):
        tl.check_gradients(lambda a, held: a * held.b, [a, SimpleNamespace(b=b)])


def test_no_nested_tensor_is_passed_over():
    a, b = (nn.Parameter(normal(3)) for _ in range(2))
    for holder in nn.ParameterList([b]), SimpleNamespace(inner=SimpleNamespace(b=b)):
        with pytest.raises(tl.InputError, match="out of the check's reach"):
            tl.check_gradients(lambda a, _: a, [a, holder])
    with pytest.raises(tl.InputError, match="1 gradients for 2"):
        tl.check_gradients(torch.cat, [[a, b]], lambda _: torch.ones(3))


def test_a_copy_keeps_the_alignment_of_its_input():
    for x in normal(4, 2)[1:], normal(4, 100)[:, 2:4]:
        tl.assert_gradients(lambda x: torch.view_as_complex(x).abs(), [x.requires_grad_()])


def raw(x):
    """What a kernel sees that takes the tensor to be contiguous."""
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


VIEWS = {
    "every other": lambda: normal(8)[::2],
    "float32 column": lambda: torch.randn(4, 1000)[:, 1],
    "block": lambda: normal(4, 5)[1:3, 1:4],
    "transposed": lambda: normal(2, 3).T,
    "expanded": lambda: normal(3).expand(2, 3),
    "windows": lambda: normal(5).unfold(0, 3, 1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_backward_that_ignores_the_strides_of_an_input(view):
    x = [view().detach().requires_grad_()]
    report = tl.check_gradients(with_backward(torch.sin, lambda g, x: g * raw(x).cos()), x)
    assert "ignore strides" in report.findings[0].cause
    tl.assert_gradients(with_backward(torch.sin, lambda g, x: g * x.cos()), x, torch.cos)


def test_a_backward_that_ignores_the_strides_of_grad_output():
    x = [normal(2, 3).requires_grad_()]
    report = tl.check_gradients(with_backward(torch.sin, lambda g, x: raw(g) * x.cos()), x)
    assert "grad_output is not contiguous" in report.findings[0].cause


@pytest.mark.parametrize("mistake", [None, "gives up", "crashes"])
def test_an_output_whose_gradient_is_wrong_only_when_the_other_is_unused(mistake):
    class SineAndCosine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(mistake is None)
            ctx.save_for_backward(x)
            return x.sin(), x.cos()

        @staticmethod
        def backward(ctx, by_sine, by_cosine):
            (x,) = ctx.saved_tensors
            if mistake == "gives up" and (by_sine is None or by_cosine is None):
                return None
            return by_sine * x.cos() - by_cosine * x.sin()

    report = tl.check_gradients(SineAndCosine.apply, [normal(3).requires_grad_()])
    assert report.status == ("wrong" if mistake else "ok")
    assert all("unused" in finding.cause for finding in report.findings)


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("wrong", range(4))
def test_one_line_through_every_element_hides_none_of_them(wrong, offset):
    x = torch.tensor([50.0, 0.3, -1.0, 4.0], requires_grad=True)
    shares = torch.tensor([1.0, 1.0, 1e-2, 1.0])
    off = with_backward(torch.clone, lambda g, x: changed_at(g, wrong, 1.0005))
    report = tl.check_gradients(lambda x: offset + shares * off(x).sin(), [x])
    assert report.status == "wrong"


def test_a_right_gradient_takes_a_few_calls_however_many_elements():
    for n in 10, 10_000:
        calls = []
        tl.assert_gradients(
            lambda x, calls=calls: calls.append(1) or x.exp(), normal(n).requires_grad_()
        )
        assert len(calls) < 60


@pytest.mark.parametrize("sign", [1, -1])
def test_a_backward_that_is_right_for_one_sign_of_grad_output(sign):
    fn = with_backward(torch.clone, lambda g, x: sign * g.abs())
    assert tl.check_gradients(fn, [normal(1).requires_grad_()]).status == "wrong"
