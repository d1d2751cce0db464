"""Declare the commands and their options."""

from typing import Annotated

import typer

from ..tables.options import ReadOptions, Recipe
from .options import LoopOptions, Outputs, argument, flag, with_flags

app = typer.Typer(
    help="Linear regression by one short SGD loop on autograd, run to the exact answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

MODEL = "The model"
READING = "Reading the file (each is worked out if not given)"
TABLE_HELP = "Text (also compressed), Parquet, Feather, Excel, or a folder of them; - for stdin."
CASE_HELP = "A table, or module:function returning (fn, inputs) and perhaps a formula."
TablePath = Annotated[str, argument(TABLE_HELP, "DATA")]
ModelPath = Annotated[str, argument("A file from fit --out.", "MODEL")]
reads_a_table = with_flags("reading", ReadOptions, READING)


@app.command()
@reads_a_table
@with_flags("outputs", Outputs, "Output")
@with_flags("loop", LoopOptions, "The loop")
@with_flags("recipe", Recipe, MODEL)
def fit(
    data: TablePath,
    recipe: Recipe,
    loop: LoopOptions,
    outputs: Outputs,
    reading: ReadOptions,
    target: Annotated[str | None, flag("The column to predict.", "COL")] = None,
) -> None:
    """Fit one column of a table to the others, or fit a formula."""
    if target is None and recipe.formula is None:
        raise typer.BadParameter("Give --target, the column to predict, or --formula.")
    from .fit import run_fit
    from .launch import launched_ranks

    with launched_ranks().failing_together():
        run_fit(data, target, recipe, reading, loop, outputs)


@app.command()
@reads_a_table
def predict(
    model: ModelPath,
    data: TablePath,
    reading: ReadOptions,
    interval: Annotated[float | None, flag("Add bounds at this level: 0.95.", "X")] = None,
    out: Annotated[str | None, flag("Write here, not to stdout.", "FILE")] = None,
) -> None:
    """Write a table's rows as CSV, with a prediction for each."""
    from .predict import run_predict

    run_predict(model, data, reading, interval, out)


@app.command()
@with_flags("outputs", Outputs, "Output", only=["format"])
def show(model: ModelPath, outputs: Outputs) -> None:
    """Print what a saved model is, with its statistics."""
    from .predict import run_show

    run_show(model, outputs.format)


@app.command()
@reads_a_table
@with_flags("outputs", Outputs, "Output", only=["json"])
@with_flags("recipe", Recipe, MODEL, only=["spellings"])
def gradcheck(
    recipe: Recipe,
    outputs: Outputs,
    reading: ReadOptions,
    case: Annotated[str | None, argument(CASE_HELP, "[DATA | MODULE:FUNCTION]")] = None,
    target: Annotated[str | None, flag("The table's column to predict.", "COL")] = None,
) -> None:
    """Compare the formula, autograd and numerical gradients, by default on the eight houses."""
    from .gradcheck import run_gradcheck

    raise typer.Exit(0 if run_gradcheck(case, target, recipe, reading, outputs.json) else 1)


@app.command()
@reads_a_table
@with_flags("recipe", Recipe, MODEL, ["features", "drop", "categorical", "spellings", "missing"])
def explore(
    out: Annotated[str, flag("Write the page here.", "FILE")],
    recipe: Recipe,
    reading: ReadOptions,
    data: Annotated[str | None, argument("A table.", "[DATA]")] = None,
    target: Annotated[str | None, flag("The column to predict.", "COL")] = None,
) -> None:
    """Write an interactive page on which a line learns your data, or the eight houses."""
    from .explore import run_explore

    run_explore(data, target, recipe, reading, out)


@app.command()
def example() -> None:
    """Work through the eight houses: train, check the gradients, predict."""
    from .example import run_example

    run_example()
