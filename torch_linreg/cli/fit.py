"""The fit command."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..costs import squares
from ..errors import ConvergenceError, InputError
from ..fitting.notes import advice_when_stalled
from ..fitting.request import MAX_STEPS, as_cost
from ..fitting.summary import Summary
from ..stats.variances import Robust
from ..support.files import replacing, require_distinct_outputs
from ..support.tensors import Floats
from ..tables.encode.design import Design, build_design
from ..tables.fitting import fit_design
from ..tables.literal import run_literally
from ..tables.options import ReadOptions, Recipe
from ..tables.result import TableFit
from .console import progress_bar, say, show, show_json
from .launch import launched_device, launched_ranks
from .options import LoopOptions, Outputs

DEFAULT_EPOCHS = 1000


def run_fit(
    data: str,
    target: str | None,
    recipe: Recipe,
    reading: ReadOptions,
    loop: LoopOptions,
    output: Outputs,
) -> None:
    robust, out, report = output.robust, output.out, output.report
    ranks, device = launched_ranks(), launched_device(loop.device)
    plain = as_cost(recipe.cost) == squares
    if loop.lr is not None and (recipe.l1 or recipe.l2 or recipe.weights or not plain):
        raise InputError(
            "--lr runs the plain cost, without --cost, --l1, --l2 or --weights. Leave one out."
        )
    if robust == "HC3" and not plain:
        raise InputError("--robust HC3 is for the squared cost. Give HC0 or HC1.")
    if ranks.size > 1 and (report or data == "-"):
        raise InputError("--report and standard input are for one process. Run without torchrun.")
    if ranks.index == 0:
        require_distinct_outputs([out, report, loop.checkpoint], [data])
    design = build_design(data, target, recipe, reading, ranks)
    max_steps = loop.epochs if loop.epochs and loop.lr is None else MAX_STEPS
    with progress_bar("Pass {}", "rows") as progress:
        result = fit_design(design, device, max_steps, allow_unconverged=True, progress=progress)
    if loop.lr is not None:
        result = _train(design, result, loop)

    for caveat in result.caveats:
        say(caveat)
    if output.json:
        show_json(_as_json(result, robust))
    else:
        show(_summary(result, robust))
    if report is not None:
        from ..pages.report import report_page

        page = report_page(design, result, _summary(result, robust), robust)
        with replacing(report) as stream:
            stream.write(page.encode())
        say(f"Wrote the report to {report}.")
    if not result.converged and loop.epochs is None:
        if loop.lr:
            advice = "Leave out --lr for the exact answer, or give --epochs to accept where it ends"
        elif result.fit.evidence.status == "stalled":
            advice = advice_when_stalled(result.fit.cost)
        else:
            advice = f"Give --epochs more than its {MAX_STEPS:,} steps"
        unsaved = ", so no model was saved" if out else ""
        raise ConvergenceError(f"The fit did not converge{unsaved}. {advice}.")
    if out is not None and ranks.index == 0:
        result.save(out)
        say(f"Saved the model to {out}.")


def _train(design: Design, exact: TableFit, loop: LoopOptions) -> TableFit:
    settings = asdict(loop) | {"epochs": loop.epochs or DEFAULT_EPOCHS}
    try:
        with progress_bar("Training", "steps") as progress:
            return run_literally(design, exact, **settings, progress=progress)
    except KeyboardInterrupt as interrupt:
        say(f"Interrupted. {interrupt}")
        raise


def _summary(result: TableFit, robust: Robust) -> Summary:
    summary = result.summary(robust=robust, caveats=False)
    return replace(summary, status=f"{summary.status[:-1]} ({result.rows_dropped:,} dropped).")


def _as_json(result: TableFit, robust: Robust) -> dict[str, Any]:
    fit, table = result.fit, result.fit.inference(robust=robust)
    known = 1.0 if result.at_fit else math.nan

    def by_class(values: Any) -> Any:
        return dict(zip(fit.targets, values, strict=True)) if fit.targets else values

    def by_term(values: Floats) -> Any:
        each = [dict(zip(fit.names, row, strict=True)) for row in np.atleast_2d(values).tolist()]
        return by_class(each if fit.targets else each[0])

    report: dict[str, Any] = {
        "target": result.model.target,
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
        values, first = getattr(table, key) * known, int(fit.has_intercept)
        report[f"intercept_{key}"] = by_class(values[..., 0].tolist()) if first else None
        report[key] = by_term(values[..., first:])
    path = fit.path and {
        k: np.asarray(v).tolist() for k, v in vars(fit.path).items() if k != "coef"
    }
    return report | {
        "cost": str(fit.cost),
        "classes": result.model.classes,
        "l1": fit.l1,
        "l2": fit.l2,
        "path": path,
        "measures": {name: value * known for name, value in fit.measures.items()},
        "robust": robust,
        "r2": result.r2,
        "adjusted_r2": np.max(fit.adjusted_r2) * known,
        "residual_sd": np.max(fit.residual_sd) * known,
        "f": np.max(table.f) * known,
        "f_p": np.max(table.f_p) * known,
        "degrees_of_freedom": fit.degrees_of_freedom,
        "condition_number": fit.condition_number,
        "vif": dict(zip(fit.names, fit.vif.tolist(), strict=True)),
        "dependent": fit.dependent,
        "holdout": result.holdout and asdict(result.holdout),
        "notices": result.caveats,
    }
