"""Second derivatives, forward mode, and a backward that writes to what it is given."""

import pytest
import torch
from gradient_cases import normal, with_backward
from torch.autograd.function import once_differentiable

import torch_linreg as tl


def exponential(backward="right", jvp=None):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.inner = x.exp()
            ctx.save_for_backward(y := x.exp())
            ctx.save_for_forward(y)
            return y

    def right(ctx, g):
        return g * ctx.saved_tensors[0]

    Exp.backward = staticmethod(
        {
            "right": right,
            "once": once_differentiable(right),
            "inner": lambda ctx, g: g * ctx.inner,
            "detached": lambda ctx, g: torch.from_numpy(right(ctx, g).detach().numpy()),
            "numpy": lambda ctx, g: torch.from_numpy(right(ctx, g).numpy()),
        }[backward]
    )
    if jvp:
        Exp.jvp = staticmethod(lambda ctx, tangent: jvp(tangent, ctx.saved_tensors[0]))
    return Exp.apply


@pytest.fixture(params=[torch.float32, torch.float64])
def x(request):
    torch.manual_seed(0)
    return [torch.randn(2, 3, dtype=request.param, requires_grad=True)]


@pytest.mark.parametrize("reference", [None, torch.exp])
@pytest.mark.parametrize("backward", ["once", "inner", "detached", "numpy"])
def test_a_backward_that_is_not_itself_differentiable(backward, reference, x):
    tl.assert_gradients(exponential(), x, order=2, reference=reference)
    tl.assert_gradients(exponential(backward), x, reference=reference)
    first = tl.check_gradients(exponential(backward), x, order=2, reference=reference).findings[0]
    assert (first.kind, first.source, first.input) == ("undifferentiable", "second order", 0)
    assert first.where == "the Function Exp"


def test_such_a_backward_within_a_larger_function(x):
    report = tl.check_gradients(lambda x: x * exponential("once")(x.sin()), x, order=2)
    assert report.outcomes["input 0"]["autograd"] == "ok"
    assert "not itself differentiable" in report.findings[0].cause


def test_a_wrong_second_derivative(x):
    slope = with_backward(torch.cos, lambda g, x: g * x.sin())
    report = tl.check_gradients(with_backward(torch.sin, lambda g, x: g * slope(x)), x, order=2)
    assert report.outcomes == {
        "input 0": {"autograd": "ok", "second order": "sign"},
        "grad_output": {"second order": "ok"},
    }


def test_several_nested_inputs_and_outputs_to_second_order(device):
    a, b, z = (t.to(device).requires_grad_() for t in (normal(3), normal(3), 1j + normal(3)))

    def fn(k, pair, z):
        return {"product": k * pair[0] * pair[1].sin(), "wave": (z * pair[0]).exp()}

    tl.assert_gradients(fn, [2, (a, b), z], order=2, forward=True)


def test_a_function_that_differentiates_inside(x):
    def penalty(x):
        return torch.autograd.grad(x.float().sin().sum(), x, create_graph=True)[0].square()

    tl.assert_gradients(penalty, x)


@pytest.mark.parametrize("reference", [None, torch.exp])
@pytest.mark.parametrize(
    ("jvp", "kind"),
    [
        (lambda t, y: t * y, None),
        (lambda t, y: 2 * t * y, "scale"),
        (lambda t, y: -t * y, "sign"),
        (lambda t, y: t.clone(), "mismatch"),
        (lambda t, y: y.clone(), "mismatch"),
        (lambda t, y: (t * y).sum(), "mismatch"),
        (lambda t, y: t * y / 0, "nonfinite"),
        (None, "missing"),
    ],
)
def test_a_jvp_is_judged_apart_from_the_backward(jvp, kind, reference, x):
    report = tl.check_gradients(exponential(jvp=jvp), x, forward=True, reference=reference)
    assert report.outcomes["input 0"] == {"autograd": "ok", "jvp": kind or "ok"}
    assert all(finding.where == "the Function Exp" for finding in report.findings)


def test_a_jvp_wrong_in_one_of_many_elements():
    off = 1 + 0.01 * (torch.arange(1000) == 617)
    fn = exponential(jvp=lambda t, y: t * y * off)
    (finding,) = tl.check_gradients(fn, [normal(1000).requires_grad_()], forward=True).findings
    assert (finding.kind, finding.elements[0].index) == ("partial", (617,))


def test_a_third_order_is_refused(x):
    with pytest.raises(tl.InputError, match="Use 1, or 2"):
        tl.check_gradients(torch.sin, x, order=3)


def by_pointer(tensor, values):
    tensor.detach().numpy()[...] = values.detach().numpy()
    return tensor.clone()


@pytest.mark.parametrize("around", [lambda y, x: y, lambda y, x: (y + x * x).sum()])
@pytest.mark.parametrize(
    ("backward", "what"),
    [
        (lambda g, x: g * x.cos_(), "a saved tensor"),
        (lambda g, x: g * by_pointer(x, x.cos()), "a saved tensor"),
        (lambda g, x: g.mul_(x.cos()), "grad_output"),
        (lambda g, x: by_pointer(g, g * x.cos()), "grad_output"),
    ],
)
def test_a_backward_that_alters_what_it_is_given(backward, what, around, x):
    fn, before = with_backward(torch.sin, backward), x[0].clone()
    report = tl.check_gradients(lambda x: (x * x).sum() + around(fn(x), x), x)
    assert f"The backward of Custom alters {what}" in report.findings[0].cause
    assert torch.equal(x[0], before)


def test_a_closed_over_tensor_that_backward_alters_is_put_back(x):
    weight = torch.full((3,), 2.0, dtype=x[0].dtype)
    fn = with_backward(torch.mul, lambda g, x, w: g * w.mul_(2) / 2)
    assert tl.check_gradients(lambda x: fn(x, weight), x).findings[0].kind == "overwrite"
    assert weight.tolist() == [2, 2, 2]


def test_a_backward_may_write_to_its_own_copies_and_return_grad_output(x):
    tl.assert_gradients(with_backward(torch.sin, lambda g, x: x.cos().mul_(g)), x)
    tl.assert_gradients(with_backward(torch.clone, lambda g, x: g), x)
