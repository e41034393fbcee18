"""A study's file, and the cells that its grids come to."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from bigfair.core.errors import InputError
from bigfair.model.registry import find_model
from bigfair.train.settings import (
    TrainSettings,
    checked_settings,
    read_toml,
    unused_by,
    with_preset,
)

MOST_CELLS = 2_000
_AXES = {"model": "models", "backbone": "backbones", "drop_ratio": "drop_ratios", "seed": "seeds"}

Parsed = TypeVar("Parsed", bound=BaseModel)


class Grid(BaseModel, frozen=True, extra="forbid", strict=True):
    models: list[str] = Field(["plm-nr"], min_length=1)
    backbones: list[str] = []  # none means the preset's
    drop_ratios: list[float] = Field([0.0, 0.5], min_length=1)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    preset: str | None = None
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

    variant: str  # the model as tables name it, with its backbone and its grid's label
    settings: TrainSettings

    @property
    def name(self) -> str:
        return f"{slug(self.variant)}-p{self.settings.drop_ratio:g}-s{self.settings.seed}"

    @property
    def is_big(self) -> bool:
        return find_model(self.settings.model).reads == "backbone"


def slug(text: str) -> str:
    return "-".join(re.findall(r"[\w.]+", text.lower())).strip(".")


def read_study(path: Path) -> tuple[StudyFile, list[Cell]]:
    study = _parsed(StudyFile, read_toml(path), str(path))
    cells: dict[str, Cell] = {}
    for number, own in enumerate(study.grid, 1):
        shared = study.model_dump(include=set(Grid.model_fields))
        grid = _parsed(Grid, shared | own, f"{path}, grid {number}")
        for cell in _cells(grid, study.settings | grid.settings, path):
            if cells.setdefault(cell.name, cell) != cell:
                raise InputError(
                    f"{path}: two cells with different settings would both be {cell.name}.\n"
                    'Put them in grids of their own, and give one a label = "…".'
                )
            if len(cells) > MOST_CELLS:
                raise InputError(
                    f"{path} has more than the limit of {MOST_CELLS:,} cells. Split it."
                )
    first = next(iter(cells.values()), None)
    ratios = [
        cell.settings.drop_ratio
        for cell in cells.values()
        if first and cell.variant == first.variant
    ]
    if study.baseline_drop_ratio not in (None, *ratios):
        raise InputError(
            f"{path}: baseline_drop_ratio must be one of the first model's drop_ratios."
        )
    # Seed by seed, so that a study that is cut short already has every row of its tables.
    return study, sorted(cells.values(), key=lambda cell: cell.settings.seed)


def _cells(grid: Grid, settings: Mapping[str, Any], path: Path) -> Iterator[Cell]:
    settings = {name.replace("-", "_"): value for name, value in settings.items()}
    preset = settings.pop("preset", grid.preset)
    if axis := next((name for name in _AXES if name in settings), None):
        raise InputError(f"{path}: {axis} belongs to the grid. Write {_AXES[axis]} = […] instead.")
    for model, ratio, seed in itertools.product(grid.models, grid.drop_ratios, grid.seeds):
        unused = unused_by(model)
        backbones = grid.backbones if "backbone" not in unused else []
        for backbone in [{"backbone": name} for name in backbones] or [{}]:
            chosen = {**settings, **backbone, "model": model, "drop_ratio": ratio, "seed": seed}
            checked_settings(chosen, str(path))
            whole = with_preset(preset, {k: v for k, v in chosen.items() if k not in unused})
            details = ["" if "backbone" in unused else Path(whole.backbone).name, grid.label]
            detail = ", ".join(filter(None, details))
            yield Cell(f"{model} ({detail})" if detail else model, whole)


def _parsed(kind: type[Parsed], values: Mapping[str, Any], place: str) -> Parsed:
    try:
        return kind(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
    if problem["type"] != "extra_forbidden":
        rule = problem["msg"].removeprefix("Input ").removeprefix("List ")
        raise InputError(f"{place}: {name} {rule}, but is {problem['input']!r}.")
    close = difflib.get_close_matches(name, kind.model_fields, 1)
    hint = f"Did you mean {close[0]}?" if close else "Settings of a run go under [settings]."
    raise InputError(f"{place}: a study has no key {name}. {hint}")
