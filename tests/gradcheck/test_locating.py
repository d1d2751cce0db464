"""Naming the module or Function at fault."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gradient_cases import with_backward
from torch import nn

import torch_linreg as tl


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g / 2


class Layer(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def network(*middle):
    torch.manual_seed(0)
    harmless = Layer(lambda x: (x - x.max().detach()).softmax(-1))
    block = Residual(nn.Linear(3, 3), *middle, nn.Linear(3, 3), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Linear(2, 3), block, harmless, nn.Linear(3, 1))


def checked(module, cost=tl.cost):
    return tl.check_module(module, cost, (torch.randn(5, 2), torch.randn(5)))


def hooked():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, given, __: (3 * given[0],))
    return layer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "where"),
    [
        (lambda: Layer(Halving.apply), "the Function Halving in the module 1.1 (Layer)"),
        (lambda: Layer(torch.Tensor.detach), "the module 1.1 (Layer)"),
        (lambda: Layer(lambda x: x * x.detach()), "the module 1.1 (Layer)"),
        (lambda: Layer(lambda x: torch.where(x > 0, x.sqrt(), x)), "the module 1.1 (Layer)"),
        (lambda: nn.Sequential(nn.Tanh(), hooked()), "the module 1.1.1 (Tanh)"),
    ],
)
def test_the_innermost_call_at_fault_is_named(make, where, device):
    report = checked(network(make()).to(device))
    assert [f.name for f in report.findings] == ["0.weight", "0.bias", "1.0.weight", "1.0.bias"]
    assert {finding.where for finding in report.findings} == {where}
    assert f"The fault is in {where}." in str(report)


def test_a_mistake_blurred_by_a_skip_connection_is_named_at_its_source():
    finding = checked(network(Layer(Halving.apply))).findings[0]
    assert (finding.kind, "0.5 times the true gradient" in finding.cause) == ("mismatch", True)


def test_of_two_faults_the_first_on_the_way_back_is_named():
    report = checked(network(Layer(lambda x: x * x.detach()), Layer(Halving.apply)))
    assert report.findings[0].where == "the Function Halving in the module 1.2 (Layer)"


def test_each_branch_is_blamed_on_its_own_fault():
    left, right = Layer(Halving.apply), Layer(torch.Tensor.detach)
    both, x = nn.ModuleDict({"left": left, "right": right}), torch.randn(3, requires_grad=True)
    report = tl.check_gradients(lambda a, b: both["left"](a) * both["right"](b), [x, x])
    assert [finding.where[-12:] for finding in report.findings] == ["left (Layer)", "ight (Layer)"]


def test_a_nan_made_in_one_module_from_a_zero_made_in_another():
    masking = Layer(lambda x: x.square() * torch.tensor([1.0, 0.0, 1.0]))
    finding = checked(network(masking, Layer(torch.sqrt))).findings[0]
    assert (finding.kind, finding.where) == ("nonfinite", "the module 1.2 (Layer)")


def test_a_gradient_that_is_infinite_for_good_reason_is_traced_too():
    model = nn.Sequential(nn.Identity(), Layer(torch.sqrt), nn.Tanh())
    report = tl.check_gradients(model, [torch.zeros(2, requires_grad=True)])
    assert "stops being finite in the module 1 (Layer)" in report.inconclusive[0]


def test_a_fault_in_the_cost_is_not_blamed_on_a_layer():
    by_function = checked(network(), lambda p, y: Halving.apply(tl.cost(p, y)))
    by_detach = checked(network(), lambda p, y: (p * p.detach()).sum())
    assert {finding.where for finding in by_function.findings} == {"the Function Halving"}
    assert {finding.where for finding in by_detach.findings} == {None}


@pytest.mark.slow
def test_a_custom_operator_is_named():
    @torch.library.custom_op("checked::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.float().sin().to(x.dtype)

    for factor in 1, 2:
        sine.register_autograd(
            lambda ctx, g, factor=factor: factor * g * ctx.saved_tensors[0].cos(),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
        report = checked(network(Layer(sine)))
        assert report.status == ("ok" if factor == 1 else "wrong"), report
    assert "checked_sine" in report.findings[0].where


def test_the_search_leaves_no_hook_behind():
    model = network(Layer(Halving.apply))
    assert checked(model).findings
    assert Halving.forward is vars(Halving)["forward"].__func__
    assert not any(layer._forward_pre_hooks or layer._forward_hooks for layer in model.modules())


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.size = Layer(lambda x: x.detach().abs().mean())

    def forward(self, x):
        self.last = self.size(x)
        return x


def test_a_detach_that_has_no_effect_is_not_blamed():
    shifted = Layer(lambda x: x - x.max().detach())
    report = checked(network(Layer(Halving.apply), Logging(), shifted, nn.Softmax(-1)))
    assert report.findings[0].where == "the Function Halving in the module 1.1 (Layer)"


def test_a_function_made_during_the_call_is_named():
    report = checked(network(Layer(lambda x: with_backward(torch.sin, torch.mul)(x))))
    assert report.findings[0].where == "the Function Custom in the module 1.1 (Layer)"


class Scaling(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, by=3.0):
        return by * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g, None


class Inheriting(Halving):
    pass


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return g.clone()


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (Scaling.apply, "Scaling"),
        (lambda x: Scaling.apply(x, 2.0), "Scaling"),
        (torch.vmap(Scaling.apply), "VmappedScaling"),
        (Inheriting.apply, "Inheriting"),
        (lambda x: InPlace.apply(x.sin()), "InPlace"),
        (lambda x: with_backward(torch.sin, lambda g, x: g * x.cos())(Halving.apply(x)), "Halving"),
        (with_backward(Halving.apply, lambda g, x: 3 * g), "Custom"),
        (lambda x: Halving.forward(Scaling.apply(x)), "Scaling"),
    ],
)
def test_a_function_is_named_however_it_is_applied(fn, name):
    report = tl.check_gradients(fn, [torch.randn(2, 3, requires_grad=True)])
    assert [finding.where for finding in report.findings] == [f"the Function {name}"]


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*should not be instantiated")
def test_a_function_within_compiled_code_is_named():
    graphs = []
    fn = torch.compile(lambda x: 2 * Halving.apply(x), backend=lambda g, _: graphs.append(g) or g)
    report = tl.check_gradients(fn, [torch.randn(3, requires_grad=True)], reference=lambda x: 2 * x)
    assert report.findings[0].where == "the Function Halving"
    assert len(graphs) == 1


def test_a_function_that_another_thread_applies_is_not_blamed():
    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(Halving.apply, x).result()
        return x * x.detach()

    (finding,) = tl.check_gradients(fn, [torch.randn(3, requires_grad=True)]).findings
    assert finding.where is None


def test_a_kernel_that_takes_only_16_bits_is_named_when_all_else_passes():
    def strict(x):
        assert x.dtype == torch.bfloat16
        return x.sin()

    first, x = nn.Linear(8, 8).bfloat16(), torch.randn(4, 8).bfloat16().requires_grad_()
    fused = nn.Sequential(first, Layer(with_backward(strict, lambda g, x: g)), nn.Tanh())
    report = tl.check_gradients(fused, [x], reference=lambda x: first(x).sin().tanh())
    assert report.findings[0].where == "the Function Custom in the module 1 (Layer)"


@pytest.mark.slow
def test_a_gradient_that_is_nan_only_in_the_models_own_type(device):
    softplus = Layer(lambda x: torch.where(x > 20, x, x.exp().log1p()))
    model = network(Layer(lambda x: x + torch.tensor([0, 0, 100.0], device=x.device)), softplus)
    report = checked(model.to(device))
    assert {(f.kind, f.where) for f in report.findings} == {("nonfinite", "the module 1.2 (Layer)")}
    assert report.outcomes["3.bias"] == {"autograd": "ok"}
    batch = torch.randn(5, 2).double(), torch.randn(5).double()
    assert tl.check_module(model.double(), tl.cost, batch).ok


def test_an_output_too_large_for_its_type_is_no_fault_of_the_gradient():
    tl.assert_gradients(torch.exp, [torch.tensor([100.0], requires_grad=True)])
