"""A night's file. docs/guides/nightly.md explains each key.

Each step's options are checked by its command's own parser before the night begins. So a new option
or gate of a command is one of the night's too, and a typo costs no hour of training.
"""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import fields
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from typer.main import get_command

from bigfair.core.command_line import add_command, options_from
from bigfair.core.errors import InputError, did_you_mean
from bigfair.core.options import command_of
from bigfair.etl.commands import etl_events
from bigfair.evaluate.commands import evaluate
from bigfair.evaluate.options import RunGates
from bigfair.inputs.files import read_toml
from bigfair.store.run import Selection
from bigfair.train.commands import train

USUAL_GATES = {"min_cold_auc": 0.55, "max_unfairness": 0.005, "max_auc_drop": 0.005}

Text = Annotated[str, Field(min_length=1)]
Words = Annotated[
    list[str],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
]
Step = Callable[..., object]  # a command's function
StepTable = dict[str, Any]  # a command's, which `checked_flags` checks against that command

# For each step with a table: stand-ins without which its parser would stop, and the options' names.
_SET_BY_THE_NIGHT: dict[Step, tuple[str, list[str]]] = {
    etl_events: ("--events=x --news=x --out=x", ["events", "news", "out", "until", "check"]),
    train: ("x --out=x", ["dataset", "out", "init_from", "refit", "plugin", "local_rank"]),
    evaluate: (
        "x",
        [
            "runs",
            "dataset",
            "split",
            "out",
            "as_json",
            "baseline",
            "column",
            "checkpoint",
            "plugin",
        ],
    ),
}


class Launchers(BaseModel, frozen=True, extra="forbid", strict=True):
    """All that comes before bigfair's own arguments. With none, it is this Python's bigfair."""

    spark: Words = []
    gpus: Words = []
    one_machine: Words = []


class NightSettings(BaseModel, frozen=True, extra="forbid", strict=True):
    events: Text
    news: Text
    store: Text
    check: bool = True
    check_front_page: bool = True
    refit: bool = False
    keep_nights: int | None = Field(default=None, ge=1)
    keep_versions: int = Field(default=14, ge=1)
    start_from: Text | None = None
    plugins: list[Text] = []
    etl: StepTable = {}
    train: StepTable = {}
    evaluate: StepTable = {}
    launchers: Launchers = Launchers()


def read_settings(file: Path) -> NightSettings:
    values = read_toml(file)
    try:
        return NightSettings(**_with_underscores(values))
    except ValidationError as error:
        # A mistyped key leaves the right one missing, and is the better thing to hear of.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"][: 2 if problem["loc"][0] == "launchers" else 1]]
    key = ".".join(path)
    if key == "production_file":
        raise InputError(f"{file}: remove {key}, and give its path to --take-in once.")
    if problem["type"] == "dict_type":
        raise InputError(f"{file}: {key} should be a table. Write [{key}], and an option a line.")
    if problem["type"] == "extra_forbidden":
        known = (Launchers if path[1:] else NightSettings).model_fields
        raise InputError(f"{file}: there is no key {key}. {key_hint(path[-1], list(known))}")
    if problem["type"] == "missing":
        raise InputError(f'{file} does not say where {key} is. Put {key} = "…" above any [table].')
    rule = problem["msg"].removeprefix("Input ").removeprefix("String ")
    rule = rule.replace("Value error,", "cannot be split into words:")
    raise InputError(f"{file}: {key} {rule}, but is {problem['input']!r}.")


def key_hint(name: str, known: list[str]) -> str:
    return did_you_mean(name, known) or "docs/guides/nightly.md lists the keys."


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    """Keys may be spelled as flags are."""
    return {
        key.replace("-", "_"): _with_underscores(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }


def parser_of(step: Step) -> Any:
    add_command(app := typer.Typer(add_completion=False), step)
    return get_command(app)


def checked_flags(step: Step, table: StepTable, place: str, *more: str) -> tuple[list[str], Any]:
    """A step's table as flags, and the options that its command reads from them."""
    parser, (stand_ins, own) = parser_of(step), _SET_BY_THE_NIGHT[step]
    known = {each.name: each for each in parser.params if each.name not in own}
    for key in table:
        if key in own:
            raise InputError(f"{place}: the night sets {key} itself. Leave it out.")
        if key not in known:
            raise InputError(f"{place} has no option {key}. {key_hint(key, list(known))}")
    flags = [*(flag for key in table for flag in _flags_of(known[key], table[key], place)), *more]
    try:
        call = parser.make_context("", [*stand_ins.split(), *flags], help_option_names=[])
        return flags, options_from(call, command_of(step))
    except Exception as error:  # Typer keeps the class of its usage errors to itself.
        cause = getattr(error, "format_message", error.__str__)()
        raise InputError(f"{place}: {cause}") from None


def _flags_of(option: Any, value: object, place: str) -> Iterator[str]:
    if option.is_flag:
        if not isinstance(value, bool):
            raise InputError(f"{place}: {option.name} should be true or false, but is {value!r}.")
        yield from (option.opts if value else option.secondary_opts)[:1]
        return
    for each in value if isinstance(value, list) and option.multiple else [value]:
        if isinstance(each, bool) or not isinstance(each, str | int | float | date):
            forms = "a text or a number" + (", or a list of them" if option.multiple else "")
            raise InputError(f"{place}: {option.name} should be {forms}, but is {value!r}.")
        yield f"{option.opts[0]}={each}"


class StepOptions:
    def __init__(self, settings: NightSettings, file: Path) -> None:
        self.etl, asked = checked_flags(etl_events, settings.etl, place := f"{file}: [etl]")
        if asked.test_days == 0:
            raise InputError(f"{place}: test_days is 0, which leaves no day to judge a run on.")

        checked_flags(train, settings.train, f"{file}: [train]")

        turned_off = [g.name for g in fields(RunGates) if settings.evaluate.get(g.name) is False]
        table = {k: v for k, v in (USUAL_GATES | settings.evaluate).items() if k not in turned_off}
        self.evaluate, asked = checked_flags(evaluate, table, place := f"{file}: [evaluate]")
        self.scores_front_page = asked.needs_front_page
        try:  # It selects the checkpoint that is judged, and so the one that is shipped.
            self.selection = Selection.of(asked)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if settings.refit and self.selection.max_heavy_loss is not None:
            raise InputError(
                f"{place}: max_heavy_loss chooses a checkpoint, and a refit would ship another. "
                "Leave one of the two out."
            )
