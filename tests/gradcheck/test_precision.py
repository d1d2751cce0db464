"""TF32, which cuDNN uses by default and users turn on for products."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from gradient_cases import with_backward
from torch import backends, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torch_linreg as tl

aten = torch.ops.aten
HAS_A_GPU = torch.cuda.is_available()  # asked before any is pretended
NEWER = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
NEWER += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
OLDER = [
    lambda: backends.cudnn.allow_tf32,
    lambda: backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
]


class PretendTF32(TorchDispatchMode):
    """Keeps ten bits of a product's factors where torch's settings allow it, as a GPU does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        convolves = func in (aten.convolution.default, aten.convolution_backward.default)
        if convolves and backends.cudnn.conv.fp32_precision == "tf32":
            args = map(ten_bits, args)
        if func is aten.mm.default and backends.cuda.matmul.fp32_precision == "tf32":
            args = map(ten_bits, args)
        return func(*args, **kwargs or {})


def ten_bits(x):
    if not isinstance(x, torch.Tensor) or x.dtype != torch.float32:
        return x
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


@pytest.fixture(autouse=True)
def default_settings():
    torch.manual_seed(0)
    yield
    backends.fp32_precision = backends.cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    for operation in NEWER:
        operation.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


@pytest.fixture
def tf32():
    with nullcontext() if HAS_A_GPU else PretendTF32():
        yield


def settings():
    found = [backends.fp32_precision, *(operation.fp32_precision for operation in NEWER)]
    for read in OLDER:
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


def on_the_gpu(*shape):
    return torch.randn(shape).to("cuda")


def float32_only(fn):
    def strict(*inputs):
        assert inputs[0].dtype == torch.float32
        return fn(*inputs)

    return strict


def convolution(factor, wrap=lambda fn: fn):
    def backward(g, x, weight):
        return factor * F.conv_transpose2d(g, weight)

    return with_backward(wrap(F.conv2d), backward)


def unfolded(x, weight):
    return (weight.flatten(1) @ F.unfold(x, 3)).unflatten(2, (6, 6))


@pytest.fixture
def images():
    """They have enough channels for cuDNN to choose its TF32 kernels."""
    return [on_the_gpu(4, 32, 8, 8).requires_grad_(), on_the_gpu(32, 32, 3, 3)]


@pytest.mark.cuda
@pytest.mark.usefixtures("tf32")
class TestOnAGpu:
    def test_a_convolution_that_insists_on_float32(self, images):
        tl.assert_gradients(float32_only(F.conv2d), images)
        tl.assert_gradients(convolution(1, float32_only), images)
        assert tl.check_gradients(convolution(1.02, float32_only), images).status == "wrong"

    def test_a_custom_convolution_is_checked_in_float64(self, images):
        tl.assert_gradients(convolution(1), images)
        (finding,) = tl.check_gradients(convolution(1.00002), images).findings
        assert finding.factor == pytest.approx(1.00002, abs=2e-6)

    @pytest.mark.parametrize("reference", [F.conv2d, unfolded])
    def test_a_convolution_against_a_reference(self, reference, images):
        tl.assert_gradients(convolution(1), images, reference=reference)
        report = tl.check_gradients(convolution(1.0002), images, reference=reference)
        assert [finding.kind for finding in report.findings] == ["scale"]

    def test_a_convolutional_network(self, images):
        network = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Conv2d(32, 1, 6), nn.Flatten())
        assert tl.check_module(network.to("cuda"), tl.cost, (images[0], on_the_gpu(4))).ok

    @pytest.mark.parametrize("interface", ["older", "newer"])
    def test_a_product_where_the_user_allows_tf32(self, interface):
        if interface == "older":
            backends.cuda.matmul.allow_tf32 = True
        else:
            backends.cuda.matmul.fp32_precision = "tf32"
        inputs = [on_the_gpu(64, 64).requires_grad_(), on_the_gpu(64, 64)]
        tl.assert_gradients(float32_only(torch.mm), inputs)
        tl.assert_gradients(torch.mm, inputs, reference=lambda a, b: (a[..., None] * b).sum(1))


CHOICES = {
    "default": lambda: None,
    "older matmul": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "older cuDNN": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "newer matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer RNN": lambda: setattr(backends.cudnn.rnn, "fp32_precision", "ieee"),
    "newer, on the host": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "newer, for all": lambda: setattr(backends, "fp32_precision", "tf32"),
}


@pytest.mark.cuda
@pytest.mark.parametrize("second", CHOICES)
@pytest.mark.parametrize("first", CHOICES)
def test_any_mix_of_settings_is_off_during_a_check_and_back_after_it(first, second):
    CHOICES[first]()
    CHOICES[second]()
    before = settings()
    during = []

    def fn(x):
        during.append(settings())
        raise KeyError

    with pytest.raises(KeyError):
        tl.check_gradients(fn, [on_the_gpu(1).requires_grad_()])
    assert set(during[0][1:7]) <= {"ieee", "none"}
    assert during[0][7:] == [False, False, "highest"]
    assert settings() == before


@pytest.mark.cuda
def test_a_function_may_use_cudnns_own_context():
    def fn(x):
        with backends.cudnn.flags(enabled=False):
            return x.sin()

    before = settings()
    tl.assert_gradients(fn, [on_the_gpu(2).requires_grad_()])
    assert settings() == before


def test_a_setting_that_was_inherited_still_is():
    backends.fp32_precision = "tf32"
    tl.assert_gradients(torch.sin, [torch.ones(1, requires_grad=True)])
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == backends.mkldnn.conv.fp32_precision == "ieee"


@pytest.mark.slow
def test_settings_that_torchs_test_tools_have_frozen():
    program = """
import torch, torch_linreg as tl
from second_device import pretend
torch.backends.disable_global_flags()
with pretend():
    tl.assert_gradients(torch.sin, [torch.ones(1, requires_grad=True)])
assert torch.backends.flags_frozen() and torch.backends.cudnn.allow_tf32
"""
    tests = Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tests, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
