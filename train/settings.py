"""Training settings: flags over a config file over a preset."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.model.backbones.settings import BackboneSettings
from bigfair.model.news.settings import NewsSettings
from bigfair.model.registry import find_loss, find_model
from bigfair.model.users.settings import UserSettings
from bigfair.store.location import Location, Place
from bigfair.store.manifest import Manifest
from bigfair.store.run import RUN, Run, records_in
from bigfair.train.data.settings import StreamSettings
from bigfair.train.distributed.settings import EngineSettings
from bigfair.train.schedule import ScheduleSettings
from bigfair.train.state.settings import ModelSettings
from bigfair.train.step.settings import CompileSettings, LossSettings, MemorySettings


class TrainSettings(
    CompileSettings,
    MemorySettings,
    ScheduleSettings,
    EngineSettings,
    LossSettings,
    StreamSettings,
    ModelSettings,
    frozen=True,
):
    """Each group lies beside the code that uses it, and users see one flat list.

    The defaults are the paper's Table 3. docs/training.md explains each setting.
    """

    def defining(self) -> dict[str, Any]:
        """The settings that make a run what it is. A resume may change only the others."""
        return self.model_dump(exclude=set(OPERATIONAL))

    def keeping_mix_of(self, stored: "TrainSettings") -> "TrainSettings":
        """Unless these name a popularity mix, a run that has begun keeps its own."""
        has_mix = self.popularity or (self.ranker and stored.popularity)
        mix = (self.popularity_mix or stored.popularity_mix) if has_mix else None
        return self.model_copy(update={"popularity": has_mix, "popularity_mix": mix})

    def with_mix_for_ranker(self, manifest: Manifest) -> "TrainSettings":
        """Beside a popularity mix, the language model learns only what counts cannot tell.

        The mix reads views, so it stays out where those were made up.
        """
        is_wanted = self.ranker and manifest.popularity is not None and not manifest.is_sampled
        return self.model_copy(update={"popularity": self.popularity or is_wanted})

    def with_popularity_lr_for_batch(self) -> "TrainSettings":
        """The adaptive mix has as far to go in a large batch's fewer steps."""
        factor = min(max(self.batch_size / _USUAL_BATCH, 1), _MOST_POPULARITY_LR_FACTOR)
        return self.model_copy(update={"popularity_lr": factor * self.popularity_lr})

    def recorded(self) -> dict[str, Any]:
        """What a run's record keeps of them."""
        return self.model_dump(exclude={*unused_by(self.model), *CompileSettings.model_fields})


OPERATIONAL = (
    *MemorySettings.model_fields,
    *CompileSettings.model_fields,
    "zero_stage",
    "deepspeed_config",
    "timeout_minutes",
    "save_minutes",
    "log_every",
)
_ONLY_FOR = {
    "backbone": ("backbone", "trainable_layers", "lora_rank", "projection_size"),
    "words": ("embedding_size", "hidden_size", "glove"),
}
ARCHITECTURAL = (
    "model",
    *BackboneSettings.model_fields,
    *NewsSettings.model_fields,
    *UserSettings.model_fields,
)

_USUAL_BATCH = 32
_MOST_POPULARITY_LR_FACTOR = 8
_LORA_LR = 1e-4  # Adapters start from nothing, and a whole backbone's rate would leave them there.

_SMALL_MODELS = {"attention_heads": 20, "lr": 1e-4, "epochs": 3}
# Smaller shares and windows are faster still, and cost AUC in short runs.
_FAST = {"backward_share": 0.6, "projection_size": 256}
# What `fast` meant before there was a backward share. A run that began so goes on so.
_FORMER_FAST: dict[str, Any] = {"group_by_user": True, "window": 1_024, "projection_size": 256}

# Each preset has one form for models with a backbone, and one for the small models.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {"backbone": {}, "words": _SMALL_MODELS},
    # A small model's encoder is cheap, and its rare words need more updates than windows give.
    "fast": {"backbone": _FAST, "words": _SMALL_MODELS | {"group_by_user": True}},
    "laptop": {
        "backbone": {
            "backbone": "sentence-transformers/all-MiniLM-L6-v2",
            "trainable_layers": 0,
            "attention_heads": 0,
            "projection_size": 384,
            "lr": 1e-4,
            "patience": 0,
        },
        "words": {
            "embedding_size": 100,
            "hidden_size": 100,
            "attention_heads": 5,
            "lr": 1e-3,
            "patience": 0,
        },
    },
}


def resolve_settings(
    preset: str | None, config: Path | None, flags: Mapping[str, Any], out: Place | None = None
) -> TrainSettings:
    """`out` is the run's place, where one may have begun already."""
    file_preset, from_file = read_config(config)
    chosen = from_file | {name: value for name, value in flags.items() if value is not None}
    return with_preset(preset or file_preset, chosen, out is not None and has_former_recipe(out))


def has_former_recipe(run: Place) -> bool:
    folder = Location.of(run)
    record = records_in(folder).current() if RUN.is_one(folder) else None
    return record is not None and "backward_share" not in record.settings


def read_config(config: Path | None) -> tuple[object, dict[str, Any]]:
    """The preset that a --config file names, if any, and its settings."""
    values = read_toml(config) if config else {}
    preset = values.pop("preset", None)
    checked_settings(values, str(config))
    return preset, values


def with_preset(
    preset: object, chosen: Mapping[str, Any], former_recipe: bool = False
) -> TrainSettings:
    if preset is None and chosen.get("init_from"):
        # A warm start goes on as its source did, except in how long it runs and in being a refit.
        source = TrainSettings(**Run.open(chosen["init_from"]).record.settings)
        base = source.defining() | {"max_steps": None, "eval_every": None, "refit": False}
    elif (name := str(preset or "paper")) in PRESETS:
        base = PRESETS[name][find_model(chosen.get("model", TrainSettings().model)).reads]
        if former_recipe and base is _FAST:
            base = _FORMER_FAST
        if chosen.get("lora_rank"):
            base = {"lr": _LORA_LR} | base
    else:
        raise InputError(f"there is no preset {name!r}. Choose one of {', '.join(PRESETS)}.")
    settings = checked_settings(base | dict(chosen))
    for term in settings.loss_terms:
        find_loss(term)
    if not settings.drop_ratio and (settings.drop_to_cold or settings.student_loss == "click"):
        warn("with drop_ratio 0 there is no student, so drop_to_cold and student_loss do nothing.")
    if chosen.get("popularity_mix") and not (settings.popularity or settings.ranker):
        warn("without --popularity, popularity_mix does nothing.")
    if chosen.get("context") and not settings.ranker:
        raise InputError("--context names segments for the ranker. Add --ranker.")
    unused = unused_by(settings.model)
    if ignored := [name for name in unused if name in chosen]:
        warn(f"{settings.model} has no use for {', '.join(ignored)}.")
    return TrainSettings(**settings.model_dump(exclude=set(unused)))


def unused_by(model: str) -> tuple[str, ...]:
    return _ONLY_FOR["words" if find_model(model).reads == "backbone" else "backbone"]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is not TOML in UTF-8: {error}.\nWrite one setting a line, as in lr = 1e-4."
        ) from error
    return {name.lower().replace("-", "_"): value for name, value in values.items()}


def checked_settings(values: Mapping[str, Any], file: str | None = None) -> TrainSettings:
    try:
        return TrainSettings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, TrainSettings.model_fields, 1)
            hint = f"Did you mean {close[0]}?" if close else "docs/training.md lists the settings."
            place = f"{file}: " if file else ""
            raise InputError(f"{place}there is no setting {name}. {hint}") from None
        place = f"{file}: {name}" if file else f"--{name.replace('_', '-')}"
        rule = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise InputError(f"{place} {rule}, but is {problem['input']!r}.") from None
