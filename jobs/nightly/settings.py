"""A night's file. docs/reference/nightly.md explains each key."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from bigfair.core.errors import InputError, did_you_mean
from bigfair.inputs.text import read_toml

Text = Annotated[str, Field(min_length=1)]
Words = Annotated[
    list[str],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
]
StepTable = dict[str, Any]  # a command's, which `step_options.py` checks against that command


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
    return did_you_mean(name, known) or "docs/reference/nightly.md lists the keys."


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    """Keys may be spelled as flags are."""
    return {
        key.replace("-", "_"): _with_underscores(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }
