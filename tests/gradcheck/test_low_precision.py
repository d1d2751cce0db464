"""Code that casts to float32, insists on it, or is judged in its own type by a reference."""

import ctypes
import functools

import numpy as np
import pytest
import torch
from gradient_cases import with_backward
from kernel_cases import KERNELS, rms_norm
from torch import nn
from torch.nn import functional as F

import torch_linreg as tl

TYPES = [torch.float32, torch.float16, torch.bfloat16]
MISTAKES = [(name, mistake) for name, kernel in KERNELS.items() for mistake in kernel.mistakes]


def insisting(fn, dtype=torch.float32):
    def strict(*inputs):
        assert all(x.dtype == dtype for x in inputs), "wrong type"
        return fn(*inputs)

    return strict


def point(*shape, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_()]


def kinds(report):
    return {finding.kind for finding in report.findings}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["casts", "insists"])
@pytest.mark.parametrize("name", KERNELS)
def test_float32_code_gets_a_verdict_without_a_reference(name, how):
    kernel, wrap = KERNELS[name], insisting if how == "insists" else lambda fn: fn
    inputs = kernel.inputs(4, 8, torch.float32, seed=0)
    tl.assert_gradients(wrap(kernel.fused()), inputs)
    for mistake, kind in kernel.mistakes.items():
        report = tl.check_gradients(wrap(kernel.fused(mistake)), inputs)
        assert report.status == "wrong", mistake
        assert kind is None or kinds(report) == {kind}, report


@pytest.mark.parametrize("dtype", [*TYPES, torch.float64])
def test_a_cast_inside_costs_no_digits_even_with_a_weight_closed_over(dtype):
    x, weight = KERNELS["RMSNorm"].inputs(4, 8, dtype, seed=0)
    fused = KERNELS["RMSNorm"].fused()
    tl.assert_gradients(lambda x: fused(x, weight), [x])
    off = with_backward(torch.clone, lambda g, x: 1.00002 * g.float())
    (finding,) = tl.check_gradients(lambda x: fused(off(x), weight), [x]).findings
    assert finding.factor == pytest.approx(1.00002, abs=2e-6)


def in_numpy(x):
    return torch.from_numpy(np.sin(x.detach().numpy().astype(np.float32))).to(x.dtype)


def through_a_pointer(x):
    """As a compiled kernel reads and writes: in float32, whatever it is given."""
    x, y = x.contiguous(), torch.zeros_like(x)
    source, target = ((ctypes.c_float * x.numel()).from_address(t.data_ptr()) for t in (x, y))
    np.sin(np.ctypeslib.as_array(source), out=np.ctypeslib.as_array(target))
    return y


@pytest.mark.slow
@pytest.mark.parametrize("around", [lambda x, y: y, lambda x, y: 0.3 * x + y, lambda x, y: y.sum()])
@pytest.mark.parametrize("sine", [in_numpy, through_a_pointer])
@pytest.mark.parametrize("factor", [1, 1.02, 0])
def test_float32_that_torch_cannot_see(factor, sine, around):
    fn = with_backward(sine, lambda g, x: factor * g * x.cos())
    report = tl.check_gradients(lambda x: around(x, fn(x)), point(12))
    assert report.status == ("ok" if factor == 1 else "wrong"), report


def test_a_path_taken_only_in_float32_is_the_one_checked():
    fast = with_backward(torch.sin, lambda g, x: 2 * g * x.cos())
    report = tl.check_gradients(
        lambda x: fast(x) if x.dtype == torch.float32 else x.sin(), point(6)
    )
    assert report.findings[0].factor == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_kinks_and_level_inputs_raise_no_alarm_in_float32(seed):
    torch.manual_seed(seed)
    shapes = [(16, 6), (6, 64), (64,), (64, 2)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def network(x, first, bias, second):  # the bias is lost in the centring
        hidden = x @ first + bias
        return (hidden - hidden.mean(0)).relu() @ second

    tl.assert_gradients(insisting(network), inputs)


def test_float32_too_rough_to_judge_is_not_a_pass():
    fn = with_backward(lambda x: 1e4 + 1e-3 * x, lambda g, x: -1e-3 * g)
    assert "reference=" in tl.check_gradients(insisting(fn), point(3)).inconclusive[0]


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_code_that_insists_on_16_bits_is_sent_to_a_reference(dtype):
    report = tl.check_gradients(insisting(torch.sin, dtype), point(6, dtype=dtype))
    assert (report.status, "reference=" in str(report)) == ("inconclusive", True)


def test_an_error_of_the_users_own_is_raised_as_it_is():
    def broken(g, x):
        raise KeyError("mine")

    for dtype in *TYPES, torch.float64:
        with pytest.raises(KeyError, match="mine"):
            tl.check_gradients(with_backward(torch.sin, broken), point(3, dtype=dtype))


def slightly_wrong(g, x):
    return 1.00002 * g * x.cos()


@pytest.mark.parametrize("dtype", TYPES)
def test_a_slight_mistake_is_found_and_placed_whatever_the_inputs_type(dtype, device):
    first = with_backward(torch.exp, lambda g, x: g * x.exp())
    second = with_backward(torch.sin, slightly_wrong)
    x = point(5, dtype=dtype)[0].detach().to(device).requires_grad_()
    (finding,) = tl.check_gradients(lambda x: second(first(x)), [x]).findings
    assert finding.factor == pytest.approx(1.00002, abs=2e-6)
    assert finding.where == "the Function Custom"


@pytest.mark.parametrize("error", [KeyError, MemoryError, torch.OutOfMemoryError])
def test_a_failure_part_way_is_not_retried_in_a_type_that_hides_the_mistake(error):
    wide_calls = []

    def sine(x):
        if x.dtype == torch.float64:
            wide_calls.append(x)
            if len(wide_calls) > 4 or error is not KeyError:
                raise error("part way")
        return x.sin()

    with pytest.raises(error, match="part way"):
        tl.check_gradients(with_backward(sine, slightly_wrong), point(5))


def failing_in_float32(error):
    def backward(g, x):
        if x.dtype == torch.float32:
            raise error("no kernel for float32")
        return g * x.cos()

    return with_backward(torch.sin, backward)


def test_a_backward_that_fails_only_in_the_users_type_does_not_pass():
    with pytest.raises(TypeError, match="no kernel"):
        tl.check_gradients(failing_in_float32(TypeError), point(3))
    assert kinds(tl.check_gradients(failing_in_float32(NotImplementedError), point(3))) == {
        "missing"
    }


def test_a_backward_that_overwrites_only_in_the_users_type_does_not_pass():
    fn = with_backward(torch.sin, lambda g, x: g.float().mul_(x.cos()))
    assert kinds(tl.check_gradients(fn, point(3))) == {"overwrite"}


def test_a_backward_or_a_formula_alone_may_insist_on_float32():
    tl.assert_gradients(with_backward(torch.sin, insisting(lambda g, x: g * x.cos())), point(6))
    tl.assert_gradients(torch.sin, point(6), insisting(torch.cos))
    assert kinds(tl.check_gradients(torch.sin, point(6), insisting(torch.sin))) == {"mismatch"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", KERNELS)
def test_a_right_kernel_agrees_with_its_reference(name, dtype):
    kernel = KERNELS[name]
    for seed, (rows, columns) in enumerate([(2, 8), (8, 64), (256, 16)]):
        inputs = kernel.inputs(rows, columns, dtype, seed)
        for upcast in True, False:
            fused = insisting(kernel.fused(upcast=upcast), dtype)
            tl.assert_gradients(fused, inputs, reference=kernel.reference)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_a_reference_names_a_kernels_mistake(name, mistake, dtype):
    kernel = KERNELS[name]
    inputs, kind = kernel.inputs(8, 32, dtype, seed=0), kernel.mistakes[mistake]
    report = tl.check_gradients(kernel.fused(mistake), inputs, reference=kernel.reference)
    assert {(f.source, f.where) for f in report.findings} == {("autograd", "the Function Fused")}
    assert kind is None or kinds(report) == {kind}, report


def test_a_term_of_under_two_per_cent_is_seen_in_bfloat16(device):
    kernel = KERNELS["RMSNorm"]
    inputs = [x.detach().to(device).requires_grad_() for x in kernel.inputs(8, 4096, TYPES[2], 0)]
    tl.assert_gradients(kernel.fused(), inputs, reference=rms_norm)
    report = tl.check_gradients(kernel.fused("term left out"), inputs, reference=rms_norm)
    assert [finding.input for finding in report.findings] == [0]


@pytest.mark.parametrize(
    ("forward", "kind"),
    [
        (lambda x: 1.03 * x.sin(), "scale"),
        (lambda x: x.sin().index_fill(0, torch.tensor([63]), 0.5), "partial"),
        (lambda x: x.sin() * (x * 1e5) / (x * 1e5), "nonfinite"),
        (torch.zeros_like, "missing"),
    ],
)
def test_a_reference_judges_the_forward_pass(forward, kind):
    fn = with_backward(forward, lambda g, x: g * x.cos())
    report = tl.check_gradients(fn, point(64, dtype=torch.float16), reference=torch.sin)
    assert [(f.name, f.source, f.kind) for f in report.findings] == [
        ("output 0", "forward pass", kind)
    ]


def test_the_tolerance_follows_the_type():
    fn = with_backward(torch.sin, lambda g, x: (1.002 * g.float() * x.float().cos()).to(g.dtype))
    reports = (tl.check_gradients(fn, point(4096, dtype=t), reference=torch.sin) for t in TYPES)
    assert [report.status for report in reports] == ["wrong", "wrong", "ok"]


def test_a_reference_that_overflows_lets_no_mistake_pass():
    x, w = KERNELS["RMSNorm"].inputs(4, 32, torch.float16, seed=0)
    inputs = [(300 * x.detach()).requires_grad_(), w]
    tl.assert_gradients(KERNELS["RMSNorm"].fused(), inputs, reference=rms_norm)
    assert not tl.check_gradients(
        KERNELS["RMSNorm"].fused("weight left out"), inputs, reference=rms_norm
    )


def test_a_reference_may_depart_from_the_slope_on_purpose():
    straight_through = with_backward(torch.round, lambda g, x: g)
    assert tl.check_gradients(straight_through, point(9)).status == "wrong"
    tl.assert_gradients(
        straight_through, point(9), reference=lambda x: x + (x.round() - x).detach()
    )


def test_a_module_as_reference_and_a_formula_beside_it():
    layer, (x,) = nn.Linear(3, 2).bfloat16(), point(5, 3, dtype=torch.bfloat16)
    report = tl.check_gradients(
        lambda x: x @ layer.weight.T + layer.bias,
        [x],
        lambda x: 2 * layer.weight.sum(0).expand(5, 3),
        reference=layer,
    )
    assert report.outcomes["input 0"] == {"autograd": "ok", "formula": "scale"}
    assert layer.weight.dtype == torch.bfloat16


def test_a_reference_with_other_outputs_is_refused():
    with pytest.raises(tl.InputError, match=r"shapes \[\(3,\)\], and the reference \[\(\)\]"):
        tl.check_gradients(torch.sin, point(3), reference=torch.sum)


def last_maximum(g, x):
    """Ties go to the last, where torch's `amax` shares them."""
    last = x.shape[1] - 1 - x.flip(1).argmax(1, keepdim=True)
    return torch.zeros_like(x).scatter(1, last, g[:, None])


KINKED = {
    "relu6": (F.relu6, lambda g, x: g * ((x > 0) & (x < 6))),
    "other slopes at the kinks": (F.relu6, lambda g, x: g * ((x >= 0) & (x <= 6))),
    "clamp": (lambda x: x.clamp(0, 6), lambda g, x: g * ((x > 0) & (x < 6))),
    "row maximum": (lambda x: x.amax(1), last_maximum),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("plain", "backward"), KINKED.values(), ids=KINKED)
def test_kinks_and_ties_neither_raise_an_alarm_nor_hide_a_mistake(plain, backward, dtype):
    x = 3 * point(64, 256, dtype=dtype)[0].detach()
    x[0, :3], x[1, :2] = torch.tensor([6, 0, 6]), 20
    tl.assert_gradients(with_backward(plain, backward), [x.requires_grad_()], reference=plain)
    rows_lost = with_backward(plain, lambda g, x: backward(g, x) * (torch.arange(64) < 60)[:, None])
    (finding,) = tl.check_gradients(rows_lost, [x], reference=plain).findings
    assert finding.kind == "partial"
    assert all(e.index[0] >= 60 and e.claimed == 0 != e.true for e in finding.elements)
    assert kinds(
        tl.check_gradients(
            with_backward(plain, lambda g, x: backward(g, x).abs()), [x], reference=plain
        )
    ) != {"sign"}


@pytest.mark.parametrize("seed", range(3))
def test_a_relu_that_rounding_decides_after_a_product(seed):
    def backward(g, x, w):
        g = g.float() * (x.float() @ w.float() > 0)
        return (g @ w.float().T).bfloat16()

    x, w = KERNELS["linear"].inputs(128, 64, torch.bfloat16, seed)
    fused = with_backward(lambda x, w: (x.float() @ w.float()).relu().bfloat16(), backward)
    tl.assert_gradients(fused, [x, w.detach()], reference=lambda x, w: (x @ w).relu())


def test_a_kernel_that_loses_digits_is_told_so():
    report = tl.check_gradients(lambda x: x.half().sin().float(), point(64), reference=torch.sin)
    assert ["narrower type" in finding.cause for finding in report.findings] == [True, True]


def test_a_small_gradient_that_is_missing_beside_a_large_one():
    fused = with_backward(lambda x, s: x + 1e-3 * s, lambda g, x, s: g)
    inputs = 2 * point(8, dtype=torch.bfloat16)
    report = tl.check_gradients(fused, inputs, reference=lambda x, s: x + 1e-3 * s)
    assert [(finding.input, finding.kind) for finding in report.findings] == [(1, "missing")]


def test_a_reference_that_is_random_or_has_no_gradient_judges_nothing():
    wrong = with_backward(torch.sin, lambda g, x: g)
    report = tl.check_gradients(wrong, point(9), reference=lambda x: F.dropout(x.sin()))
    assert (report.status, "reference that is random" in str(report)) == ("inconclusive", True)
    with pytest.raises(tl.InputError, match="reference has no gradient"):
        tl.check_gradients(torch.sin, point(9), reference=torch.no_grad()(torch.sin))


def test_what_a_reference_caches_has_the_users_type():
    table = functools.cache(lambda: torch.eye(3))
    tl.assert_gradients(torch.clone, point(3), reference=lambda x: table() @ x)
    assert table().dtype == torch.float32
