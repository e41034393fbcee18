"""The commands that need torch."""

import os
from pathlib import Path
from typing import Annotated

import typer

from bigfair.core.console import say
from bigfair.core.errors import InputError
from bigfair.core.options import (
    CheckpointStep,
    ColdThreshold,
    DatasetArgument,
    MaxHeavyLoss,
    OtherDataset,
    Plugins,
    RunArgument,
    Split,
    option,
)

Precision = Annotated[
    str | None, option("By default the run's on a GPU, and fp32 on a CPU.", "fp32|fp16|bf16")
]
ScoreConfig = Annotated[
    Path | None, option("cache_gb, micro_batch_tokens and the like, as for train.", "FILE.toml")
]


def train(
    context: typer.Context,
    dataset: DatasetArgument,
    out: Annotated[str, option("The run's folder or URI. An unfinished run resumes.", "RUN")],
    preset: Annotated[str | None, option("By default paper.", "paper|fast|laptop")] = None,
    config: Annotated[
        Path | None, option("Settings that override the preset.", "FILE.toml")
    ] = None,
    model: Annotated[
        str | None, option("By default plm-nr. Also naml, lstur, nrms or a plugin's.", "NAME")
    ] = None,
    backbone: Annotated[
        str | None,
        option("A Hugging Face text model, perhaps as NAME@REVISION, or its folder.", "NAME"),
    ] = None,
    fields: Annotated[
        str | None,
        option("What is read of an article. By default the title.", "title,abstract,category"),
    ] = None,
    user_encoder: Annotated[
        str | None,
        option(
            "pooling, self-attention, gru, fastformer or miner. By default the model's.", "NAME"
        ),
    ] = None,
    glove: Annotated[str | None, option("Word vectors for the small models.", "FILE")] = None,
    trainable_layers: Annotated[int | None, option("Tune only the top N layers.")] = None,
    lora_rank: Annotated[int | None, option("Tune those layers by adapters of this rank.")] = None,
    drop_ratio: Annotated[float | None, option("BigFair's P. 0 turns it off.", "X")] = None,
    drop_to_cold: Annotated[
        bool | None, option("Drop clicks until a history is as short as a cold user's.")
    ] = None,
    student_loss: Annotated[
        str | None, option("What the thinned history learns from.", "distillation|click")
    ] = None,
    cold_weight: Annotated[float | None, option("What a cold user's sample weighs.", "X")] = None,
    popularity: Annotated[
        bool | None, option("Mix each candidate's recent popularity into its score.")
    ] = None,
    popularity_mix: Annotated[
        str | None, option("By default adaptive, or a stored run's own.", "adaptive|basic")
    ] = None,
    last_days: Annotated[int | None, option("Train only on the latest N training days.")] = None,
    refit: Annotated[
        bool | None, option("Train on the validation and test days too, with no validation.")
    ] = None,
    epochs: Annotated[int | None, option("Passes over the training samples.")] = None,
    max_steps: Annotated[int | None, option("Stop here at the latest.")] = None,
    batch_size: Annotated[int | None, option("Samples a step, over all ranks.")] = None,
    lr: Annotated[float | None, option("The learning rate.", "X")] = None,
    dropout: Annotated[float | None, option("For all that is tuned.", "X")] = None,
    eval_every: Annotated[int | None, option("Steps between validations.")] = None,
    patience: Annotated[
        int | None, option("Stop after N validations without gain. 0: never.")
    ] = None,
    seed: Annotated[int | None, option("Fixes order, non-clicks, drops and dropout.")] = None,
    precision: Annotated[
        str | None, option("auto is fp16 on a GPU.", "auto|fp32|fp16|bf16")
    ] = None,
    group_by_user: Annotated[
        bool | None, option("Keep a user's clicks together in a batch. Faster.")
    ] = None,
    window: Annotated[
        int | None, option("Update the news encoder once for N samples. 0: at every step.")
    ] = None,
    zero_stage: Annotated[
        int | None, option("By default 2, or 0 in one CPU process.", "0..3")
    ] = None,
    deepspeed_config: Annotated[
        str | None, option("More for DeepSpeed, such as offload.", "FILE")
    ] = None,
    compile: Annotated[
        bool | None, option("Compile the layers and the head, with CUDA graphs on a GPU.")
    ] = None,
    init_from: Annotated[
        str | None, option("Start from this run's weights and settings.", "RUN")
    ] = None,
    plugin: Plugins = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = -1,
) -> None:
    """Train a recommender with BigFair, alone or under deepspeed or torchrun."""
    from bigfair.core.console import chatter_to_log
    from bigfair.store import Dataset

    Dataset.open(dataset)  # A wrong path should not wait for torch to load.
    _load(plugin)
    from bigfair.train.settings import TrainSettings, resolve_settings

    flags = {name: context.params.get(name) for name in TrainSettings.model_fields}
    settings = resolve_settings(preset, config, flags)
    with chatter_to_log():
        from bigfair.train.job import describe_ending, train_run

    _print_once(describe_ending(train_run(dataset, out, settings)))


def score(
    run: RunArgument,
    dataset: OtherDataset = None,
    split: Split = "test",
    precision: Precision = None,
    config: ScoreConfig = None,
    plugin: Plugins = None,
) -> None:
    """Score a split with every checkpoint of a run, alone or under deepspeed or torchrun."""
    from bigfair.store.run import Run

    opened = Run.open(run)
    _load(plugin)
    from bigfair.train.scoring.job import score_run
    from bigfair.train.scoring.settings import resolve_score_settings

    settings = resolve_score_settings(opened, config, precision)
    score_run(opened, dataset, split, opened.steps(), settings, what_if=True)
    _print_once(
        f"All {len(opened.steps())} checkpoints of {opened.location} are scored on {split}."
    )


def predict(
    run: RunArgument,
    out: Annotated[
        str, option("A leaderboard's .zip, or a .parquet with a row for each candidate.", "FILE")
    ],
    dataset: OtherDataset = None,
    checkpoint: CheckpointStep = None,
    max_heavy_loss: MaxHeavyLoss = None,
    cold_threshold: ColdThreshold = None,
    split: Split = "test",
    precision: Precision = None,
    config: ScoreConfig = None,
    plugin: Plugins = None,
) -> None:
    """Write a split's scores, or MIND's or EB-NeRD's leaderboard file, with or without labels."""
    from bigfair.store.flat_scores import file_for_flat_scores, write_flat_scores
    from bigfair.store.leaderboard import file_for_leaderboard, require_every_row, write_leaderboard
    from bigfair.store.location import Location
    from bigfair.store.run import Run
    from bigfair.store.selection import Selection

    opened, asked = Run.open(run), Location.of(out)
    is_flat = asked.name.lower().endswith(".parquet")
    if asked.is_folder() or not (is_flat or asked.name.lower().endswith(".zip")):
        raise InputError(f"--out is {out}. Give the name of a file that ends in .zip or .parquet.")
    file = file_for_flat_scores(asked) if is_flat else file_for_leaderboard(asked)
    step = Selection(checkpoint, max_heavy_loss, cold_threshold).step_of(opened)
    if not is_flat:
        require_every_row(opened.dataset(dataset), split)
    _load(plugin)
    from bigfair.train.scoring.job import score_run
    from bigfair.train.scoring.settings import resolve_score_settings

    settings = resolve_score_settings(opened, config, precision)
    scored = score_run(opened, dataset, split, [step], settings)
    if not _leads():
        return
    scores, source = (
        opened.scores(scored.identity(split), step),
        f"step {step:,} of {opened.location}",
    )
    if is_flat:
        say(
            f"{file} scores {write_flat_scores(scores, scored, split, file):,} candidates by {source}."
        )
    else:
        say(f"{file} ranks {write_leaderboard(scores, scored, file):,} impressions by {source}.")


def _load(plugins: list[Path] | None) -> None:
    from bigfair.model.registry import load_plugins

    load_plugins(plugins or [])


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _print_once(result: str) -> None:
    if _leads():
        say(result)
