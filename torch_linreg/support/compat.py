"""Every private or undocumented name that the package takes from a library.

Any release may change these. tests/support/test_compat.py holds each to the meaning given here, and
test_private_names.py fails if another file uses one. Add one only if no public name will do.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pickle import UnpicklingError
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import KeyPath as KeyPath
from torch.utils._pytree import key_get as key_get
from torch.utils._pytree import keystr as keystr
from torch.utils._pytree import register_pytree_node as register_pytree_node
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# The `tree_` functions above walk nested lists, tuples and dicts, with whatever containers other
# libraries have taught to torch.

# Operations, as torch's dispatcher sees them

CAST = torch.ops.aten._to_copy.default  # what `to`, `float` and their kin become
ASSERTION = "_assert_async"  # the name of the operation that asserts on a tensor's own device
# torch stops resolving these under a dispatch mode, and then pinv of a complex matrix is wrong.
LAZY_TENSORS = (
    DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative).add(DispatchKey.ZeroTensor)
)


class DispatchMode(TorchDispatchMode):
    """This context gives `dispatch` each operation of this thread and of its backward passes."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def dispatch(self, func: Any, by_the_engine: bool) -> Callable[..., Any]:
        """Return what to call for an operation. Autograd's engine itself may have asked for it."""
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take seconds to import its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, OpOverload):  # and not a control-flow operator, such as torch.cond
            func = self.dispatch(func, _is_the_engine(sys._getframe().f_back))
        included = torch._C._dispatch_tls_local_include_set()
        excluded = torch._C._dispatch_tls_local_exclude_set() - LAZY_TENSORS
        with torch._C._ForceDispatchKeyGuard(included, excluded):
            return func(*args, **kwargs or {})


def _is_the_engine(caller: FrameType | None) -> bool:
    """Tell whether autograd's engine is the caller. For a GPU its thread has no Python frame."""
    return caller is None or caller.f_code.co_name == "_engine_run_backward"


def is_mutating(func: Any) -> bool:
    """Tell whether an operation declares that it writes to any of its arguments."""
    return bool(func._schema.is_mutable)


def written_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments of this call that the operation declares it writes to."""
    if not is_mutating(func):
        return []
    formal = func._schema.arguments
    named = {argument.name: value for argument, value in zip(formal, args, strict=False)} | kwargs
    return [named.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]


def storage_id(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views alone, even if it is empty."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


# Autograd

# How torch.library begins the name of the Function that it makes for a custom operator.
OPERATOR_PREFIX = "GeneratedBackwardFor_"

Node = Any  # a grad_fn, or a leaf tensor


def upstream(nodes: Iterable[Node]) -> set[Node]:
    """Return these nodes, and all that a backward pass from them reaches."""
    seen = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            edges = () if isinstance(node, Tensor) else node.next_functions
            pending += [_leaf_or_itself(earlier) for earlier, _ in edges]
    return seen


def _leaf_or_itself(node: Node) -> Node:
    leaf = leaf_of(node)
    return node if leaf is None else leaf


def leaf_of(node: Any) -> Tensor | None:
    """Return the tensor whose `.grad` this node of the graph fills, if it fills one."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def in_a_function() -> bool:
    """Tell whether an autograd.Function's forward is running. `no_grad` alone does not count."""
    return not torch._C._is_fwd_grad_enabled()


@contextmanager
def differentiable_jvp(saved: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Let an outer forward mode see a Function's `jvp`, which it would take to be constant.

    Yield the saved tensors without the tangents that this `jvp` is itself for.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(tensor).primal for tensor in saved]


def is_transformed(tensor: Tensor) -> bool:
    """Tell whether a tensor belongs to `torch.vmap` or another transform of `torch.func`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_vectorised(tensor: Tensor) -> bool:
    """Tell whether it belongs to torch's older vmap, of `jacobian(..., vectorize=True)`."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_compiled(node: Any) -> bool:
    """Tell whether torch.compile wrote the backward of this node of the graph."""
    return bool(node.name() == "CompiledFunctionBackward")


def is_compiler_loaded() -> bool:
    """Tell whether torch's compiler has been imported.

    Until it is, nothing has been compiled, and any call to `torch.compiler` takes seconds.
    """
    return "torch._dynamo" in sys.modules


def version_of(tensor: Tensor) -> int:
    """Return a count of the changes made in place to a tensor and its views."""
    return tensor._version


# Settings


def flags_unfrozen() -> AbstractContextManager[None]:
    """Allow changes to `torch.backends`, which importing torch's own test tools forbids."""
    return torch.backends.__allow_nonbracketed_mutation()


# Modules and losses

# That of nn.functional without its checks. It takes (prediction, target, reduction, delta).
huber_loss: Callable[..., Tensor] = torch._C._nn.huber_loss
MEAN = 1  # the numbers of the reductions
SUM = 2


def tensor_tables(layer: nn.Module) -> list[dict[str, Any]]:
    """Return the dicts of a layer's own parameters and buffers, which accept any tensor."""
    return [layer._parameters, layer._buffers]


def has_hooks(layer: nn.Module) -> bool:
    """Tell whether a hook of any kind is registered on the layer itself."""
    return any(value for name, value in vars(layer).items() if name.endswith("_hooks"))


def is_batch_norm(layer: nn.Module) -> bool:
    """Tell whether a layer is any batch norm: lazy, synchronised, or another library's."""
    return isinstance(layer, _BatchNorm)


def is_spectral_norm(layer: nn.Module) -> bool:
    """Tell whether a layer runs the power iteration of either of torch's spectral norms."""
    return {"_u", "_v"} <= layer._buffers.keys() or "weight_u" in layer._buffers


# Other libraries, which are slow to import and so are imported when needed


def cache_if_possible(kernel: Any, function: Callable[..., Any]) -> None:
    """Give a function's Numba kernel a cache that no full disk or damaged file can make fail."""
    from numba.core.caching import FunctionCache

    class OptionalCache(FunctionCache):  # type: ignore[misc]
        @contextmanager
        def _guard_against_spurious_io_errors(self) -> Iterator[None]:
            try:
                yield
            except (OSError, EOFError, UnpicklingError):
                with suppress(OSError):  # it may list a file that was never written
                    os.remove(self._cache_file._index_path)

    with suppress(RuntimeError):  # there is no folder that the cache can be written to
        kernel._cache = OptionalCache(function)


def check_sample_weight(weights: Any, X: Any, dtype: type) -> Any:
    """Return one weight for each row of X, or raise as scikit-learn's own estimators do."""
    from sklearn.utils.validation import _check_sample_weight

    return _check_sample_weight(weights, X, dtype=dtype)
