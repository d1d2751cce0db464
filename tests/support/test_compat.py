"""Each private name of a library still means what we take it to mean."""

import subprocess
import sys
import threading
from collections import namedtuple

import numba
import numpy as np
import pytest
import torch
from torch import nn

from torch_linreg.support import compat

aten = torch.ops.aten
Pair = namedtuple("Pair", "left right")
NEST = [1, {"key": Pair(2.5, None)}, ("text",)]


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_nest_is_taken_apart_and_put_together():
    leaves, structure = compat.tree_flatten(NEST)
    assert leaves == compat.tree_leaves(NEST) == [1, 2.5, None, "text"]
    rebuilt = compat.tree_unflatten([5, 6, 7, 8], structure)
    assert rebuilt == [5, {"key": (6, 7)}, (8,)]
    assert type(rebuilt[1]["key"]) is Pair


def test_a_nest_is_mapped():
    assert compat.tree_map(str, NEST) == ["1", {"key": ("2.5", "None")}, ("text",)]
    assert compat.tree_map_only(float, int, NEST) == [1, {"key": (2, None)}, ("text",)]
    assert compat.tree_map(len, [Pair(1, 2)], is_leaf=lambda x: type(x) is Pair) == [2]


def test_a_path_names_a_leaf_and_finds_it():
    found, structure = compat.tree_flatten_with_path(NEST)
    path, leaf = found[1]
    assert structure == compat.tree_flatten(NEST)[1]
    assert compat.keystr(path) == "[1]['key'].left"
    assert compat.key_get(NEST, path) == leaf == 2.5
    assert path[0].idx == 1
    assert isinstance(path, compat.KeyPath.__origin__)


class Listing(compat.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def dispatch(self, func, by_the_engine):
        self.seen.append((func, by_the_engine))
        return aten.cos.default if func is aten.tan.default else func


def test_a_mode_sees_and_replaces_the_operations_of_its_own_thread():
    x = torch.zeros(2)
    with Listing() as mode:
        replaced = x.tan()
        x.double()
        other = threading.Thread(target=x.exp)
        other.start()
        other.join()
    assert mode.seen == [(aten.tan.default, False), (compat.CAST, False)]
    assert replaced.tolist() == [1, 1]


def test_the_engines_cast_is_told_from_that_of_a_backward(device):
    class Widening(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            return g.double()

    x = torch.ones(2, device=device, requires_grad=True)
    total = Widening.apply(x).sum()
    with Listing() as mode:
        torch.autograd.grad(total, x)
    assert [by_the_engine for func, by_the_engine in mode.seen if func is compat.CAST] == [
        False,
        True,
    ]


def test_a_mode_leaves_lazy_conjugates_right():
    torch.manual_seed(0)
    z = torch.randn(3, 3, dtype=torch.complex128)
    with Listing():
        inverse = torch.linalg.pinv(z)
    torch.testing.assert_close(inverse, torch.linalg.inv(z))


def test_a_mode_lets_a_control_flow_operator_through():
    x = torch.ones(2)
    with Listing() as mode:
        chosen = torch.ops.higher_order.cond(x.sum() > 0, torch.neg, torch.exp, (x,))
    assert chosen.tolist() == [-1, -1]
    assert torch.ops.higher_order.cond not in dict(mode.seen)


@pytest.mark.slow
def test_a_mode_does_not_load_the_compiler_and_compiling_does():
    run("""
import sys, torch
from torch_linreg.support import compat

class Passing(compat.DispatchMode):
    def dispatch(self, func, by_the_engine):
        return func

with Passing():
    torch.ones(2).sin()
assert not compat.is_compiler_loaded() and "sympy" not in sys.modules
torch.compile(torch.sin, backend="eager")
assert compat.is_compiler_loaded()
""")


def test_the_assertion_refuses_a_false_tensor():
    assertion = getattr(aten, compat.ASSERTION)
    assertion(torch.tensor(True))
    with pytest.raises(RuntimeError):
        assertion(torch.tensor(False))


def test_an_operation_declares_what_it_writes_to():
    assert not compat.is_mutating(aten.add.Tensor)
    assert not compat.is_mutating(aten.view.default)
    assert compat.is_mutating(aten.add_.Tensor)
    assert compat.written_arguments(aten.add.Tensor, ("a", "b"), {}) == []
    assert compat.written_arguments(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert compat.written_arguments(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]


@pytest.mark.parametrize("size", [0, 4])
def test_only_views_share_a_storage(size):
    x = torch.ones(size)
    others = [x.clone(), x.to_sparse()]
    assert compat.storage_id(x) == compat.storage_id(x[2:]) == compat.storage_id(x.detach())
    assert len({compat.storage_id(tensor) for tensor in [x, *others]}) == 3


def test_a_functions_forward_is_told_from_no_grad():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(compat.in_a_function())
            return x.clone()

    Noting.apply(torch.ones(1))
    with torch.no_grad():
        seen.append(compat.in_a_function())
    assert seen == [True, False]


def test_the_graph_ends_at_its_leaves():
    x = torch.ones(1, requires_grad=True)
    y = x.sin()
    assert compat.leaf_of(y.grad_fn) is None
    assert compat.leaf_of(y.grad_fn.next_functions[0][0]) is x


def test_a_custom_operators_function_is_named_after_it():
    @torch.library.custom_op("compat::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    node = twice(torch.ones(1, requires_grad=True)).grad_fn
    assert type(node).__name__ == f"{compat.OPERATOR_PREFIX}compat_twice_defaultBackward"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*should not be instantiated")
def test_a_compiled_backward_is_recognised():
    x = torch.ones(1, requires_grad=True)
    y = torch.compile(lambda x: x.sin().cos(), backend="aot_eager")(x)
    assert compat.is_compiled(y.grad_fn)
    assert not compat.is_compiled(x.sin().grad_fn)


@pytest.mark.slow
def test_frozen_settings_can_be_changed_for_a_while():
    run("""
import pytest, torch
from torch_linreg.support import compat

torch.backends.disable_global_flags()
with compat.flags_unfrozen():
    torch.backends.cudnn.allow_tf32 = False
with pytest.raises(RuntimeError, match="not allowed"):
    torch.backends.cudnn.allow_tf32 = True
""")


def test_a_layer_computes_with_what_its_tables_hold():
    layer = nn.BatchNorm1d(1, eps=1.0).eval()
    parameters, buffers = compat.tensor_tables(layer)
    parameters["bias"] = torch.tensor([10.0])
    buffers["running_var"] = torch.tensor([3.0])
    assert layer(torch.tensor([[4.0]])).item() == 12


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_layer_that_iterates_a_spectral_norm_is_found(wrap):
    torch.manual_seed(0)
    module = wrap(nn.Linear(30, 30))
    (iterating,) = filter(compat.is_spectral_norm, module.modules())
    x = torch.ones(30)
    assert not torch.equal(module(x), module(x))
    iterating.training = False
    assert torch.equal(module(x), module(x))


def test_a_version_counts_changes_in_place():
    x = torch.ones(2)
    before = compat.version_of(x)
    x.neg()
    assert compat.version_of(x) == before
    x[:1].neg_()
    assert compat.version_of(x) == before + 1


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_a_hook_of_each_kind_is_seen(kind):
    layer = nn.Linear(1, 1)
    assert not compat.has_hooks(layer)
    with getattr(layer, f"register_{kind}")(print):
        assert compat.has_hooks(layer)


def test_batch_norms_are_told_from_other_norms():
    batch = [nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.LazyBatchNorm2d()]
    assert all(map(compat.is_batch_norm, batch))
    assert not any(map(compat.is_batch_norm, [nn.InstanceNorm1d(2), nn.LayerNorm(2)]))


def test_hubers_loss_is_a_mean_with_the_threshold_given():
    assert compat.huber_loss(torch.tensor([1.0, 5.0]), torch.zeros(2), compat.SUM, 9.0) == 13
    loss = compat.huber_loss(torch.tensor([1.0, 5.0]), torch.zeros(2), compat.MEAN, 2.0)
    assert loss.item() == (0.5 + 2 * (5 - 1)) / 2


def successor(x):
    return x + 1


def test_a_kernel_is_cached_and_survives_a_damaged_cache(tmp_path, monkeypatch):
    def hits():
        kernel = numba.njit(successor)
        compat.cache_if_possible(kernel, successor)
        assert kernel(1) == 2
        return sum(kernel.stats.cache_hits.values())

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [hits(), hits()] == [0, 1]
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    assert [hits(), hits()] == [0, 1]


def test_sample_weights_are_one_for_each_row():
    X = np.zeros((2, 3))
    for given, expected in (None, [1, 1]), (2, [2, 2]), ([3, 4], [3, 4]):
        weights = compat.check_sample_weight(given, X, np.float64)
        assert (weights.tolist(), weights.dtype) == (expected, np.float64)
    with pytest.raises(ValueError, match="shape"):
        compat.check_sample_weight([1, 2, 3], X, np.float64)


def test_a_class_becomes_a_nest():
    class Box:
        def __init__(self, content):
            self.content = content

    compat.register_pytree_node(Box, lambda box: ([box.content], None), lambda got, _: Box(*got))
    assert torch.vmap(lambda x: Box(2 * x))(torch.ones(2)).content.tolist() == [2, 2]


def test_the_tensors_of_each_vmap_are_known():
    seen = []

    def note(values):
        seen.append((compat.is_transformed(values), compat.is_vectorised(values)))
        return values

    x = torch.ones(2, requires_grad=True)
    note(x)
    torch.vmap(note)(x)
    doubled = 2 * x
    doubled.register_hook(note)
    torch.autograd.grad(doubled, x, torch.eye(2), is_grads_batched=True)
    assert seen == [(False, False), (True, False), (False, True)]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_jvp_can_be_differentiated():
    class Cube(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x**3)
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_forward(*inputs))

        @staticmethod
        def jvp(ctx, tangent):
            with compat.differentiable_jvp(ctx.saved_tensors) as (x,):
                return 3 * x**2 * tangent

    assert torch.func.jacfwd(torch.func.jacfwd(Cube.apply))(torch.tensor(2.0)) == 12
