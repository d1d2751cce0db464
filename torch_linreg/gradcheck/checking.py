"""`check_gradients` and its companions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr

from ..costs import Cost
from ..errors import InputError
from ..support.devices import autograd_on
from ..support.tensors import Array, as_tensor
from .claims import Claim, by_autograd, by_formula
from .diagnosis import Element, Verdict, judge
from .probes import Prober
from .report import Finding, Report
from .subject import Function, Subject, sandbox, widened

ONE_BY_ONE = 64  # an input with more elements than this is checked in blocks


def check_gradients(
    fn: Function, inputs: Tensor | Sequence[Any], analytic: Function | None = None
) -> Report:
    """Check the gradient of `fn(*inputs)` by each tensor with `requires_grad`, however nested.

    Autograd's gradients, and those from `analytic(*inputs)` if given, are each compared with
    numerical differences. If `fn` returns several numbers, `analytic` is for their sum.

    >>> w = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> print(check_gradients(lambda w: (w**2).sum() / 2, [w], lambda w: [2 * w]).findings[0])
    input 0, formula: It is 2 times the true gradient: was the ½ dropped?
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    fn = partial(_call, fn, {}) if isinstance(fn, nn.Module) else fn
    return check(fn, inputs, analytic, [f"input {index}" for index in range(len(inputs))])


def assert_gradients(
    fn: Function, inputs: Tensor | Sequence[Any], analytic: Function | None = None
) -> None:
    """For tests: raise the report as an AssertionError unless it is ok."""
    __tracebackhide__ = True
    report = check_gradients(fn, inputs, analytic)
    if not report.ok:
        raise AssertionError(str(report))


@autograd_on()
def check_module(module: nn.Module, cost: Cost, batch: tuple[Array, Array]) -> Report:
    """Check the gradient of `cost(module(X), y)` by each trainable parameter; batch is (X, y)."""
    parameters = dict(module.named_parameters())
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError(
            "The module has no trainable parameters. Use check_gradients on its input."
        )
    device = next(iter(parameters.values())).device
    X, y = (as_tensor(a, name).detach().to(device) for a, name in zip(batch, "Xy", strict=True))
    scored = _Scored(module, cost)

    def loss(*arguments: Tensor) -> Any:
        *values, features, target = arguments
        names = (f"module.{name}" for name in parameters)
        return _call(scored, dict(zip(names, values, strict=True)), features, target)

    return check(loss, [*parameters.values(), X, y], None, list(parameters))


class _Scored(nn.Module):
    """The cost runs inside, so that a penalty on the module's parameters sees them move too."""

    def __init__(self, module: nn.Module, cost: Cost) -> None:
        super().__init__()
        self.module, self.cost = module, cost

    def forward(self, X: Tensor, y: Tensor) -> Tensor:
        return self.cost(self.module(X), y)


def _call(module: nn.Module, parameters: dict[str, Tensor], *arguments: Any) -> Any:
    """Call the module with these parameters, and with float64 copies of its buffers."""
    buffers = {name: widened(buffer).clone() for name, buffer in module.named_buffers()}
    return torch.func.functional_call(module, buffers | parameters, arguments)


def check(
    fn: Function,
    inputs: list[Any],
    analytic: Function | None,
    names: list[str],
    one_by_one: int = ONE_BY_ONE,
) -> Report:
    subject, report = Subject(fn, inputs), Report()
    sources = ["autograd", "formula"] if analytic else ["autograd"]
    labels = {i: names[subject.position(i)] + keystr(subject.paths[i][1:]) for i in subject.checked}
    report.outcomes = {label: dict.fromkeys(sources, "inconclusive") for label in labels.values()}
    with sandbox(subject) as obstacle:
        if obstacle:
            report.inconclusive.append(obstacle)
            return report
        generator, output = torch.Generator().manual_seed(0), subject.value()
        # Weights other than 1, the first negative, show up a backward that mishandles them.
        weights = torch.rand(2, len(output), generator=generator, device="cpu").to(output.device)
        weights = (0.6 + 0.3 * weights[0]) * (weights[1] - 0.5).sign()
        weights *= -weights[0].sign()
        claims: dict[str, Iterable[Iterable[Claim]]] = {
            "autograd": [by_autograd(subject, index, weights) for index in subject.checked]
        }
        if analytic:
            claims["formula"] = list(by_formula(subject, analytic, weights))
        tensors = [output, *(x for x in subject.originals if isinstance(x, Tensor))]
        row_counts = {count for tensor in tensors for count in (*tensor.shape, tensor.numel())}

        for source, found in claims.items():
            for index, attempts in zip(subject.checked, found, strict=True):
                for claim in attempts:
                    verdict = claim.gradient
                    if isinstance(verdict, Tensor):
                        prober = Prober(subject, index, claim.weights, generator)
                        verdict = judge(prober, verdict.cpu(), one_by_one, row_counts)
                    _record(report, subject.position(index), labels[index], source, claim, verdict)
                    if verdict.kind or verdict.doubt:
                        break
    return report


def _record(
    report: Report, index: int, name: str, source: str, claim: Claim, verdict: Verdict
) -> None:
    if verdict.kind and claim.suspicion:
        verdict = replace(verdict, kind="mismatch", cause=claim.suspicion, factor=None, elements=[])
    weight = float(claim.weights) if len(claim.weights) == 1 else 1.0  # report without it
    if verdict.kind:
        elements = [Element(e.index, e.claimed / weight, e.true / weight) for e in verdict.elements]
        details = verdict.cause, verdict.factor, elements
        report.findings.append(Finding(verdict.kind, index, name, source, *details))
    doubt = f"in {name}, the function {verdict.doubt}"
    if verdict.doubt and doubt not in report.inconclusive:
        report.inconclusive.append(doubt)
    report.outcomes[name][source] = verdict.kind or ("inconclusive" if verdict.doubt else "ok")
    one_output = len(claim.weights) == 1
    if one_output and isinstance(claim.gradient, Tensor) and verdict.numerical is not None:
        values = {source: claim.gradient.cpu() / weight, "numerical": verdict.numerical / weight}
        report.gradients.setdefault(name, {}).update(values)
