"""A study's file, and the cells that its grids come to. A setting may list several values to try."""

import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from bigfair.core.console import warn
from bigfair.core.errors import InputError, did_you_mean
from bigfair.inputs.files import read_toml
from bigfair.model.names import BIGFAIR_STUDENT
from bigfair.model.registry import find_model
from bigfair.train.presets import check_settings, unused_by, with_preset
from bigfair.train.settings import SETTING_NAMES, TrainSettings

MOST_CELLS = 2_000
_LONGEST_NAME = 240  # bytes; a file system allows 255, and a cell's files add to its name
_AXES = ("model", "drop_ratio", "seed", "backbone", "student")  # A grid has their plurals.
# Studies are passed around, and running one must not run its author's commands.
_HARMLESS_LAUNCHER = re.compile(
    r"(deepspeed|torchrun)( +--standalone| +--(num_gpus|nproc[-_]per[-_]node|master[-_]port)[ =]\d+)*"
)
# One value of these is a list already, so it takes a list of lists to try several.
_LISTS = ("fields", "context")
_TERM = "loss_terms."

Sweep = dict[str, list[Any]]  # the values to try for each setting
Parsed = TypeVar("Parsed", bound=BaseModel)


class Grid(BaseModel, frozen=True, extra="forbid", strict=True):
    models: list[str] = Field(["plm-nr"], min_length=1)
    backbones: list[str] = []  # none means the preset's
    students: list[str] = Field([BIGFAIR_STUDENT], min_length=1)
    drop_ratios: list[float] = Field([0.0, 0.5], min_length=1)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    preset: str | list[str] | None = None
    settings: dict[str, Any] = {}
    label: str = ""  # tells apart two grids that differ only in their settings


class StudyFile(Grid, frozen=True):
    """What it says of a grid holds for each [[grid]] that does not say otherwise."""

    dataset: str | None = None
    launcher: str | None = None
    published: bool = False
    baseline_drop_ratio: float | None = None  # of the first model; by default its lowest
    max_heavy_loss: float | None = Field(None, ge=0, lt=0.5)
    grid: list[dict[str, Any]] = [{}]


@dataclass(frozen=True)
class Cell:
    """One run."""

    model: str  # with its backbone and its grid's label
    family: str  # the model, with a plugin's student
    variant: str  # as tables name it: the family, with `values`
    values: dict[str, str]  # of the settings that were given as lists
    settings: TrainSettings
    preset: object = field(compare=False)
    overrides: dict[str, Any] = field(compare=False)  # of the preset, which gives `settings`

    @property
    def name(self) -> str:
        return f"{slug(self.variant)}-p{self.settings.drop_ratio:g}-s{self.settings.seed}"

    @property
    def arm(self) -> str:
        return label_of(self.variant, self.settings.drop_ratio)

    @property
    def is_big(self) -> bool:
        return find_model(self.settings.model).reads == "backbone"


def label_of(model: str, drop_ratio: float) -> str:
    return f"{model}, P = {drop_ratio:g}"


def slug(text: str) -> str:
    return "-".join(re.findall(r"[\w.]+", text.lower())).strip(".")


def read_study(path: Path) -> tuple[StudyFile, list[Cell]]:
    study = _parsed(StudyFile, read_toml(path), str(path))
    if study.launcher and not _HARMLESS_LAUNCHER.fullmatch(study.launcher.strip()):
        raise InputError(
            f"{path}: a study's file may launch only deepspeed or torchrun, with a number of GPUs.\n"
            f"If you trust it, remove its launcher, and give --launcher {shlex.quote(study.launcher)}."
        )
    cells: dict[str, Cell] = {}
    for number, own in enumerate(study.grid, 1):
        shared = study.model_dump(include=set(Grid.model_fields))
        grid = _parsed(Grid, shared | own, f"{path}, grid {number}")
        for cell in _cells(grid, study.settings | grid.settings, path):
            if len(cell.name.encode()) > _LONGEST_NAME:
                raise InputError(
                    f"{path}: {cell.name} is too long a name for a folder.\n"
                    'Put long values in grids of their own, each with a short label = "…".'
                )
            if cells.setdefault(cell.name, cell) != cell:
                raise InputError(
                    f"{path}: two cells with different settings would both be {cell.name}.\n"
                    'Put them in grids of their own, and give one a label = "…".'
                )
            if len(cells) > MOST_CELLS:
                raise _too_many(path, "more")
    first = [cell.variant for cell in cells.values()][:1]
    ratios = [cell.settings.drop_ratio for cell in cells.values() if cell.variant in first]
    if study.baseline_drop_ratio not in (None, *ratios):
        raise InputError(
            f"{path}: baseline_drop_ratio must be one of the first model's drop_ratios."
        )
    # Seed by seed, so that a study that is cut short already has every row of its tables.
    return study, sorted(cells.values(), key=lambda cell: cell.settings.seed)


def _cells(grid: Grid, settings: Mapping[str, Any], path: Path) -> Iterator[Cell]:
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    if axis := next((name for name in _AXES if name in settings), None):
        raise InputError(f"{path}: {axis} belongs to the grid. Write {axis}s = […] instead.")
    fixed, sweep = _split_lists({"preset": grid.preset} | settings, path)
    lists = {name: list(dict.fromkeys(getattr(grid, f"{name}s"))) for name in _AXES} | sweep
    # A model is trained once, not once for each value of a setting that it has no use for.
    axes = [
        {name: values for name, values in lists.items() if values and name not in unused_by(model)}
        | {"model": [model]}
        for model in lists["model"]
    ]
    # Counted before any is made, since a few lists can come to billions.
    if (count := sum(math.prod(map(len, own.values())) for own in axes)) > MOST_CELLS:
        raise _too_many(path, f"a grid of {count:,} cells, which is more")
    for own in axes:
        for name in sweep.keys() - own.keys():  # A bad value is refused even where it is not used.
            for value in sweep[name]:
                check_settings({name: value}, path)
        for combination in itertools.product(*own.values()):
            values = dict(zip(own, combination, strict=True))
            swept = {name: _as_text(values[name]) for name in sweep if name in values}
            yield _cell(fixed | values, swept, grid.label, path)


def _cell(settings: Mapping[str, Any], swept: dict[str, str], label: str, path: Path) -> Cell:
    chosen = {name: value for name, value in settings.items() if not name.startswith(_TERM)}
    if terms := {
        n.removeprefix(_TERM): weight for n, weight in settings.items() if n not in chosen
    }:
        chosen["loss_terms"] = terms  # as training takes them
    model = chosen["model"]
    preset = chosen.pop("preset")
    unused = unused_by(chosen["model"])
    check_settings(chosen, path)
    if not chosen["drop_ratio"]:  # There is no student, so all of them share this cell.
        chosen["student"] = BIGFAIR_STUDENT
    used = {name: value for name, value in chosen.items() if name not in unused}
    try:
        whole = with_preset(preset, used)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error

    def named(*more: str) -> str:
        details = ["" if "backbone" in unused else Path(whole.backbone).name, label, *more]
        detail = ", ".join(filter(None, details))
        return f"{model} ({detail})" if detail else str(model)

    student = "" if whole.student == BIGFAIR_STUDENT else whole.student
    variant = named(student, *(f"{name} = {value}" for name, value in swept.items()))
    return Cell(named(), named(student), variant, swept, whole, preset, used)


def _too_many(path: Path, more: str) -> InputError:
    return InputError(
        f"{path} has {more} than the limit of {MOST_CELLS:,} cells. Shorten its lists, or split it."
    )


def _parsed(kind: type[Parsed], values: Mapping[str, Any], place: str) -> Parsed:
    try:
        return kind(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
    if problem["type"] != "extra_forbidden":
        rule = problem["msg"].removeprefix("Input ").removeprefix("List ")
        raise InputError(f"{place}: {name} {rule}, but is {problem['input']!r}.")
    is_setting = name in SETTING_NAMES and name not in _AXES
    close = "" if is_setting else did_you_mean(name, kind.model_fields)
    hint = close or "Settings of a run go under [settings]."
    raise InputError(f"{place}: a study has no key {name}. {hint}")


def _split_lists(settings: dict[str, Any], path: Path) -> tuple[dict[str, Any], Sweep]:
    """The settings that have one value, and the others. Each loss term's weight counts as one."""
    if isinstance(terms := settings.get("loss_terms"), dict):
        settings = settings | {"loss_terms": {}} | {_TERM + name: terms[name] for name in terms}
    fixed, sweep = {}, {}
    for name, given in settings.items():
        if not isinstance(given, list):
            fixed[name] = given
        elif name in _LISTS and not any(isinstance(value, list) for value in given):
            fixed[name] = given
            if len(given) > 1 and any("," in str(value) for value in given):
                warn(
                    f"{path}: {name} = {json.dumps(given)} is one value. Lists in a list are several."
                )
        elif given:
            sweep[name] = list({repr(value): value for value in given}.values())
        else:
            raise InputError(f"{path}: {name} is an empty list. Give it a value, or leave it out.")
    # By name, so that the order of a file's lines does not rename its runs.
    return fixed, dict(sorted(sweep.items()))


def _as_text(value: object) -> str:
    """As tables and folders name it. 3 and 3.0 are one value."""
    if isinstance(value, list):
        return "+".join(map(_as_text, value)) or "none"
    if isinstance(value, dict):
        return _as_text([f"{name} {_as_text(each)}" for name, each in sorted(value.items())])
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")
