"""Run the gradcheck command, on a linear model of a table or on the user's own case."""

import os
import pkgutil
import re
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from ..costs import analytic_gradients, cost
from ..errors import InputError, LinregError
from ..gradcheck.checking import check, check_gradients, check_module
from ..gradcheck.numerical import numerical_gradients
from ..gradcheck.procedure import Case
from ..gradcheck.report import Report
from ..model import LinearModel
from ..support.text import Grid, number
from ..tables.encode.design import Design, encoded_batches
from ..tables.options import ReadOptions, Recipe
from .console import say, show, show_json
from .explore import design_of

MAX_ROWS = 2000  # a formula that is right on these is right on the rest
SOURCES = ("formula", "autograd", "numerical")
CONTRACT = "(fn, inputs), (fn, inputs, analytic) or (module, cost, (X, y))"


def run_gradcheck(
    case: str | None, target: str | None, recipe: Recipe, reading: ReadOptions, as_json: bool
) -> bool:
    gradients: dict[str, dict[str, float]] = {}
    if case and target is None and re.search(r".:\w[\w.]*$", case):
        report = _check_own_case(case.removeprefix("./").replace(".py:", ":").replace("/", "."))
    else:
        report, gradients = _check_linear_model(design_of(case, target, recipe, reading))
    if as_json:
        findings = [asdict(finding) for finding in report.findings]
        verdict = {"ok": report.ok, "status": report.status, "findings": findings}
        show_json(verdict | {"inconclusive": report.inconclusive, "gradients": gradients})
        return report.ok
    if gradients:
        rows = [[term, *(number(g[s], "#.12g") for s in SOURCES)] for term, g in gradients.items()]
        show(f"{Grid(['∂Cost/∂', *SOURCES], rows, 'At w = 0, b = 25')}\n")
    show(report)
    return report.ok


def _check_linear_model(design: Design) -> tuple[Report, dict[str, dict[str, float]]]:
    for notice in design.notices:
        say(notice)
    X, y, _ = (torch.tensor(part[:MAX_ROWS]) for part in next(encoded_batches(design)))
    model = LinearModel(X.shape[1]).double()
    nn.init.constant_(model.get_parameter("bias"), 25.0)

    def loss(w: Tensor, b: Tensor) -> Tensor:
        return cost(torch.func.functional_call(model, {"weight": w, "bias": b}, (X,)), y)

    def formula(*_: Tensor) -> Any:
        return analytic_gradients(model, X, y)

    point = list(model.parameters())
    report = check(Case(loss, point, ["w", "b"], [], formula))
    found = formula(), torch.autograd.grad(loss(*point), point), numerical_gradients(loss, point)
    columns = [torch.cat([b, w[0]]).tolist() for w, b in found]
    rows = zip(["(intercept)", *design.terms], *columns, strict=True)
    return report, {term: dict(zip(SOURCES, values, strict=True)) for term, *values in rows}


def _check_own_case(name: str) -> Report:
    sys.path.insert(0, os.getcwd())
    try:
        with redirect_stdout(sys.stderr):
            case = pkgutil.resolve_name(name)()
            case = list(case) if isinstance(case, tuple | list) else []
            options = case.pop() if case[2:] and isinstance(case[-1], dict) else {}
            if not (len(case) in (2, 3) and callable(case[0])):
                raise InputError(f"{name} must return {CONTRACT}.")
            of_module = len(case) == 3 and isinstance(case[0], nn.Module) and callable(case[1])
            if of_module:
                return check_module(*case, **options)
            return check_gradients(*case, **options)
    except LinregError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename.startswith(os.getcwd()) and f.filename != __file__]
        place = f" at {os.path.relpath(own[-1].filename)}, line {own[-1].lineno}" if own else ""
        raise InputError(
            f"{name} failed{place}: {type(error).__name__}: {error}. It must be a function in a "
            f"module on the path, take no arguments, and return {CONTRACT}."
        ) from None
    finally:
        sys.path.remove(os.getcwd())
