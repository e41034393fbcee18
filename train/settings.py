"""Every training setting, in groups by the code that uses them. This module must import quickly.

Users see one flat list. The defaults are the paper's Table 3, and `presets.py` has the others.
"""

import math
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self, get_args

from bigfair.core.options import FileSetting, Option, Options, Switch, listed
from bigfair.core.uris import split_secret
from bigfair.model.names import BIGFAIR_STUDENT, UserEncoderName

USUAL_BATCH = 32
_FIELDS = ("title", "abstract", "category")


def _fields_in_one_order(value: object) -> list[str]:
    """From a list, or from names between commas."""
    names = re.findall(r"\w+", str(value).lower())
    if "title" not in names or set(names) - set(_FIELDS):
        raise ValueError("should be title, and besides it abstract, category or both")
    return [name for name in _FIELDS if name in names]


def _without_secret(value: object) -> object:
    """Settings are stored and compared. `Location.of` keeps the secret for this process."""
    if not (isinstance(value, str) and split_secret(value)[1]):
        return value
    from bigfair.store.location import Location

    return Location.of(value).uri


def _finite(weights: object) -> object:
    values = weights.values() if isinstance(weights, dict) else ()
    if any(isinstance(each, float) and not math.isfinite(each) for each in values):
        raise ValueError("should be finite numbers")
    return weights


def _one_or_many(value: object) -> object:
    return listed(value) if isinstance(value, str | tuple) else value


@dataclass(frozen=True, kw_only=True)
class ArchitectureSettings(Options):
    """The shape of the model."""

    model: Annotated[str, Option("plm-nr, naml, lstur, nrms or a plugin's.", "NAME")] = "plm-nr"
    backbone: Annotated[
        str, Option("A Hugging Face text model, perhaps as NAME@REVISION, or its folder.", "NAME")
    ] = "google-bert/bert-base-uncased"
    trainable_layers: Annotated[
        int | None, Option("Tune only the top N layers. The others run once for each title.", ge=0)
    ] = None
    lora_rank: Annotated[
        int, Option("Tune those layers by adapters of this rank.", ge=0, le=1_024)
    ] = 0
    fields: Annotated[
        list[str] | None,
        Option(
            "What is read of an article. By default the title, and for NAML the category too.",
            "title,abstract,category",
            convert=_fields_in_one_order,
        ),
    ] = None
    attention_heads: Annotated[
        int, FileSetting("For PLM-NR, 0 leaves out the self-attention above the backbone.", ge=0)
    ] = 16
    projection_size: Annotated[
        int, FileSetting("The size of PLM-NR's last linear map. 0 leaves it out.", ge=0)
    ] = 0
    embedding_size: Annotated[
        int, FileSetting("The size of a small model's word vectors.", ge=1)
    ] = 300
    hidden_size: Annotated[int, FileSetting("The size of a small model's news vectors.", ge=1)] = (
        400
    )
    glove: Annotated[str | None, Option("Word vectors for the small models.", "FILE")] = None
    user_encoder: Annotated[
        UserEncoderName | None,
        Option(f"One of {', '.join(get_args(UserEncoderName))}. By default the model's.", "NAME"),
    ] = None
    interests: Annotated[
        int, FileSetting("The vectors that miner keeps for a user.", ge=1, le=64)
    ] = 8
    history_length: Annotated[
        int,
        FileSetting("The latest clicks that the model reads. A dataset keeps 50.", ge=1, le=50),
    ] = 50
    cosine_scale: Annotated[
        float, FileSetting("Score by the cosine times this. 0: by the dot product.", ge=0, le=100)
    ] = 0.0

    @property
    def reads_abstracts(self) -> bool:
        return "abstract" in (self.fields or ())


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Options):
    """What ranks beside the network, and where its weights start."""

    ranker: Annotated[
        bool, Switch("Rank by boosted trees over all signals, and the model's interest.")
    ] = False
    context: Annotated[
        list[str],
        Option("A segment that the ranker reads.", "SEGMENT", repeats=True, convert=_one_or_many),
    ] = field(default_factory=list)
    popularity: Annotated[
        bool, Switch("Mix each candidate's recent popularity into its score.")
    ] = False
    dropout: Annotated[float, Option("The dropout of all that is tuned.", ge=0, lt=1)] = 0.2
    init_from: Annotated[
        str | None,
        Option(
            "Start from this run's selected checkpoint. Without --preset, its settings carry over.",
            "RUN",
            convert=_without_secret,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class StreamSettings(Options):
    """Which samples a step gets, and what the student sees of them."""

    batch_size: Annotated[int, Option("Samples a step, over all ranks.", ge=1, le=65_536)] = 32
    fewest_steps: Annotated[
        int,
        FileSetting(
            "The batch is halved, down to 32, until an epoch has this many steps. The learning "
            "rate falls with the batch's cube root.",
            ge=0,
        ),
    ] = 0
    seed: Annotated[int, Option("Fixes order, non-clicks, drops and dropout.", ge=0, lt=2**63)] = 0
    last_days: Annotated[int | None, Option("Train only on the latest N training days.", ge=1)] = (
        None
    )
    refit: Annotated[
        bool, Switch("Train on the validation and test days too, with no validation.")
    ] = False
    non_clicks: Annotated[
        int, FileSetting("The non-clicks that each click is set against.", ge=1, le=100)
    ] = 4
    student: Annotated[
        str, FileSetting("Who chooses the student's clicks: bigfair, or a plugin's name.")
    ] = BIGFAIR_STUDENT
    drop_ratio: Annotated[float, Option("BigFair's P. 0 turns it off.", ge=0, lt=1)] = 0.5


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Options):
    """What a step minimizes, and how the weights are updated."""

    loss_terms: Annotated[
        dict[str, float], FileSetting("The weight of each plugin's loss term.", convert=_finite)
    ] = field(default_factory=dict)
    optimizer: Annotated[Literal["adam", "sgd"], FileSetting("adam or sgd.")] = "adam"
    lr: Annotated[float, Option("The learning rate.", gt=0)] = 3e-6
    weight_decay: Annotated[
        float,
        Option("AdamW's decay, of all but biases, gains and the popularity mix.", ge=0, le=10),
    ] = 0.0
    popularity_lr: Annotated[float, FileSetting("The popularity mix's learning rate.", gt=0)] = 3e-3
    clip_norm: Annotated[
        float, FileSetting("The gradient's largest norm. 0: no clipping.", ge=0)
    ] = 1.0
    average_weights: Annotated[
        bool, FileSetting("Checkpoints hold a running mean of the weights, mostly of recent steps.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Options):
    """How long a run trains, how its rate moves, and when it validates, saves and logs."""

    epochs: Annotated[int, Option("Passes over the training samples.", ge=1)] = 2
    max_steps: Annotated[int | None, Option("Stop here at the latest.", ge=1)] = None
    warmup: Annotated[
        float,
        Option(
            "The learning rate rises over this share of the steps, then falls. 0: it is constant.",
            "SHARE",
            ge=0,
            lt=1,
        ),
    ] = 0.0
    eval_every: Annotated[
        int | None,
        Option("Steps between validations. By default a fifth of an epoch, or 30,000.", ge=1),
    ] = None
    patience: Annotated[int, Option("Stop after N validations without gain. 0: never.", ge=0)] = 3
    save_minutes: Annotated[float, FileSetting("Minutes between saved states.", ge=0)] = 15.0
    log_every: Annotated[
        int,
        FileSetting("Steps for each entry of the metrics log. Only then are losses read.", ge=1),
    ] = 10


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Options):
    """The precision, what DeepSpeed does, and whether the step is replayed."""

    precision: Annotated[
        Literal["auto", "fp32", "fp16", "bf16"],
        Option("auto is fp16 on a GPU, and fp32 on a CPU.", "auto|fp32|fp16|bf16"),
    ] = "auto"
    timeout_minutes: Annotated[
        float, FileSetting("Minutes until a silent rank counts as lost.", gt=0)
    ] = 15.0
    zero_stage: Annotated[
        int | None, Option("By default 2, or 0 in one CPU process.", "0..3", ge=0, le=3)
    ] = None
    deepspeed_config: Annotated[
        str | None, Option("JSON to merge into ours, for offload or the loss scaler.", "FILE")
    ] = None
    compile: Annotated[
        bool, Switch("Replay the step as CUDA graphs, after checking them against the plain step.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Options):
    """The memory that a step may take."""

    micro_batch_tokens: Annotated[
        int | None,
        FileSetting(
            "Tokens encoded at a time. By default 16,384 on a GPU, 2,048 on a CPU and 65,536 for "
            "small models. A large backbone gets as many as activation_gb holds.",
            ge=32,
        ),
    ] = None
    activation_gb: Annotated[
        float | None,
        FileSetting(
            "Micro-batches beyond this are recomputed in the backward pass. By default 70% of what "
            "a GPU has left, and 10 on a CPU, but at most a quarter of its memory for all ranks.",
            ge=0,
        ),
    ] = None
    cache_gb: Annotated[
        float,
        FileSetting(
            "Holds the frozen layers' output in the device's precision, most used titles first.",
            ge=0,
        ),
    ] = 4.0
    cache_folder: Annotated[
        str | None,
        FileSetting("Keeps that cache on disk, for other jobs with the same layers and titles."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    ArchitectureSettings,
    ModelSettings,
    StreamSettings,
    OptimizerSettings,
    ScheduleSettings,
    EngineSettings,
    MemorySettings,
):
    NOUN = "setting"

    def without(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in names}

    def fitted_to(self, samples: int) -> Self:
        """With the batch and the rate that `fewest_steps` leaves for an epoch of that many."""
        size = self.batch_size
        while size >= 2 * USUAL_BATCH and samples < size * self.fewest_steps:
            size //= 2
        return self.at_batch(size)

    def at_batch(self, size: int) -> Self:
        return replace(self, batch_size=size, lr=self.lr * (size / self.batch_size) ** (1 / 3))

    def defining(self) -> dict[str, Any]:
        """The settings that make a run what it is. A resume may change only the others."""
        return self.without(OPERATIONAL)


SETTING_NAMES = tuple(each.name for each in fields(TrainSettings))
ARCHITECTURAL = tuple(each.name for each in fields(ArchitectureSettings))
OPERATIONAL = (
    *(each.name for each in fields(MemorySettings)),
    "compile",
    "zero_stage",
    "deepspeed_config",
    "timeout_minutes",
    "save_minutes",
    "log_every",
)
