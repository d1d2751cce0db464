"""The commands and their options."""

from typing import Annotated, Any, Literal

import typer

from . import options as shared
from .options import option

app = typer.Typer(
    help="Linear regression by one short SGD loop on autograd, run to the exact answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

MODEL, LOOP, OUTPUT = "The model", "The loop", "Output"
Features = Annotated[list[str] | None, option("Use only these: a,b,c.", MODEL, "COLS")]
Drop = Annotated[list[str] | None, option("Leave these out.", MODEL, "COLS")]
Categorical = Annotated[list[str] | None, option("Numbers that are codes.", MODEL, "COLS")]
Missing = Annotated[
    Literal["drop", "fill"] | None,
    option("Drop rows with a missing number, or fill in the mean.", MODEL),
]
Spellings = Annotated[
    Literal["keep", "merge"] | None,
    option("Whether AA and Aa, or 01 and 1, are two levels or one.", MODEL),
]


@app.command()
def fit(
    data: shared.Data,
    target: Annotated[str, option("The column to predict.", metavar="COL")],
    features: Features = None,
    drop: Drop = None,
    categorical: Categorical = None,
    spellings: Spellings = None,
    degree: Annotated[int, option("Add powers of each number up to this.", MODEL, "N")] = 1,
    intercept: Annotated[bool, option("Whether there is a constant term.", MODEL)] = True,
    l2: Annotated[float, option("Ridge penalty on standardised columns.", MODEL, "X")] = 0.0,
    weights: Annotated[str | None, option("The column of row weights.", MODEL, "COL")] = None,
    missing: Missing = None,
    holdout: Annotated[float, option("Share of rows to test on, not fit.", MODEL, "SHARE")] = 0.0,
    lr: Annotated[
        float | None, option("Run plain gradient descent at this rate.", LOOP, "X")
    ] = None,
    epochs: Annotated[
        int | None, option("Stop after this many, converged or not.", LOOP, "N")
    ] = None,
    batch_size: Annotated[int | None, option("Rows per step, with --lr.", LOOP, "N")] = None,
    momentum: Annotated[float, option("Momentum, with --lr.", LOOP, "X")] = 0.0,
    seed: Annotated[int, option("For shuffling and --holdout.", LOOP, "N")] = 0,
    device: Annotated[str, option("auto, cpu, cuda or cuda:N.", LOOP, "NAME")] = "auto",
    checkpoint: Annotated[
        str | None, option("Save and resume a run with --lr here.", LOOP, "FILE")
    ] = None,
    robust: Annotated[
        Literal["HC1", "HC3"] | None,
        typer.Option(
            help="Errors that allow unequal variances.",
            rich_help_panel=OUTPUT,
            case_sensitive=False,
        ),
    ] = None,
    out: Annotated[str | None, option("Save the model here.", OUTPUT, "FILE")] = None,
    report: Annotated[str | None, option("Write an HTML report here.", OUTPUT, "FILE")] = None,
    as_json: shared.Json = False,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    dates: shared.Dates = None,
    skip_rows: shared.SkipRows = None,
    skip_footer: shared.SkipFooter = None,
) -> None:
    """Fit one column of a table to the others."""
    from ..tables.encode.selection import Recipe
    from ..tables.read.table import ReadOptions
    from .fit import Loop, run_fit
    from .launch import launched_ranks

    recipe = Recipe(
        target=target,
        features=features or (),
        drop=drop or (),
        categorical=categorical or (),
        weights=weights,
        missing=missing,
        spellings=spellings,
        degree=degree,
        intercept=intercept,
        holdout=holdout,
        seed=seed,
    )
    reading = ReadOptions(sheet, encoding, delimiter, decimal, dates, skip_rows, skip_footer)
    loop = Loop(lr, epochs, batch_size, momentum, device, checkpoint)
    outputs: dict[str, Any] = {"robust": robust, "out": out, "report": report, "as_json": as_json}
    with (ranks := launched_ranks()).failing_together():
        run_fit(ranks, data, recipe, reading, loop, l2=l2, **outputs)


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A file from fit --out.", metavar="MODEL")],
    data: shared.Data,
    interval: Annotated[float | None, option("Add bounds at this level: 0.95.", None, "X")] = None,
    out: Annotated[str | None, option("Write here, not to stdout.", None, "FILE")] = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    dates: shared.Dates = None,
    skip_rows: shared.SkipRows = None,
    skip_footer: shared.SkipFooter = None,
) -> None:
    """Write a table's rows as CSV, with a prediction for each."""
    from ..tables.read.table import ReadOptions
    from .predict import run_predict

    reading = ReadOptions(sheet, encoding, delimiter, decimal, dates, skip_rows, skip_footer)
    run_predict(model, data, reading, interval, out)


@app.command()
def gradcheck(
    case: Annotated[
        str | None,
        typer.Argument(
            help="A table, or module:function returning (fn, inputs) and perhaps a formula. "
            "The eight houses if not given.",
            metavar="[DATA | MODULE:FUNCTION]",
        ),
    ] = None,
    target: Annotated[str | None, option("The table's column to predict.", metavar="COL")] = None,
    spellings: Spellings = None,
    as_json: shared.Json = False,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    dates: shared.Dates = None,
    skip_rows: shared.SkipRows = None,
    skip_footer: shared.SkipFooter = None,
) -> None:
    """Compare the formula, autograd and numerical gradients."""
    from ..tables.read.table import ReadOptions
    from .gradcheck import run_gradcheck

    reading = ReadOptions(sheet, encoding, delimiter, decimal, dates, skip_rows, skip_footer)
    raise typer.Exit(0 if run_gradcheck(case, target, reading, as_json, spellings=spellings) else 1)


@app.command()
def explore(
    out: Annotated[str, option("Write the page here.", metavar="FILE")],
    data: Annotated[
        str | None, typer.Argument(help="A table; the eight houses if not given.", metavar="[DATA]")
    ] = None,
    target: Annotated[str | None, option("The column to predict.", metavar="COL")] = None,
    features: Features = None,
    drop: Drop = None,
    categorical: Categorical = None,
    spellings: Spellings = None,
    missing: Missing = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    dates: shared.Dates = None,
    skip_rows: shared.SkipRows = None,
    skip_footer: shared.SkipFooter = None,
) -> None:
    """Write an interactive page on which a line learns your data."""
    from ..tables.read.table import ReadOptions
    from .explore import run_explore

    reading = ReadOptions(sheet, encoding, delimiter, decimal, dates, skip_rows, skip_footer)
    columns = {"features": features or (), "drop": drop or (), "categorical": categorical or ()}
    run_explore(data, target, reading, out, missing=missing, spellings=spellings, **columns)


@app.command()
def example() -> None:
    """Work through the eight houses: train, check the gradients, predict."""
    from .example import run_example

    run_example()
