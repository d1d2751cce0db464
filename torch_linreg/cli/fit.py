"""The fit command."""

import re
from dataclasses import asdict, replace

from ..costs import squares
from ..errors import ConvergenceError, InputError
from ..fitting.notes import advice_when_stalled
from ..fitting.request import MAX_STEPS, as_cost
from ..fitting.summary import Summary
from ..stats.joint import JointTest
from ..support.files import replacing, require_distinct_outputs
from ..support.text import p_value
from ..tables.encode.design import Design, build_design
from ..tables.exports import csv_table
from ..tables.fitting import fit_design
from ..tables.literal import run_literally
from ..tables.options import ReadOptions, Recipe
from ..tables.result import TableFit
from .console import progress_bar, say, show_json
from .json_report import as_json
from .launch import launched_device, launched_ranks
from .options import LoopOptions, Outputs
from .show import show_summary

DEFAULT_EPOCHS = 1000


def run_fit(
    data: str,
    target: str | None,
    recipe: Recipe,
    reading: ReadOptions,
    loop: LoopOptions,
    output: Outputs,
) -> None:
    out, report = output.out, output.report
    ranks, device = launched_ranks(), launched_device(loop.device)
    plain = as_cost(recipe.cost) == squares
    if loop.lr is not None and (recipe.l1 or recipe.l2 or recipe.weights or not plain):
        raise InputError(
            "--lr runs the plain cost, without --cost, --l1, --l2 or --weights. Leave one out."
        )
    if ranks.size > 1 and (report or recipe.diagnostics or data == "-"):
        raise InputError(
            "--report, --diagnostics and standard input are for one process. Run without torchrun."
        )
    if ranks.index == 0:
        files = [out, report, output.covariance, recipe.diagnostics, loop.checkpoint]
        require_distinct_outputs(files, [data])
    design = build_design(data, target, recipe, reading, ranks)
    max_steps = loop.epochs if loop.epochs and loop.lr is None else MAX_STEPS
    with progress_bar("Pass {}", "rows") as progress:
        result = fit_design(design, device, max_steps, allow_unconverged=True, progress=progress)
    if loop.lr is not None:
        result = _train(design, result, loop)

    tests = {names: result.test(_terms_in(names, result)) for names in output.test}
    summary = _summary(result, tests)
    for caveat in result.caveats:
        say(caveat)
    if output.json:
        show_json(as_json(result, recipe, tests))
    else:
        show_summary(summary, output.format)
    if report is not None:
        from ..pages.report import report_page

        page = report_page(design, result, summary)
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
    if output.covariance is not None and ranks.index == 0:
        _write_covariance(result, output.covariance)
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


def _terms_in(names: str, result: TableFit) -> list[str]:
    """Split at the commas outside brackets, unless it is one name."""
    if names in result.fit.names or names in result.fit.groups:
        return [names]
    return [name.strip() for name in re.split(r",(?![^(]*\))", names)]


def _summary(result: TableFit, tests: dict[str, JointTest]) -> Summary:
    summary = result.summary(caveats=False)
    status = f"{summary.status[:-1]} ({result.rows_dropped:,} dropped)."
    lines = [f"Test of {names}: {test}, p {p_value(test.p)}." for names, test in tests.items()]
    return replace(summary, status=status, notes=summary.notes + lines * result.at_fit)


def _write_covariance(result: TableFit, path: str) -> None:
    terms, classes = result.inference().terms, result.fit.targets
    matrix = result.fit.covariance()
    names = [f"{of}: {term}" for of in classes for term in terms] if classes else terms
    names = names[-len(matrix) :]  # a reference class has none
    with replacing(path) as stream:
        stream.write(csv_table(["term", *names], [names, *matrix], terminal=False))
