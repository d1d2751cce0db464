"""The derivatives of `solve`, against numerical differences and the ridge's closed form."""

import numpy as np
import pytest
import torch
from batches import COSTS, data
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import jacobian
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_linreg as tl

# torch's forward mode loads some of its rules with torch.jit.script, which it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script.* is deprecated")


def line(X, y, weights=None, l2=0.0, **settings):
    found = tl.solve(X, y, weights=weights, l2=l2, **settings)
    return torch.cat([found.coef, found.intercept[..., None]], dim=-1)


def closed_form(X, y, weights, l2):
    A = F.pad(X, (0, 1), value=1.0)
    weighted = A.mT * (weights / weights.sum(dim=-1, keepdim=True))[..., None, :]
    H = weighted @ A + F.pad(l2.expand(X.shape[-1]), (0, 1)).diag()
    return (torch.linalg.inv(H) @ weighted @ y[..., None])[..., 0]


def inputs(name, problems, rows, columns, device="cpu"):
    X, y, weights = data(name, problems, rows, columns)
    if name in ("logistic", "poisson"):
        y = 0.8 * y + 0.1  # so that a difference stays in the domain
    l2 = torch.linspace(0.1, 0.3, columns, dtype=torch.float64)
    given = (each.to(device) for each in (X + 2, y, weights, l2))
    return tuple(each.requires_grad_(each.is_floating_point()) for each in given)


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("shape", [(2, 13, 2), (1, 7, 9)], ids=["tall", "wide"])
def test_gradcheck_in_both_modes_and_to_the_second_order(name, shape):
    def function(*given):
        return line(*given, cost=COSTS[name])

    given = inputs(name, *shape)
    if name == "own scale" and shape[1] < shape[2]:  # or it would pass through half the rows
        given = *given[:3], (given[3].detach() * 30).requires_grad_()
    tight = {"atol": 1e-7, "rtol": 1e-5, "fast_mode": True}
    assert gradcheck(function, given, check_forward_ad=True, check_batched_grad=True, **tight)
    assert gradgradcheck(function, given, check_fwd_over_rev=True, **tight)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squares", "logistic", "softmax", "poisson", "log cosh"])
def test_our_own_checker(name):
    def function(*given):
        return line(*given, cost=COSTS[name])

    tl.assert_gradients(function, inputs(name, 1, 6, 1), order=2, forward=True)


@pytest.mark.parametrize("shape", [(3, 30, 4), (3, 6, 11)], ids=["tall", "wide"])
def test_the_ridge_against_its_closed_form(shape, device):
    given = inputs("squares", *shape, device)

    def derivatives(function):
        value = function(*given).sin().sum()
        found = []
        for _ in range(3):
            found += torch.autograd.grad(value, given, create_graph=True)
            value = sum(each.sin().sum() for each in found[-4:])
        return found

    for ours, theirs in zip(derivatives(line), derivatives(closed_form), strict=True):
        assert_close(ours, theirs, rtol=0, atol=1e-9 * theirs.abs().max().item())


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("mapped", [False, True])
def test_any_mode_over_any_other(outer, inner, mapped):
    given = [each.detach() for each in inputs("squares", 2, 5, 2)]

    def second(function):
        function = torch.vmap(function, (0, 0, 0, None)) if mapped else function
        return outer(inner(function, (0, 3)), (0, 2))(*given)

    assert_close(second(line), second(closed_form), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", ["squares", "logistic"])
@pytest.mark.parametrize("l2", [0.1, [[0.1], [2.0]]])
def test_several_targets_and_a_shared_x(name, l2):
    X, y, weights, _ = inputs(name, 2, 9, 2)
    l2 = torch.tensor(l2, dtype=torch.float64, requires_grad=True)

    def function(X, y, weights, l2):
        return tl.solve(X[0], y.T, cost=name, l2=l2, weights=weights).predict(X[1])

    assert gradcheck(function, (X, y, weights, l2), check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_least_norm_answer_of_wide_rows(intercept):
    def function(*given):
        return line(*given, intercept=intercept)

    given = inputs("squares", 2, 4, 6)[:3]
    assert gradcheck(function, given, check_forward_ad=True)
    assert gradgradcheck(function, given, fast_mode=True)


@pytest.mark.parametrize("name", ["squares", "logistic"])
@pytest.mark.parametrize("l2", [0.0, [0.5, 0, 0, 0, 0]])
def test_columns_that_stay_dependent(name, l2):
    X, y, weights, _ = inputs(name, 2, 12, 3)
    mix = torch.tensor([0.0, 1.0, -2.0], dtype=torch.float64, requires_grad=True)

    def function(X, mix, y, weights):
        made = X[..., 1:] @ mix[1:, None] + mix[0]
        return line(torch.cat([X, made, 0 * made], dim=-1), y, weights, l2, cost=name)

    assert gradcheck(function, (X, mix, y, weights), fast_mode=True)


def test_the_gradient_by_a_weight_of_zero_is_that_rows_influence():
    X, y, weights, l2 = inputs("squares", 1, 20, 2)
    weights = (weights.detach() * (torch.arange(20) % 3 > 0)).requires_grad_()
    found, expected = (
        torch.autograd.grad(function(X, y, weights, l2).sum(), weights)
        for function in (line, closed_form)
    )
    assert_close(found, expected, rtol=1e-10, atol=0)


def test_a_ridge_too_faint_for_a_wide_problems_gradient():
    X, y, weights, _ = inputs("squares", 2, 5, 30)
    with pytest.raises(tl.InputError, match=r"in problem 1\..*larger l2, or 0"):
        tl.solve(X, y, l2=[[1e-9], [1e-14]])
    with torch.no_grad():
        assert tl.solve(X, y, l2=1e-14).coef.isfinite().all()
    faint, plain = (torch.autograd.grad(line(X, y, weights, l2).sum(), X) for l2 in (1e-9, 1e-6))
    assert_close(faint, plain, rtol=0, atol=1e-5)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_jacobian(strategy):
    given = inputs("squares", 2, 6, 2)
    found = jacobian(line, given, vectorize=True, strategy=strategy)
    assert_close(found, jacobian(closed_form, given))


def test_the_gradient_by_a_penalty_of_zero():
    X, y, weights, _ = inputs("squares", 2, 20, 2)
    l2 = torch.zeros((), dtype=torch.float64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(function(X, y, weights, l2).sum(), l2)
        for function in (line, closed_form)
    )
    assert_close(found, expected, rtol=1e-10, atol=0)


# Tensors that the cost closes over


def pseudo_huber(width):
    return lambda h, y: (width**2 * (1 + ((h - y) / width) ** 2).sqrt()).mean()


def test_a_tensor_that_the_cost_closes_over(device):
    X, y, *_ = (each.detach() for each in inputs("squares", 2, 15, 2, device))
    width = torch.tensor(0.7, dtype=torch.float64, device=device, requires_grad=True)

    def function(width):
        return line(X, y, cost=pseudo_huber(2 * width))

    assert gradcheck(function, width, check_forward_ad=True)
    assert gradgradcheck(function, width)


def test_such_a_tensor_under_the_transforms():
    X, y, *_ = (each.detach() for each in inputs("squares", 2, 15, 2))
    widths = torch.tensor([0.3, 0.7, 2.0], dtype=torch.float64)

    def function(width):
        return line(X, y, cost=pseudo_huber(width)).sum()

    differences = [(function(width + 1e-5) - function(width - 1e-5)) / 2e-5 for width in widths]
    expected = torch.stack(differences)
    assert_close(torch.vmap(func.grad(function))(widths), expected)
    assert_close(func.grad(lambda each: torch.vmap(function)(each).sum())(widths), expected)


def test_the_parameters_of_a_cost_that_is_a_module():
    class Tempered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.margins = torch.nn.Parameter(torch.tensor([0.1, 0.5, -0.2]))

        def forward(self, h, y):
            return F.cross_entropy(h * self.margins.exp(), y)

    X, y, _ = data("softmax", 1, 30, 2)
    cost = Tempered()
    tl.solve(X, y, cost=cost, l2=0.1).coef.square().sum().backward()

    def by_fit(margins):
        scaled = lambda h, y: F.cross_entropy(h * margins.exp(), y)  # noqa: E731
        return np.square(tl.fit(X[0], y[0], cost=scaled, l2=0.1).coef).sum()

    at = cost.margins.detach().double()
    steps = 1e-4 * torch.eye(3, dtype=torch.float64)
    expected = [(by_fit(at + step) - by_fit(at - step)) / 2e-4 for step in steps]
    np.testing.assert_allclose(cost.margins.grad, expected, rtol=1e-4)


def test_a_tensor_that_cannot_be_followed_is_refused():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values, by):
            ctx.by = by
            return values * by

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.by, None

    X, y, _ = data("squares", 1, 30, 2)
    by = torch.tensor(2.0, requires_grad=True)
    with pytest.raises(tl.InputError, match=r"no autograd.Function"):
        tl.solve(X, y, cost=lambda h, y: Scale.apply(h - y, by).square().mean())


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_tensor_that_is_taken_as_a_number_is_refused():
    X, y, _ = data("squares", 1, 30, 2)
    delta = torch.tensor(2.0, requires_grad=True)
    with pytest.raises(tl.InputError, match=r"torch takes a number.*costs.huber"):
        tl.solve(X, y, cost=lambda h, y: F.huber_loss(h, y, delta=delta))


def test_hubers_delta_can_be_learned():
    X, y, _ = data("squares", 2, 30, 2)
    delta = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda delta: line(X, y, cost=tl.costs.huber(delta)), delta)


def test_a_setting_of_a_users_row_cost():
    class Tilted(tl.costs.RowCost):
        def __init__(self, tilt):
            self.tilt = tilt

        def of_rows(self, h, y):
            return (h - y) ** 2 / 2 + self.tilt * h

        def slope(self, h, y):
            return h - y + self.tilt

    X, y, _ = data("squares", 1, 30, 2)
    tilt = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    (found,) = torch.autograd.grad(tl.solve(X, y, cost=Tilted(tilt)).intercept, tilt)
    assert found == pytest.approx(-1)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_the_backward_pass_has_the_cost_as_it_was(kind):
    X, y, *_ = inputs("squares", 1, 30, 2)
    widths = [kind(0.3), kind(3.0)]
    expected = sum(line(X, y, cost=pseudo_huber(width)).sum() for width in widths)
    found = 0
    for width in widths:
        found += line(X, y, cost=lambda h, y: pseudo_huber(width)(h, y)).sum()  # noqa: B023
    assert_close(torch.autograd.grad(found, X), torch.autograd.grad(expected, X))


def test_a_module_under_functional_call():
    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.width = torch.nn.Parameter(torch.tensor(5.0))

        def forward(self, X, y):
            return line(X, y, cost=lambda h, y: pseudo_huber(self.width)(h, y)).sum()

    def function(width):
        return func.functional_call(Head(), {"width": width}, data("squares", 1, 30, 2)[:2])

    width = torch.tensor(0.4, dtype=torch.float64)
    expected = (function(width + 1e-5) - function(width - 1e-5)) / 2e-5
    assert_close(func.grad(function)(width), expected)


# In a network


@pytest.mark.parametrize("name", COSTS)
def test_vmap_and_func_grad(name):
    X, y, weights, l2 = (each.detach() for each in inputs(name, 3, 30, 2))

    def solved(X, y, weights):
        return tl.solve(X, y, cost=COSTS[name], weights=weights, l2=l2)

    def loss(X, y, weights):
        return solved(X, y, weights).predict(X).square().sum()

    assert_close(torch.vmap(solved)(X, y, weights).predict(X), solved(X, y, weights).predict(X))
    by_weights = torch.vmap(solved, (None, None, 1))(X[0], y[0], weights.T)
    assert_close(by_weights.coef, solved(X[0], y[0], weights).coef)
    tracked = X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(tracked, y, weights), tracked)
    assert_close(func.grad(loss)(X, y, weights), expected)
    assert_close(torch.vmap(func.grad(loss))(X, y, weights), expected)
    assert_close(func.grad(lambda X: torch.vmap(loss)(X, y, weights).sum())(X), expected)


def test_vmap_names_the_problem():
    X, y, _ = data("squares", 3, 30, 2)
    X[2, 4, 1] = torch.nan
    with pytest.raises(tl.InputError, match="NaN in problem 2"):
        torch.vmap(tl.solve)(X, y)


def through_a_head(A, X, y, cost):
    features = (X @ A).tanh()
    return tl.solve(features, y, cost=cost, l2=0.1).predict(features).square().sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which any break in the graph reads
@pytest.mark.parametrize("name", ["squares", "softmax", "log cosh"])
@pytest.mark.parametrize("how", ["compiled", "checkpointed", "offloaded"])
def test_inside_a_function_that_is(how, name):
    X, y, _ = data(name, 2, 30, 3)
    A = torch.eye(3, dtype=torch.float64, requires_grad=True)
    arguments = A, X, y, COSTS[name]
    expected = torch.autograd.grad(through_a_head(*arguments), A)
    if how == "compiled":
        loss = torch.compile(through_a_head, backend="aot_eager")(*arguments)
    elif how == "checkpointed":
        loss = checkpoint(through_a_head, *arguments, use_reentrant=False)
    else:
        with torch.autograd.graph.save_on_cpu():
            loss = through_a_head(*arguments)
    assert_close(torch.autograd.grad(loss, A), expected)


@pytest.mark.parametrize("shape", [(3, 60, 4), (3, 10, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("at_once", [1, 2**20])
def test_gradients_in_float32_under_autocast(shape, at_once, limits):
    limits(solved_at_once=at_once)
    X, y, weights, l2 = (each.detach().float() for each in inputs("squares", *shape))
    X.requires_grad_()
    with torch.autocast("cpu"):
        (found,) = torch.autograd.grad(line(X, y, weights, l2 / 1e3).square().sum(), X)
    exact = closed_form(X.double(), y.double(), weights.double(), (l2 / 1e3).double())
    (expected,) = torch.autograd.grad(exact.square().sum(), X)
    assert_close(found, expected, rtol=0, atol=2e-6 * expected.abs().max().item())


# Memory


@pytest.mark.parametrize("name", ["squares", "softmax", "own scale", "log cosh"])
def test_a_few_problems_at_a_time_have_the_same_gradients(name, limits):
    X, y, weights, l2 = inputs(name, 3, 20, 2)
    wanted = [each for each in (X, y, weights, l2) if each.requires_grad]

    def gradients():
        found = line(X[:, None], y[:, None], weights, l2, cost=COSTS[name])
        return torch.autograd.grad(found.sin().sum(), wanted)

    expected = gradients()
    limits(solved_at_once=600)
    assert_close(gradients(), expected, rtol=1e-9, atol=1e-12)


def test_what_is_saved_does_not_grow_with_the_steps():
    X = data("logistic", 1, 200, 3)[0].requires_grad_()

    def saved(l2):
        found = tl.solve(X, X[..., 0] > 0, cost="logistic", l2=l2).coef
        nodes = [found.grad_fn]
        for node in nodes:
            nodes += [earlier for earlier, _ in node.next_functions if earlier]
        return len(nodes), [t.shape for node in nodes for t in getattr(node, "saved_tensors", ())]

    assert saved(1e3) == saved(1e-9)  # which take 2 steps and over 20
    assert max(shape.numel() for shape in saved(1.0)[1]) == X.numel()


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        found = function(*args, **kwargs or {})
        if isinstance(found, torch.Tensor):
            self.numbers = max(self.numbers, found.untyped_storage().nbytes() // found.itemsize)
        return found


@pytest.mark.parametrize("name", ["squares", "logistic"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("job", ["bootstrap", "windows"])
def test_x_is_not_copied_for_each_problem(name, dtype, job, limits):
    limits(solved_at_once=20_000)
    (X,), (y,), _ = data(name, 1, 500, 20)
    X = X.to(dtype)
    l2 = torch.tensor(0.1, requires_grad=True)
    weights = torch.rand(100, 500)
    if job == "windows":
        X, y, weights = X.unfold(0, 401, 1).mT, y.unfold(0, 401, 1), None
    else:
        X.requires_grad_()
    with Largest() as largest:
        tl.solve(X, y, cost=name, l2=l2, weights=weights).predict(X).sum().backward()
    assert largest.numbers <= 100 * 500 * 2


@pytest.mark.parametrize("name", ["squares", "poisson", "own scale", "log cosh"])
def test_padding_with_the_largest_float_leaves_the_gradients_alone(name):
    (X,), (y,), _ = data(name, 1, 30, 3)
    present = torch.arange(30) < 25
    largest = torch.finfo(X.dtype).max

    def gradients(X, y, weights):
        given = X.requires_grad_(), y.requires_grad_()
        loss = 100 * line(*given, weights, cost=COSTS[name]).square().sum()
        return torch.autograd.grad(loss, given)

    padded = X.masked_fill(~present[:, None], largest), y.masked_fill(~present, largest)
    by_X, by_y = gradients(X[:25], y[:25], None)
    assert_close(gradients(*padded, present), (F.pad(by_X, (0, 0, 0, 5)), F.pad(by_y, (0, 5))))
