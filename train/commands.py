"""The commands that need torch."""

from pathlib import Path
from typing import Annotated

import typer

from bigfair.core.console import is_first_rank, say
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
from bigfair.core.uris import split_secret
from bigfair.train import api

Precision = Annotated[
    str | None, option("By default the run's on a GPU, and fp32 on a CPU.", "fp32|fp16|bf16")
]
ScoreConfig = Annotated[
    Path | None, option("cache_gb, micro_batch_tokens and the like, as for train.", "FILE.toml")
]


def train(
    call: typer.Context,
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
    ranker: Annotated[
        bool | None, option("Rank by boosted trees over all signals, and the model's interest.")
    ] = None,
    context: Annotated[
        list[str] | None, option("A segment that the ranker reads. Repeat for more.", "SEGMENT")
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
    backward_share: Annotated[
        float | None, option("Send only this share of the titles back. Unbiased, and faster.", "X")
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
    options = {name: value for name, value in call.params.items() if name != "local_rank"}
    options["context"] = context or None
    _print_once(api.train(**options).ending())


def score(
    context: typer.Context,
    run: RunArgument,
    dataset: OtherDataset = None,
    split: Split = "test",
    front_page: Annotated[
        bool, typer.Option("--front-page", help="Also replay clicks against the whole catalogue.")
    ] = False,
    checkpoint: Annotated[
        int | None, option("Whose front page. By default the selected one's.", "STEP")
    ] = None,
    precision: Precision = None,
    config: ScoreConfig = None,
    plugin: Plugins = None,
) -> None:
    """Score a split with every checkpoint of a run, alone or under deepspeed or torchrun."""
    scored = api.score(**context.params)
    _print_once(
        f"All {len(scored.steps())} checkpoints of {scored.location} are scored on {split}."
        + (" Its front pages are stored." if front_page else "")
    )


def predict(
    context: typer.Context,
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
    written = api.predict(**context.params)
    if written.rows is not None:
        is_flat = out.lower().endswith(".parquet")
        what = (
            f"scores {written.rows:,} candidates"
            if is_flat
            else f"ranks {written.rows:,} impressions"
        )
        say(f"{written.file} {what} by step {written.step:,} of {split_secret(run)[0]}.")


def _print_once(result: str) -> None:
    if is_first_rank():
        say(result)
