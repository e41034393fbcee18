"""Where a job's settings come from: flags over a config file over a preset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.core.options import PathOrUri
from bigfair.inputs.files import read_toml
from bigfair.model.registry import find_model, registered
from bigfair.store.location import Location, Place
from bigfair.store.migrations import predates_remedy, retired_recipe, settings_in_use
from bigfair.store.run import RUN, Run
from bigfair.train.settings import TrainSettings

_ONLY_FOR = {
    "backbone": ("backbone", "trainable_layers", "lora_rank", "projection_size"),
    "words": ("embedding_size", "hidden_size", "glove"),
}
_LORA_LR = 1e-4  # Adapters start at zero, and a whole backbone's rate would hardly move them.

# Our own remedy for cold readers. docs/results.md has what it gains.
REMEDY = {"cosine_scale": 6.0, "average_weights": True}
_SMALL_MODELS = {"attention_heads": 20, "lr": 1e-4, "epochs": 3}
# Much of the gain comes as the rate falls, so it never stops early.
_FAST = {"batch_size": 1_024, "fewest_steps": 150, "warmup": 0.1, "patience": 0} | REMEDY

# Each preset has one form for models with a backbone, and one for the small models.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {"backbone": {}, "words": _SMALL_MODELS},
    "fast": {
        "backbone": _FAST | {"lr": 2e-5, "projection_size": 256},
        "words": _SMALL_MODELS | _FAST | {"lr": 6e-4},
    },
    "laptop": {
        "backbone": {
            "backbone": "sentence-transformers/all-MiniLM-L6-v2",
            "trainable_layers": 0,
            "attention_heads": 0,
            "projection_size": 384,
            "lr": 1e-4,
            "patience": 0,
            **REMEDY,
        },
        "words": {
            "embedding_size": 100,
            "hidden_size": 100,
            "attention_heads": 5,
            "lr": 1e-3,
            "patience": 0,
            **REMEDY,
        },
    },
}


def settings_of(run: Run) -> TrainSettings:
    return TrainSettings.of(settings_in_use(run.record.settings))


def resolve_settings(
    preset: str | None, config: PathOrUri | None, flags: Mapping[str, Any], out: Place | None = None
) -> TrainSettings:
    """`out` is the run's folder."""
    file_preset, from_file = _read_settings_file(config)
    chosen = from_file | {name: value for name, value in flags.items() if value is not None}
    begun = Run.open(out) if out is not None and RUN.is_one(Location.of(out)) else None
    return with_preset(preset or file_preset, chosen, begun)


def _read_settings_file(config: PathOrUri | None) -> tuple[object, dict[str, Any]]:
    """The preset that a --config file names, if any, and its settings."""
    values = read_toml(Path(config)) if config else {}
    preset = values.pop("preset", None)
    check_settings(values, config)
    return preset, values


def with_preset(
    preset: object, chosen: Mapping[str, Any], begun: Run | None = None
) -> TrainSettings:
    if begun and retired_recipe(begun.record.settings):  # No preset of today's gives its settings.
        base = settings_of(begun).defining()
    elif preset is None and chosen.get("init_from"):
        # A warm start takes its source's settings, except for the length and --refit.
        inherited = settings_of(Run.open(chosen["init_from"])).defining()
        base = inherited | {"max_steps": None, "eval_every": None, "refit": False}
    elif (name := str(preset or "paper")) in PRESETS:
        base = PRESETS[name][find_model(chosen.get("model", TrainSettings().model)).reads]
        if chosen.get("lora_rank"):
            base = base | {"lr": max(_LORA_LR, base.get("lr", 0))}
        if begun and predates_remedy(begun.record.settings):
            base = {name: value for name, value in base.items() if name not in REMEDY}
        if source := chosen.get("init_from"):  # Its weights are of use only as it scored with them.
            base = base | {"cosine_scale": settings_of(begun or Run.open(source)).cosine_scale}
    else:
        raise InputError(f"there is no preset {name!r}. Choose one of {', '.join(PRESETS)}.")
    if "batch_size" in chosen and base.get("fewest_steps"):  # It is taken as it is given.
        size = TrainSettings.of(chosen).batch_size
        base = base | {"fewest_steps": 0, "lr": TrainSettings.of(base).at_batch(size).lr}
    settings = TrainSettings.of(base | dict(chosen))
    for term in settings.loss_terms:
        registered("loss term", term)
    if registered("student", settings.student) and not settings.drop_ratio:
        raise InputError(f"the student {settings.student} needs a drop_ratio above 0.")
    if chosen.get("context") and not settings.ranker:
        raise InputError("--context names segments for the ranker. Add --ranker.")
    unused = unused_by(settings.model)
    if ignored := [name for name in unused if name in chosen]:
        warn(f"{settings.model} has no use for {', '.join(ignored)}.")
    return TrainSettings(**settings.without(unused))


def unused_by(model: str) -> tuple[str, ...]:
    return _ONLY_FOR["words" if find_model(model).reads == "backbone" else "backbone"]


def recorded(settings: TrainSettings) -> dict[str, Any]:
    """What a run's record keeps of its settings."""
    return settings.without([*unused_by(settings.model), "compile"])


def resolve_score_settings(
    run: Run, config: PathOrUri | None, precision: str | None
) -> TrainSettings:
    """The file may be the one that the run was trained with. Its other settings have no effect."""
    stored = settings_of(run)
    inherited = stored.without(["precision"])
    if stored.cache_folder and not Path(stored.cache_folder).is_dir():
        del inherited["cache_folder"]  # The run was trained on another machine.
    _, from_file = _read_settings_file(config)
    return TrainSettings.of(inherited | from_file | ({"precision": precision} if precision else {}))


def check_settings(values: Mapping[str, Any], file: object) -> None:
    try:
        TrainSettings.of(values)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
