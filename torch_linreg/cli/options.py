"""Make flags from the fields of a dataclass, and spell them in the library's messages."""

import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Literal, TypeAlias, cast, get_args

import typer

from ..errors import InputError, require_count
from ..tables.options import Flexible, Names

Command: TypeAlias = Callable[..., None]

NAMED = Parameter.KEYWORD_ONLY


@dataclass(frozen=True)
class LoopOptions:
    lr: Annotated[float | None, "Run plain gradient descent at this rate.", "X"] = None
    epochs: Annotated[int | None, "Stop after this many, converged or not.", "N"] = None
    batch_size: Annotated[int | None, "Rows per step, with --lr.", "N"] = None
    momentum: Annotated[float, "Momentum, with --lr.", "X"] = 0.0
    device: Annotated[str, "auto, cpu, cuda or cuda:N.", "NAME"] = "auto"
    checkpoint: Annotated[str | None, "Save and resume a run with --lr here.", "FILE"] = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            require_count(self.epochs, "epochs")
        if self.lr is None and (self.batch_size is not None or self.momentum or self.checkpoint):
            raise InputError(
                "--batch-size, --momentum and --checkpoint need --lr. Add it, or leave them out: "
                "the exact fit takes a pass or two."
            )


@dataclass(frozen=True)
class Outputs:
    test: Annotated[Names, "Test that these terms or columns are all zero.", "TERMS"] = ()
    format: Annotated[Literal["text", "csv", "markdown", "latex"], "Of the table."] = "text"
    diagnostics: Annotated[
        str | None, "Write each row's residual, leverage and Cook's distance here.", "FILE"
    ] = None
    covariance: Annotated[str | None, "Write the covariance matrix here, as CSV.", "FILE"] = None
    out: Annotated[str | None, "Save the model here.", "FILE"] = None
    report: Annotated[str | None, "Write an HTML report here.", "FILE"] = None
    json: Annotated[bool, "Print one JSON object and nothing else."] = False

    def __post_init__(self) -> None:
        if self.json and self.format != "text":
            raise InputError("--json and --format each take the whole output. Leave one out.")


def flag(text: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, **more)


def argument(text: str, metavar: str) -> Any:
    return typer.Argument(help=text, metavar=metavar, show_default=False)


def as_flag(name: str, value: object) -> str:
    prefix = "--no-" if value is False else "--"
    spelled = prefix + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return spelled
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{spelled} {shlex.quote(str(each))}" for each in values)


def with_flags(
    name: str, settings: Any, panel: str, only: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command a flag for each field of `settings`, which it takes together as `name`."""
    flags = {}
    for each in fields(settings):
        if only and each.name not in only:
            continue
        kind, text, *placeholder = get_args(each.type)
        default = each.default
        if kind == Names:
            kind = list[str] | None
            default = None
        elif kind is Flexible:
            kind = str | None
            default = None
        metavar = placeholder[0] if placeholder else None
        # A switch that is off by default is named outright, so that it has no --no- form.
        names = [as_flag(each.name, True)] if default is False else []
        about = flag(text, metavar, *names, rich_help_panel=panel, case_sensitive=False)
        hint = cast(Any, Annotated)[kind, about]
        flags[each.name] = Parameter(each.name, NAMED, default=default, annotation=hint)

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            values = {key: given.pop(key) for key in flags}
            chosen = {key: value for key, value in values.items() if value is not None}
            command(**given, **{name: settings(**chosen)})

        own = [p for p in signature(command).parameters.values() if p.name != name]
        vars(run)["__signature__"] = Signature([*own, *flags.values()])
        return run

    return decorate
