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
from ..tables.checking.diagnostics import write_diagnostics
from ..tables.describing import groups_of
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
        from ..pages.report.build import report_page

        page = report_page(design, result, _summary(result, tests, caveats=False))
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
    if output.diagnostics is not None:
        write_diagnostics(design, result.fit, output.diagnostics)
    if output.covariance is not None and ranks.index == 0:
        _write_covariance(result, output.covariance)
    if out is not None and ranks.index == 0:
        result.save(out)
        say(f"Saved the model to {out}.")


def _require_compatible(recipe: Recipe, loop: LoopOptions, output: Outputs) -> None:
    penalised = recipe.l1 or recipe.l2
    plain = as_cost(recipe.cost) == squares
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
            return run_literally(design, exact, **settings, progress=progress)
    except KeyboardInterrupt as interrupt:
        say(f"Interrupted. {interrupt}")
        raise


def _terms_in(names: str, result: TableFit) -> list[str]:
    """Split at the commas outside brackets, unless it is one name."""
    if names in result.fit.names or names in groups_of(result.model.features):
        return [names]
    return [name.strip() for name in re.split(r",(?![^(]*\))", names)]


def _print(result: TableFit, recipe: Recipe, tests: dict[str, JointTest], output: Outputs) -> None:
    """What stdout has no place for goes to stderr. A document carries its own caveats."""
    for caveat in result.caveats:
        say(caveat)
    if output.json:
        show_json(as_json(result, recipe, tests))
    else:
        is_a_document = output.format in ("markdown", "latex")
        show_summary(_summary(result, tests, caveats=is_a_document), output.format)


def _summary(result: TableFit, tests: dict[str, JointTest], caveats: bool) -> Summary:
    summary = result.summary(caveats=caveats)
    lines = [
        f"Test of {names}: {test.describe()}, p {p_value(test.p)}." for names, test in tests.items()
    ]
    return replace(summary, notes=summary.notes + lines * result.at_fit)


def _write_covariance(result: TableFit, path: str) -> None:
    terms = result.inference().terms
    classes = result.fit.targets
    matrix = result.fit.covariance()
    names = [f"{of}: {term}" for of in classes for term in terms] if classes else terms
    names = names[-len(matrix) :]  # a reference class has none
    with replacing(path) as stream:
        stream.write(csv_table(["term", *names], [names, *matrix], terminal=False))
