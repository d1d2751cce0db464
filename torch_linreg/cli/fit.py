"""The fit command."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from ..errors import ConvergenceError, InputError
from ..fitting.fit import MAX_STEPS
from ..fitting.summary import Summary, status_line
from ..stats.variances import Robust
from ..support.devices import choose_device
from ..support.files import replacing, require_distinct_outputs
from ..support.text import Grid, number
from ..tables.encode.design import Design
from ..tables.fitting import TableFit, fit_design
from ..tables.literal import LiteralRun, run_literally
from ..tables.options import ReadOptions, Recipe
from .console import progress_bar, say, show, show_json
from .launch import launched_device, launched_ranks
from .options import LoopOptions

DEFAULT_EPOCHS = 1000


def run_fit(
    data: str,
    target: str,
    recipe: Recipe,
    loop: LoopOptions,
    reading: ReadOptions,
    l2: float,
    robust: Robust,
    out: str | None,
    report: str | None,
    as_json: bool,
) -> None:
    ranks, device = launched_ranks(), launched_device(loop.device)
    choose_device(device, torch.device("cpu"), worth_a_gpu=False)  # refused before any reading
    if loop.lr is not None and (l2 or recipe.weights):
        raise InputError("--lr runs the plain cost, without --l2 or --weights. Leave one out.")
    if ranks.size > 1 and (report or data == "-"):
        raise InputError("--report and standard input are for one process. Run without torchrun.")
    if ranks.index == 0:
        require_distinct_outputs([out, report, loop.checkpoint], [data])
    design = Design(data, target, recipe, reading, ranks)
    max_steps = loop.epochs if loop.epochs and loop.lr is None else MAX_STEPS
    with progress_bar("Pass {}", "rows") as progress:
        result = fit_design(design, l2, device, max_steps, True, progress)
    run = None if loop.lr is None else _train(design, result, loop)
    result = run.result if run else result
    converged = run.converged if run else result.fit.converged

    for notice in _notices(result, run):
        say(notice)
    if as_json:
        show_json(_as_json(result, run, robust))
    else:
        show(_summary(result, run, robust))
    if report is not None:
        _write_report(report, design, result, run, robust)
    if not converged and loop.epochs is None:
        raise ConvergenceError(
            f"The fit did not converge{', so no model was saved' if out else ''}. "
            + (
                "Leave out --lr for the exact answer, or give --epochs to accept where it ends."
                if run
                else "The columns are too nearly dependent: --drop some, or add a small --l2."
            )
        )
    if out is not None and ranks.index == 0:
        result.save(out)
        say(f"Saved the model to {out}.")


@contextmanager
def _saying_why_it_stopped() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        say(f"Interrupted. {interrupt}")
        raise


def _train(design: Design, exact: TableFit, loop: LoopOptions) -> LiteralRun:
    with _saying_why_it_stopped(), progress_bar("Training", "steps") as progress:
        return run_literally(
            design,
            exact,
            lr=loop.lr,
            epochs=loop.epochs or DEFAULT_EPOCHS,
            batch_size=loop.batch_size,
            momentum=loop.momentum,
            checkpoint=loop.checkpoint,
            progress=progress,
        )


def _notices(result: TableFit, run: LiteralRun | None) -> list[str]:
    unfinished = ["No standard errors, tests or intervals: the fit has not converged."]
    return result.notices + (unfinished if run and not run.converged else result.fit.notes)


def _summary(result: TableFit, run: LiteralRun | None, robust: Robust) -> Summary:
    """Its notes are those that `_notices` lacks."""
    fit, summary = result.fit, result.fit.summary(robust=robust)
    grid, status = summary.grids[0], summary.status
    if run:
        status = status_line(
            "Converged" if run.converged else "Not converged",
            len(run.history),
            fit.device,
            fit.rows_used,
        )
    if run and not run.converged:
        reached = [result.model.intercept] * fit.has_intercept + result.model.line.coef[0].tolist()
        rows = [
            [row[0], f"{value:.7g}", row[1]] for row, value in zip(grid.rows, reached, strict=True)
        ]
        footer = f"R² {number(run.r2, '.6f')}, and {number(fit.r2, '.6f')} at the minimum"
        grid = Grid(["", "coefficient", "at the minimum"], rows, footer=footer)
    notes = [str(result.holdout)] * bool(result.holdout) + summary.notes[len(fit.notes) :]
    return Summary([grid], f"{status[:-1]} ({result.rows_dropped:,} dropped).", notes)


def _write_report(
    path: str, design: Design, result: TableFit, run: LiteralRun | None, robust: Robust
) -> None:
    from ..pages.report import report_page

    summary = _summary(result, run, robust)
    summary = replace(summary, notes=_notices(result, run) + summary.notes)
    page = report_page(design, result, run.history if run else result.fit.history, summary, robust)
    with replacing(path) as stream:
        stream.write(page.encode())
    say(f"Wrote the report to {path}.")


def _as_json(result: TableFit, run: LiteralRun | None, robust: Robust) -> dict[str, Any]:
    fit, table = result.fit, result.fit.inference(robust=robust)
    known = math.nan if run and not run.converged else 1.0  # the statistics are the minimum's
    report: dict[str, Any] = {
        "target": result.model.target,
        "rows_used": result.rows_used,
        "rows_dropped": result.rows_dropped,
        "missing": result.missing,
        "converged": run.converged if run else fit.converged,
        "steps": len(run.history) if run else fit.steps,
        "device": str(fit.device),
        "intercept": result.model.intercept,
        "coefficients": result.model.coefficients,
    }
    for key in ("stderr", "t", "p", "lower", "upper"):
        values = (getattr(table, key) * known).tolist()
        report[f"intercept_{key}"] = values.pop(0) if fit.has_intercept else None
        report[key] = dict(zip(fit.names, values, strict=True))
    return report | {
        "robust": robust,
        "r2": run.r2 if run else fit.r2,
        "adjusted_r2": fit.adjusted_r2 * known,
        "residual_sd": fit.residual_sd * known,
        "f": table.f * known,
        "f_p": table.f_p * known,
        "degrees_of_freedom": fit.degrees_of_freedom,
        "condition_number": fit.condition_number,
        "vif": dict(zip(fit.names, fit.vif.tolist(), strict=True)),
        "dependent": fit.dependent,
        "holdout": result.holdout and asdict(result.holdout),
        "notices": _notices(result, run),
    }
