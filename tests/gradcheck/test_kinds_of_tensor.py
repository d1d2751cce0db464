"""Complex, sparse, empty and masked inputs and outputs, and what is constant by design."""

import math

import numpy as np
import pytest
import torch
from gradient_cases import normal, with_backward
from torch import nn
from torch.nn import functional as F

import torch_linreg as tl

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
doubling = with_backward(torch.clone, lambda g, x: 2 * g)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kinds(*case, **options):
    return [finding.kind for finding in tl.check_gradients(*case, **options).findings]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize(
    "fn",
    [torch.exp, torch.abs, torch.conj, torch.angle, torch.fft.fft, torch.linalg.pinv, torch.imag],
)
def test_complex_functions(fn, dtype, device):
    z = torch.randn(3, 3, dtype=dtype).to(device).requires_grad_()
    tl.assert_gradients(fn, [z])
    assert kinds(lambda z: fn(doubling(z)), [z]) == ["scale"]


SQUARE = with_backward(torch.square, lambda g, z: g * 2 * z)


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (SQUARE, torch.complex128),
        (lambda z: SQUARE(z.sin() * (1 + 2j)).abs(), torch.complex64),
        (with_backward(torch.square, lambda g, z: (g * 2 * z).conj()), torch.complex128),
        (with_backward(torch.abs, lambda g, z: g * z.conj() / z.abs()), torch.complex128),
        (
            with_backward(lambda x: (1j * x).exp(), lambda g, x: (g * 1j * (1j * x).exp()).real),
            None,
        ),
    ],
)
def test_a_missing_conjugate_is_named(fn, dtype):
    (finding,) = tl.check_gradients(fn, [torch.randn(5, dtype=dtype, requires_grad=True)]).findings
    assert (finding.kind, "conjugate" in finding.cause) == ("conjugate", True)


def test_a_complex_formula_and_a_complex_reference():
    z = [torch.randn(4, dtype=torch.complex64, requires_grad=True)]
    tl.assert_gradients(torch.square, z, lambda z: 2 * z.detach().numpy().conj())
    assert kinds(torch.square, z, lambda z: 2 * z) == ["conjugate"]
    assert kinds(SQUARE, z, reference=torch.square) == ["conjugate"]


@pytest.mark.parametrize(
    "sparse",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda x: x.to_sparse_bsr((2, 2)),
        lambda x: x.to_sparse(1),
    ],
)
def test_a_sparse_input_is_checked_where_it_stores_a_number(sparse):
    matrix, dense = sparse(torch.randn(4, 4).tril()).requires_grad_(), torch.randn(4, 2)
    tl.assert_gradients(lambda a: a.to_dense().sin() @ dense, [matrix])
    assert kinds(lambda a: doubling(a.to_dense()) @ dense, [matrix]) == ["scale"]

    def formula(a):
        return a.to_dense().cos().index_put((torch.tensor(3), torch.tensor(1)), torch.tensor(9.0))

    (finding,) = tl.check_gradients(lambda a: a.to_dense().sin(), [matrix], formula).findings
    assert [element.index for element in finding.elements] == [(3, 1)]


def test_a_large_sparse_matrix_with_repeated_places_stays_sparse():
    places, n = torch.tensor([[0, 5, 5, 99_999], [7, 3, 3, 1]]), 100_000
    with torch.sparse.check_sparse_tensor_invariants():
        matrix = torch.sparse_coo_tensor(places, torch.randn(4), (n, n))
    dense = torch.randn(n, 1, requires_grad=True)
    tl.assert_gradients(torch.sparse.mm, [matrix, dense])
    tl.assert_gradients(lambda a: torch.sparse.sum(a * a), [matrix.requires_grad_()])


def test_sparse_outputs_and_gradients():
    tl.assert_gradients(lambda x: x.to_sparse() * 2, [normal(2, 3).requires_grad_()])
    layer, batch = nn.Embedding(5, 2, sparse=True), (torch.tensor([1, 3, 1]), None)
    assert tl.check_module(layer, lambda output, _: output.sin().sum(), batch).ok


def test_empty_inputs_and_outputs():
    x, none = normal(3).requires_grad_(), normal(0, 3).requires_grad_()
    for options in {}, {"order": 2, "forward": True}, {"reference": torch.matmul}:
        tl.assert_gradients(torch.matmul, [none, x], **options)
    tl.assert_gradients(lambda x: (x[:0], x.sin()), [x])
    leaking = with_backward(lambda x: x[:0].clone(), lambda g, x: torch.ones_like(x))
    assert tl.check_gradients(leaking, [x]).status == "wrong"


@pytest.mark.parametrize("filler", [-math.inf, math.inf, -1e9, torch.finfo(torch.float32).min])
def test_masked_outputs(filler):
    x, future = torch.randn(4, 4, requires_grad=True), torch.ones(4, 4).triu(1).bool()

    def masked(x):
        return x.sin().masked_fill(future, filler)

    for options in {}, {"order": 2, "forward": True}, {"reference": masked}:
        tl.assert_gradients(masked, [x], **options)
        assert set(kinds(lambda x: masked(doubling(x)), [x], **options)) >= {"scale"}
    tl.assert_gradients(lambda x: x + torch.zeros(4, 4).masked_fill(future, filler), [x])


def test_a_mask_under_log_softmax_and_the_nan_that_it_can_cause():
    x, mask = normal(2, 3).requires_grad_(), torch.tensor([0, -math.inf, 0])
    tl.assert_gradients(lambda x: (x + mask).log_softmax(1), [x])
    assert kinds(lambda x: (x.exp() * mask.exp()).log(), [x]) == ["nonfinite"]


def test_an_overflow_or_a_pole_is_not_taken_for_a_mask():
    for fn, point in (torch.exp, [1.0, 1e3]), (torch.log, [1.0, 0.0]):
        report = tl.check_gradients(fn, [torch.tensor(point, requires_grad=True)])
        assert report.status == "inconclusive"


@pytest.mark.parametrize("factor", [1, 2])
def test_an_output_marked_non_differentiable_is_left_out(factor):
    class WithItsNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_non_differentiable(norm := x.norm())
            return 3 * x, norm

        @staticmethod
        def backward(ctx, g, _):
            return 3 * factor * g

    def rescaled(x):
        y, norm = WithItsNorm.apply(x)
        return {"y": y, "square": norm.square()}

    x, expected = [torch.randn(4, requires_grad=True)], ["scale"] * (factor - 1)
    assert kinds(WithItsNorm.apply, x, order=2) == kinds(rescaled, x) == expected
    assert kinds(WithItsNorm.apply, x, reference=lambda x: (3 * x, x.norm())) == expected


def test_an_output_that_is_merely_cut_off_is_not():
    x = [normal(4).requires_grad_()]
    for cut in torch.Tensor.detach, torch.no_grad()(torch.clone), lambda x: x[0].item():
        assert tl.check_gradients(lambda x, cut=cut: (x.sin(), cut(x)), x).status == "wrong"


STAIRS = {
    **{f"{n} decimals": lambda x, n=n: torch.round(x, decimals=n) for n in (1, 3, 5, 7, 9)},
    "floor": lambda x: (x * 4096).floor() / 4096,
    "whole numbers": lambda x: (x * 999).long() / 999,
    "division": lambda x: x.div(7.3e-4, rounding_mode="trunc"),
    "in place": lambda x: x.mul(777).ceil_(),
    "on a slope": lambda x: x.sin() + torch.round(x, decimals=4),
    "sawtooth": lambda x: x % 7.3e-4,
    "in NumPy": with_backward(lambda x: torch.tensor(np.round(x.tolist(), 3)), lambda g, x: 0 * g),
}


@pytest.mark.parametrize("stairs", STAIRS.values(), ids=STAIRS)
def test_fine_stairs_have_no_slope(stairs):
    for x in torch.tensor([1.2341], dtype=torch.float64), normal(1), normal(20), 100 * normal(3):
        tl.assert_gradients(stairs, [x.requires_grad_()])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"scale_grad_by_freq": True}, {"sparse": True}, {"max_norm": 0.8}]
)
@pytest.mark.parametrize("padding", [0, -2])
def test_an_embeddings_padding_is_constant(padding, options, device):
    layer = nn.Embedding(5, 3, padding, **options).to(device)
    batch = torch.tensor([[0, 3, 1, 1], [3, 0, 2, 1]]), None
    assert tl.check_module(layer, lambda output, _: output.exp().sum(), batch).ok
    assert not tl.check_module(layer, lambda output, _: doubling(output).exp().sum(), batch).ok


def test_the_padding_row_still_counts_where_it_is_used_otherwise():
    weight, tokens = normal(4, 3).requires_grad_(), torch.tensor([0, 2, 0])
    tl.assert_gradients(lambda w: F.embedding(tokens, w, padding_idx=0) @ w.T, [weight], order=2)
    assert kinds(lambda w: F.embedding(tokens, w, padding_idx=0) + w[0].detach(), [weight])


@pytest.mark.parametrize("seed", range(25))
def test_lstsq_is_not_random(seed):
    torch.manual_seed(seed)
    inputs = [normal(6, 3).requires_grad_(), normal(6, 2).requires_grad_()]
    tl.assert_gradients(lambda a, b: torch.linalg.lstsq(a, b).solution, inputs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_in_any_order_are_not_random(dtype, rng):
    def total(x):
        return torch.tensor(rng.permutation(x.detach().numpy().astype(dtype) ** 2).cumsum()[-1])

    x = [torch.randn(300, requires_grad=True)]
    for options in {}, {"reference": lambda x: x @ x}:
        tl.assert_gradients(with_backward(total, lambda g, x: 2 * g * x), x, **options)
        assert kinds(with_backward(total, lambda g, x: g * x), x, **options) == ["scale"]
