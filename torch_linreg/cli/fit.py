"""Run the fit command, and print its result as a summary or as JSON."""

import math
import re
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..errors import ConvergenceError, InputError
from ..families import as_cost, family_of
from ..fitting.fit import MAX_STEPS
from ..fitting.summary import Summary, advice_when_stalled
from ..stats.intervals import JointTest
from ..support.files import replacing, require_distinct_outputs
from ..support.progress import progress_bar
from ..support.tensors import Floats
from ..support.text import p_value
from ..tables.checking.diagnostics import write_diagnostics
from ..tables.encode.design import Design, build_design
from ..tables.exports import csv_table
from ..tables.fitting import fit_design, run_plain_descent
from ..tables.options import ReadOptions, Recipe
from ..tables.result import TableFit, column_tests, groups_of, seen_once, text_columns
from .console import say, show_json
from .launch import launched_device, launched_ranks
from .options import LoopOptions, Outputs
from .predict import show_summary

DEFAULT_EPOCHS = 1000


def run_fit(
    data: str,
    target: str | None,
    recipe: Recipe,
    reading: ReadOptions,
    loop: LoopOptions,
    output: Outputs,
) -> None:
    out = output.out
    report = output.report
    ranks = launched_ranks()
    device = launched_device(loop.device)
    _require_compatible(recipe, loop, output)
    if ranks.size > 1 and (report or output.diagnostics or data == "-"):
        raise InputError(
            "--report, --diagnostics and standard input are for one process. Run without torchrun."
        )
    if ranks.index == 0:
        files = [out, report, output.covariance, output.diagnostics, loop.checkpoint]
        require_distinct_outputs(files, [data])
    design = build_design(data, target, recipe, reading, ranks)
    max_steps = loop.epochs if loop.epochs and loop.lr is None else MAX_STEPS
    with progress_bar("Pass {}", "rows") as progress:
        result = fit_design(
            design,
            device,
            max_steps,
            allow_unconverged=True,
            progress=progress,
            check_every_row=bool(output.diagnostics),
        )
    if loop.lr is not None:
        result = _train(design, result, loop)

    tests = {names: result.test(_terms_in(names, result)) for names in output.test}
    _print(result, recipe, tests, output)
    if report is not None:
        from ..pages.report import report_page

        page = report_page(design, result, _summary(result, tests, caveats=False))
        with replacing(report) as stream:
            stream.write(page.encode())
        say(f"Wrote the report to {report}.")
    if not result.converged and loop.epochs is None:
        if loop.lr:
            advice = "Leave out --lr for the exact answer, or give --epochs to accept where it ends"
        elif result.fit.evidence.status == "stalled":
            advice = advice_when_stalled(result.model.family)
        else:
            advice = f"Give --epochs more than its {MAX_STEPS:,} steps"
        unsaved = ", so no model was saved" if out else ""
        raise ConvergenceError(f"The fit did not converge{unsaved}. {advice}.")
    if output.diagnostics is not None:
        write_diagnostics(design, result.fit, output.diagnostics)
    if output.covariance is not None and ranks.index == 0:
        _write_covariance(result, output.covariance)
    if out is not None and ranks.index == 0:
        result.save(out)
        say(f"Saved the model to {out}.")


def _require_compatible(recipe: Recipe, loop: LoopOptions, output: Outputs) -> None:
    penalised = recipe.l1 or recipe.l2
    plain = family_of(as_cost(recipe.cost)).is_quadratic
    if loop.lr is not None and (penalised or recipe.weights or not plain):
        raise InputError(
            "--lr runs the plain cost, without --cost, --l1, --l2 or --weights. Leave one out."
        )
    if loop.lr is not None and (output.covariance or output.diagnostics):
        raise InputError("--covariance and --diagnostics are of the exact fit. Leave out --lr.")
    if penalised and output.covariance:
        raise InputError("A penalised fit has no covariance matrix. Leave out one or the other.")


def _train(design: Design, exact: TableFit, loop: LoopOptions) -> TableFit:
    settings = asdict(loop) | {"epochs": loop.epochs or DEFAULT_EPOCHS}
    try:
        with progress_bar("Training", "steps") as progress:
            return run_plain_descent(design, exact, **settings, progress=progress)
    except KeyboardInterrupt as interrupt:
        say(f"Interrupted. {interrupt}")
        raise


def _terms_in(names: str, result: TableFit) -> list[str]:
    """Split at the commas outside brackets, unless it is one name."""
    if names in result.fit.names or names in groups_of(result.model.features):
        return [names]
    return [name.strip() for name in re.split(r",(?![^(]*\))", names)]


def _print(result: TableFit, recipe: Recipe, tests: dict[str, JointTest], output: Outputs) -> None:
    """Print the result, with its caveats on stderr. A document carries them itself as well."""
    for caveat in result.caveats:
        say(caveat)
    if output.json:
        show_json(_as_json(result, recipe, tests))
    else:
        is_a_document = output.format in ("markdown", "latex")
        show_summary(_summary(result, tests, caveats=is_a_document), output.format)


def _summary(result: TableFit, tests: dict[str, JointTest], caveats: bool) -> Summary:
    summary = result.summary(caveats=caveats)
    lines = [
        f"Test of {names}: {test.describe()}, p {p_value(test.p)}." for names, test in tests.items()
    ]
    return replace(summary, notes=summary.notes + lines) if result.has_statistics else summary


def _write_covariance(result: TableFit, path: str) -> None:
    terms = result.inference().terms
    classes = result.fit.targets
    matrix = result.fit.covariance()
    names = [f"{of}: {term}" for of in classes for term in terms] if classes else terms
    names = names[-len(matrix) :]  # a reference class has none
    with replacing(path) as stream:
        stream.write(csv_table(["term", *names], [names, *matrix], terminal=False))


def _as_json(result: TableFit, recipe: Recipe, tests: dict[str, JointTest]) -> dict[str, Any]:
    fit = result.fit
    table = result.fit.inference()
    # This factor turns statistics that are unknown into null.
    known = 1.0 if result.has_statistics else math.nan

    def by_class(values: Any) -> Any:
        return dict(zip(fit.targets, values, strict=True)) if fit.targets else values

    def by_term(values: Floats) -> Any:
        each = [dict(zip(fit.names, row, strict=True)) for row in np.atleast_2d(values).tolist()]
        return by_class(each if fit.targets else each[0])

    report: dict[str, Any] = {
        "target": result.model.target,
        "formula": recipe.formula,
        "rows_used": result.rows_used,
        "rows_dropped": result.rows_dropped,
        "missing": result.missing,
        "converged": result.converged,
        "steps": len(result.history),
        "device": str(fit.device),
        "intercept": by_class(result.model.intercept),
        "coefficients": result.model.coefficients,
    }
    for key in ("stderr", "t", "p", "lower", "upper"):
        values = getattr(table, key) * known
        first = int(fit.has_intercept)
        report[f"intercept_{key}"] = by_class(values[..., 0].tolist()) if first else None
        report[key] = by_term(values[..., first:])
    path = fit.path and {
        k: np.asarray(v).tolist() for k, v in vars(fit.path).items() if k != "coef"
    }
    tests = column_tests(result.model, fit, None) | tests
    levels = {
        name: {
            "reference": column.levels[0] if column.reference else None,
            "rows": dict(zip(column.levels, column.counts, strict=True)),
        }
        for name, column in text_columns(result.model).items()
    }
    return report | {
        "cost": str(fit.cost),
        "classes": result.model.classes,
        "l1": fit.l1,
        "l2": fit.l2,
        "path": path,
        "measures": {name: value * known for name, value in fit.measures.items()},
        "weights_are": fit.weights_are,
        "robust": recipe.robust,
        "errors": fit.errors.name,
        "r2": result.r2,
        "adjusted_r2": np.max(fit.adjusted_r2) * known,
        "residual_sd": np.max(fit.residual_sd) * known,
        "f": np.max(table.f) * known,
        "f_p": np.max(table.f_p) * known,
        "log_likelihood": fit.log_likelihood * known,
        "aic": fit.aic * known,
        "bic": fit.bic * known,
        "tests": {name: asdict(test) for name, test in tests.items() if result.has_statistics},
        "levels": levels,
        "seen_once": seen_once(result.model),
        "diagnostics": asdict(result.diagnostics)
        if result.diagnostics and result.has_statistics
        else None,
        "degrees_of_freedom": fit.degrees_of_freedom,
        "condition_number": fit.condition_number,
        "vif": dict(zip(fit.names, fit.vif.tolist(), strict=True)),
        "dependent": fit.dependent,
        "holdout": result.holdout and asdict(result.holdout),
        "notices": result.caveats,
    }
