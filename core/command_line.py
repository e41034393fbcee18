"""A command's flags and help, made from its declared options. This module must import quickly."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from bigfair.core.errors import BigfairError, InputError
from bigfair.core.options import (
    Argument,
    Command,
    Field,
    FileSetting,
    OptionError,
    Switch,
    command_of,
    fields_of,
    flag_of,
)

_METAVARS: dict[object, str] = {int: "N", float: "X"}
_JSON = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
# DeepSpeed's launcher adds this flag. It also sets LOCAL_RANK, which is what we read.
LocalRank = Annotated[int, typer.Option("--local_rank", hidden=True)]


def add_command(app: typer.Typer, function: Callable[..., object], name: str | None = None) -> None:
    declared = command_of(function)

    def run(call: typer.Context, **flags: object) -> object:
        options = options_from(call, declared)
        show = (declared.show_json if flags.get("as_json") else declared.show) or (lambda *_: None)
        try:
            result = declared.run(options)
        except BigfairError as error:
            if error.result is not None:  # A failed gate sets the status, and the figures are owed.
                show(error.result, options)
            raise
        show(result, options)
        return result

    parameters = [
        _parameter("call", typer.Context),
        *(_parameter(each.name, _annotation(each), each.default) for each in _flags_of(declared)),
        *([_parameter("as_json", _JSON, False)] if declared.show_json else []),
        _parameter("local_rank", LocalRank, -1),
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    app.command(name or function.__name__, help=declared.summary)(run)


def _flags_of(declared: Command) -> list[Field]:
    return [each for each in fields_of(declared.options) if type(each.option) is not FileSetting]


def options_from(call: Any, declared: Command) -> Any:
    """From a parsed command line. Only what it names counts as given."""
    given = {}
    for each in _flags_of(declared):
        if call.get_parameter_source(each.name).name != "DEFAULT":
            value = list(call.params[each.name]) if each.option.repeats else call.params[each.name]
            given[each.name] = each.option.parse(value) if each.option.parse else value
    try:
        return declared.options.of(given)
    except OptionError as error:
        raise InputError(f"{flag_of(error.name)} {error.complaint}") from None


def _parameter(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> Any:
    kind, shown = inspect.Parameter.KEYWORD_ONLY, None if default in ((), [], "") else default
    return inspect.Parameter(name, kind, default=shown, annotation=annotation)


def _annotation(field: Field) -> Any:
    option = field.option
    kind = list[str] if option.repeats else field.plain_type
    if isinstance(option, Argument):
        return Annotated[kind, typer.Argument(metavar=option.metavar, help=option.help)]
    both = f"{field.flag}/{flag_of(f'no_{field.name}')}"
    return Annotated[
        kind,
        typer.Option(
            *(option.flags or [both if isinstance(option, Switch) else field.flag]),
            help=option.help + (" Repeat for several." if option.repeats else ""),
            metavar=option.metavar or _METAVARS.get(kind),
            envvar=option.envvar,
        ),
    ]
