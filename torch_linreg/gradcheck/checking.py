"""The entry points: `check_gradients`, `assert_gradients` and `check_module`.

Each describes what to check as a `Case`, which procedure.py then runs.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..costs import Cost
from ..errors import InputError
from ..support.compat import tree_leaves, tree_map
from ..support.devices import autograd_on
from ..support.tensors import Array, as_tensor
from .interception import SubstituteParameters
from .procedure import Case, run_checks
from .report import Report, report_on
from .sandbox import full_float32, modules_of
from .subject import Function


def check_gradients(
    fn: Function,
    inputs: Tensor | Sequence[Any],
    analytic: Function | None = None,
    *,
    order: int = 1,
    forward: bool = False,
    reference: Function | None = None,
) -> Report:
    """Check the gradient of `fn(*inputs)` by each tensor with `requires_grad`, however nested.

    Autograd's gradients, and those from `analytic(*inputs)` if given, are each compared with
    numerical differences. If `fn` returns several numbers, `analytic` is for their sum. `order=2`
    adds second derivatives, and `forward=True` forward mode. With a `reference`, `fn` runs in the
    inputs' own types, and its outputs and gradients are compared with the reference's in float64.

    >>> w = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> print(check_gradients(lambda w: (w**2).sum() / 2, [w], lambda w: [2 * w]).findings[0])
    input 0, formula: It is 2 times the true gradient: was the ½ dropped?
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    names = [f"input {position}" for position in range(len(inputs))]
    modules = modules_of([fn, analytic, reference, *inputs])
    return check(Case(fn, inputs, names, modules, analytic, reference, order, forward))


def assert_gradients(
    fn: Function,
    inputs: Tensor | Sequence[Any],
    analytic: Function | None = None,
    *,
    order: int = 1,
    forward: bool = False,
    reference: Function | None = None,
) -> None:
    """Raise the report as an AssertionError unless it is ok. This is for use in tests."""
    __tracebackhide__ = True
    report = check_gradients(
        fn, inputs, analytic, order=order, forward=forward, reference=reference
    )
    if not report.ok:
        raise AssertionError(str(report))


@autograd_on()
def check_module(
    module: nn.Module,
    cost: Cost,
    batch: Sequence[Any],
    *,
    order: int = 1,
    forward: bool = False,
    **keywords: Any,
) -> Report:
    """Check the gradient of `cost(module(X, **keywords), y)` by each trainable parameter.

    The batch is (X, y). X may be a tuple of the module's arguments, or a dict of its keywords.
    """
    modules = modules_of([module, cost])
    parameters = _parameters(module)
    device = next(iter(parameters.values())).device
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError("The batch must be (X, y), where X may be a tuple or dict of inputs.")
    *inputs, y = batch
    args: Sequence[Any] = inputs
    kwargs: dict[str, Any] = {}
    if len(inputs) == 1:
        args, kwargs = _arguments(module, _data(inputs[0], "X"))
    data = _placed((tuple(args), kwargs | keywords, _data(y, "y")), device)
    scored = _Scored(module, cost)
    paths = [f"module.{name}" for name in parameters]

    def loss(*arguments: Any) -> Any:
        values = dict(zip(paths, arguments[:-1], strict=True))
        substitutes = dict(zip(map(id, parameters.values()), values.values(), strict=True))
        with SubstituteParameters(substitutes):
            return torch.func.functional_call(scored, values, arguments[-1])

    arguments = [*parameters.values(), data]
    names = [*parameters, "batch"]
    return check(Case(loss, arguments, names, modules, order=order, forward=forward))


def check(case: Case) -> Report:
    """Run a case with float32 at full precision, and return the report."""
    if case.order not in (1, 2):
        raise InputError(f"order is {case.order!r}. Use 1, or 2 to check second derivatives too.")
    against = "numerical differences" if case.reference is None else "the reference"
    with full_float32():
        return report_on(run_checks(case), against)


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule) and any(True for _ in layer.parameters()):
            raise InputError(
                f"{name or 'The module'} is scripted or traced, so its parameters cannot be moved. "
                "Check the module that it was made from."
            )
    parameters = dict(module.named_parameters())
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError(
            "The module has no trainable parameters. Use check_gradients on its input."
        )
    return parameters


def _data(given: Array, name: str) -> Any:
    """Return an array as a tensor. Several arrays stay as they are; a list of NumPy's is rows."""
    arrays = Tensor | np.ndarray if isinstance(given, tuple) else Tensor
    several = isinstance(given, Mapping) or any(isinstance(x, arrays) for x in tree_leaves(given))
    return given if several or given is None else as_tensor(given, name)


def _arguments(module: nn.Module, X: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    """Spread X out as arguments if the module takes it so, and otherwise pass it as one."""
    if type(X) in (tuple, list) or isinstance(X, Mapping):
        args, kwargs = ((), {**X}) if isinstance(X, Mapping) else (X, {})
        with suppress(TypeError):
            inspect.signature(module.forward).bind_partial(*args, **kwargs)
            return args, kwargs
    return (X,), {}


def _placed(data: Any, device: torch.device) -> Any:
    """Move every array and tensor in the data to the device."""

    def placed(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # its batch sizes stay on the host
            return PackedSequence(placed(leaf.data), leaf.batch_sizes, *map(placed, leaf[2:]))
        if isinstance(leaf, np.ndarray):
            leaf = as_tensor(leaf, "X")
        return leaf.detach().to(device) if isinstance(leaf, Tensor) else leaf

    return tree_map(placed, data, is_leaf=lambda x: isinstance(x, PackedSequence))


class _Scored(nn.Module):
    """This module includes the cost, so that a penalty on the parameters sees them move too."""

    def __init__(self, module: nn.Module, cost: Cost) -> None:
        super().__init__()
        self.module = module
        self.cost = cost

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> Tensor:
        return self.cost(self.module(*args, **kwargs), y)
