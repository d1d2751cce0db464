"""Arguments and options that several commands share."""

from typing import Annotated, Any, Literal

import typer


def option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


READING = "Reading the file (each is worked out if not given)"
DATA_HELP = "Delimited text (also gzipped), Parquet, Excel, or a folder of them; - for stdin."

Data = Annotated[str, typer.Argument(help=DATA_HELP, metavar="DATA", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Sheet = Annotated[str | None, option("The workbook's sheet.", READING, "NAME")]
Encoding = Annotated[str | None, option("Such as utf-8 or cp1250.", READING, "NAME")]
Delimiter = Annotated[str | None, option("One character, or tab or space.", READING, "CHAR")]
Decimal = Annotated[Literal["point", "comma"] | None, option("The decimal mark.", READING)]
Dates = Annotated[Literal["day-first", "month-first"] | None, option("For 01/02/2024.", READING)]
SkipRows = Annotated[int | None, option("Lines above the header.", READING, "N")]
SkipFooter = Annotated[int | None, option("Rows below the data, such as totals.", READING, "N")]
