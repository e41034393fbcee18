"""Training settings: flags over a config file over a preset."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.model.registry import find_loss, find_model
from bigfair.store.run import Run
from bigfair.train.step.memory_plan import ACTIVATION_GB

Precision = Literal["auto", "fp32", "fp16", "bf16"]


class TrainSettings(BaseModel, frozen=True, extra="forbid", strict=True, allow_inf_nan=False):
    """The defaults are the paper's Table 3. docs/training.md explains each setting."""

    model: str = "plm-nr"
    backbone: str = "google-bert/bert-base-uncased"
    trainable_layers: int | None = Field(default=None, ge=0)
    attention_heads: int = Field(default=16, ge=0)
    projection_size: int = Field(default=0, ge=0)
    embedding_size: int = Field(default=300, ge=1)
    hidden_size: int = Field(default=400, ge=1)
    glove: str | None = None
    init_from: str | None = None

    drop_ratio: float = Field(default=0.5, ge=0, lt=1)
    drop_to_cold: bool = False
    student_loss: Literal["distillation", "click"] = "distillation"
    cold_weight: float = Field(default=1.0, gt=0, le=1_000)
    popularity: bool = False
    popularity_lr: float = Field(default=3e-3, gt=0)
    loss_terms: dict[str, float] = {}
    dropout: float = Field(default=0.2, ge=0, lt=1)
    optimizer: Literal["adam", "sgd"] = "adam"
    lr: float = Field(default=3e-6, gt=0)
    clip_norm: float = Field(default=1.0, ge=0)
    batch_size: int = Field(default=32, ge=1, le=65_536)
    epochs: int = Field(default=2, ge=1)
    max_steps: int | None = Field(default=None, ge=1)
    eval_every: int | None = Field(default=None, ge=1)
    patience: int = Field(default=3, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    precision: Precision = "auto"

    group_by_user: bool = False
    window: int = Field(default=0, ge=0, le=65_536)
    encoder_lr: float | None = Field(default=None, gt=0)

    zero_stage: int | None = Field(default=None, ge=0, le=3)
    deepspeed_config: str | None = None
    micro_batch_tokens: int | None = Field(default=None, ge=32)
    activation_gb: float = Field(default=ACTIVATION_GB, ge=0)
    cache_gb: float = Field(default=4.0, ge=0)
    cache_folder: str | None = None
    save_minutes: float = Field(default=15.0, ge=0)
    timeout_minutes: float = Field(default=15.0, gt=0)
    log_every: int = Field(default=10, ge=1)

    @property
    def window_steps(self) -> int:
        return max(1, self.window // self.batch_size)

    def defining(self) -> dict[str, Any]:
        """The settings that make a run what it is. A resume may change only the others."""
        return self.model_dump(exclude=set(OPERATIONAL))


OPERATIONAL = (
    "zero_stage",
    "deepspeed_config",
    "micro_batch_tokens",
    "activation_gb",
    "cache_gb",
    "cache_folder",
    "save_minutes",
    "timeout_minutes",
    "log_every",
)
_ONLY_FOR = {
    "backbone": ("backbone", "trainable_layers", "projection_size"),
    "words": ("embedding_size", "hidden_size", "glove"),
}
ARCHITECTURAL = ("model", "attention_heads", *_ONLY_FOR["backbone"], *_ONLY_FOR["words"])

_SMALL_MODELS = {"attention_heads": 20, "lr": 1e-4, "epochs": 3}
# The projection learns at every step, which makes up for much of what the encoder cannot.
_FAST = {"group_by_user": True, "window": 1_024, "projection_size": 256}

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
    preset: str | None, config: Path | None, flags: Mapping[str, Any]
) -> TrainSettings:
    from_file = read_toml(config) if config else {}
    file_preset = from_file.pop("preset", None)
    checked_settings(from_file, str(config))
    chosen = from_file | {name: value for name, value in flags.items() if value is not None}
    return with_preset(preset or file_preset, chosen)


def with_preset(preset: object, chosen: Mapping[str, Any]) -> TrainSettings:
    if preset is None and chosen.get("init_from"):
        # A warm start goes on as its source did, except in how long it runs.
        source = TrainSettings(**Run.open(chosen["init_from"]).record.settings)
        base = source.defining() | {"max_steps": None, "eval_every": None}
    elif (name := str(preset or "paper")) in PRESETS:
        base = PRESETS[name][find_model(chosen.get("model", TrainSettings().model)).reads]
    else:
        raise InputError(f"there is no preset {name!r}. Choose one of {', '.join(PRESETS)}.")
    settings = checked_settings(base | dict(chosen))
    for term in settings.loss_terms:
        find_loss(term)
    if not settings.drop_ratio and (settings.drop_to_cold or settings.student_loss == "click"):
        warn("with drop_ratio 0 there is no student, so drop_to_cold and student_loss do nothing.")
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
            raise InputError(f"{file}: there is no setting {name}. {hint}") from None
        place = f"{file}: {name}" if file else f"--{name.replace('_', '-')}"
        rule = problem["msg"].removeprefix("Input ")
        raise InputError(f"{place} {rule}, but is {problem['input']!r}.") from None
