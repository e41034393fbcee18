"""Putting a trainer together from a run's saved state."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bigfair.core.console import duration, log_file, note, warn
from bigfair.core.ragged import Array, Ragged
from bigfair.model.architecture import Architecture
from bigfair.model.kernels import linear
from bigfair.model.registry import find_student
from bigfair.model.stored import network_with
from bigfair.store import Dataset
from bigfair.store.ownership import Claim
from bigfair.store.run import IdMap, Run
from bigfair.store.tables import read_table
from bigfair.train.data.batches import Batch, Batcher, fit_shapes, survey
from bigfair.train.data.days import days_to_train_on
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.data.samples import Drawing, Samples
from bigfair.train.data.stream import SampleStream, prefetched
from bigfair.train.data.transfer import TensorBundle
from bigfair.train.distributed.deepspeed_config import (
    autocasts,
    deepspeed_config,
    precision_of,
    stage_of,
)
from bigfair.train.distributed.devices import DTYPES, inference_dtype
from bigfair.train.distributed.engine import Engine, EngineState
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.loop import Schedule, Trainer
from bigfair.train.presets import settings_of
from bigfair.train.scoring.split_scorer import SplitScorer, TitleEncoding
from bigfair.train.settings import USUAL_BATCH, TrainSettings
from bigfair.train.state.metrics_log import MetricsLogger
from bigfair.train.state.runs import architecture_of, load_fixed, titles_for
from bigfair.train.state.states import States
from bigfair.train.step.learner import Learner, step_of
from bigfair.train.step.memory_plan import MemoryPlan, gigabytes_needed, plan_memory

_MOST_STEPS_COUNTED = 10_000
_MOST_POPULARITY_LR_FACTOR = 8
_SLOW_STEP_SECONDS = 5
_SLOW_RUN_SECONDS = 1_800


@contextmanager
def assemble_trainer(
    run: Run, step: int, settings: TrainSettings, ranks: Ranks, claim: Claim | None
) -> Iterator[Trainer]:
    """A trainer for the steps that follow `step`. Only the first rank has a claim on the run."""
    device, architecture = ranks.device, architecture_of(run)
    config = deepspeed_config(settings, settings.batch_size, device, ranks.count)
    precision = precision_of(config)
    progress, state = States(run.location).load(step)
    ranks.by_leader(lambda: run.rewind(progress.checkpoints, precision))

    dataset = days_to_train_on(run.dataset(), settings)
    titles = titles_for(run, dataset)
    settings = settings.at_batch(settings_of(run).batch_size)  # which a small log may have lowered
    stream = _stream(run, dataset, titles.has_article, settings)
    schedule = Schedule.of(settings, stream.steps_per_epoch)
    validator = SplitScorer(run, dataset, "valid", titles, ranks)
    validator.use_validation_pools()
    if not (validator.impressions or settings.refit):
        warn(
            "the dataset has no validation split: no early stopping, and the last step is selected."
        )
    scoring_dtype = inference_dtype(precision, device)
    fixed_weights, frozen = load_fixed(run, device, scoring_dtype)
    tuned = sum(tensor.numel() for tensor in state.weights.values())
    fixed = sum(tensor.numel() for tensor in fixed_weights.values())
    note(
        f"Training {(tuned + fixed) / 1e6:.1f}M parameters ({tuned / 1e6:.1f}M tuned) for "
        f"{schedule.steps:,} steps of {settings.batch_size} on {ranks.count} × {device.type}, "
        f"{precision}, ZeRO {stage_of(config)}. DeepSpeed's log is {log_file().name}"
    )
    dtype = DTYPES[precision]
    needs = gigabytes_needed(fixed, tuned, settings.cache_gb if frozen else 0, dtype)
    plans = ranks.gather(plan_memory(architecture, device, dtype, settings, sum(needs.values())))
    memory = min(plans, key=lambda plan: plan.kept_tokens)  # All ranks need the same shapes.
    surveyed = survey(stream)
    shapes = fit_shapes(surveyed, titles.tokens.lengths, ranks.count, memory.micro_batch_tokens)
    if device.type == "cpu":
        _warn_if_slow(architecture, shapes.row_counts[0] * titles.row_tokens, schedule.steps)
    else:
        _note_memory(needs | {"activations": memory.activation_gb}, device)
    cache = None
    if frozen:
        uses = _title_uses(dataset, stream, len(titles), schedule) + validator.in_use
        cache = FrozenCache(frozen, titles.tokens, uses, settings.cache_gb, settings.cache_folder)
    is_adaptive = architecture.has_adaptive_mix
    batcher = Batcher(titles, shapes, settings.drop_ratio > 0, ranks.rank, cache, is_adaptive)
    if is_adaptive:
        # A larger batch means fewer steps, so the mix gets a higher rate.
        factor = min(max(settings.batch_size / USUAL_BATCH, 1), _MOST_POPULARITY_LR_FACTOR)
        settings = replace(settings, popularity_lr=factor * settings.popularity_lr)

    def learner_from(state: EngineState, replays: bool) -> Learner:
        network = network_with(architecture, state.weights, fixed_weights, settings.dropout)
        forward, weights = step_of(network, cache, ranks, memory.kept_tokens, dtype, settings)
        chosen = replace(settings, compile=replays)
        engine = Engine(
            weights, chosen, deepspeed_config(chosen, chosen.batch_size, device, ranks.count)
        )
        engine.restore(state)
        return Learner(forward, engine)

    trials = _to_record(batcher, surveyed, memory, config, device) if settings.compile else []
    learner = learner_from(state, replays=bool(trials))
    if trials and not learner.record([TensorBundle.of(batch, device) for batch in trials]):
        # DeepSpeed settles as it starts whether gradients travel during the backward pass.
        learner.close()
        del learner
        learner = learner_from(state, replays=False)
    del state  # Three copies of the weights need not stay in the host's memory.
    batches = map(batcher.batch, stream.batches(step, schedule.steps))
    bundles = (TensorBundle.of(batch, device) for batch in batches)
    with ExitStack() as cleanup:
        cleanup.callback(learner.close)
        metrics = None
        if ranks.leads:
            metrics = MetricsLogger(run.location, progress.metrics_bytes)
            cleanup.callback(metrics.close)
        yield Trainer(
            run=run,
            settings=settings,
            schedule=schedule,
            ranks=ranks,
            learner=learner,
            bundles=cleanup.enter_context(closing(prefetched(bundles))),
            validator=validator,
            encoding=TitleEncoding(fixed_weights, cache, scoring_dtype, memory.micro_batch_tokens),
            progress=progress,
            metrics=metrics,
            claim=claim,
        )


def _to_record(
    batcher: Batcher,
    surveyed: list[Samples],
    memory: MemoryPlan,
    config: dict[str, Any],
    device: torch.device,
) -> list[Batch]:
    """A batch of each shape that the survey saw, the largest first, or none and a note of why."""
    usual = {batch.shape: batch for batch in map(batcher.batch, surveyed) if batch.shape}
    tokens = batcher.shapes.row_counts[-1] * batcher.titles.row_tokens
    # CUDA graphs share one step's memory, and a rare shape needs as much again. A CPU keeps all
    # that each shape computes, which is some four times its activations.
    copies = 2 if device.type == "cuda" else 4 * len(usual)
    if stage_of(config) == 3:
        note("The step is not replayed, since ZeRO 3 moves the weights.")
    elif autocasts(config):
        note("The step is not replayed, since DeepSpeed's torch_autocast is on.")
    elif not usual:
        note("The step is not replayed, since its titles do not fit in cache_gb.")
    elif copies * tokens > memory.kept_tokens:
        note(f"The step is not replayed, since activation_gb does not hold it {copies} times.")
    else:
        return [usual[shape] for shape in sorted(usual, reverse=True)]
    return []


def _note_memory(needs: dict[str, float], device: torch.device) -> None:
    room = torch.cuda.get_device_properties(device).total_memory / 2**30
    terms = ", ".join(f"{need:.1f} for {what}" for what, need in needs.items() if need)
    note(f"Planning for at most {sum(needs.values()):.1f} of the GPU's {room:.0f} GB: {terms}")


def _stream(
    run: Run, dataset: Dataset, has_article: Array, settings: TrainSettings
) -> SampleStream:
    return SampleStream(
        dataset,
        has_article,
        settings.batch_size,
        drawing_of(settings),
        settings.seed,
        IdMap.of(run, "users"),
        architecture_of(run).popularity,
    )


def drawing_of(settings: TrainSettings) -> Drawing:
    return Drawing(
        settings.drop_ratio,
        find_student(settings.student),
        settings.non_clicks,
        settings.history_length,
    )


def _title_uses(dataset: Dataset, stream: SampleStream, titles: int, schedule: Schedule) -> Array:
    """How often the run needs each title. Unless it is short, that is the same for every seed."""
    uses = np.zeros(titles)
    if schedule.steps < min(stream.steps_per_epoch, _MOST_STEPS_COUNTED):
        for samples in stream.batches(0, schedule.steps):
            uses[samples.news()] += 1
        return uses
    for file in dataset.sample_files():
        table = read_table(dataset.location, file, ["history", "click", "non_clicks"])
        history, others = (Ragged.from_arrow(table[name]) for name in ("history", "non_clicks"))
        uses += np.bincount(np.append(history.values, table["click"]), minlength=len(uses))
        uses += np.bincount(
            others.values, stream.drawing.non_clicks / others.lengths[others.rows], len(uses)
        )
    return uses


def _warn_if_slow(architecture: Architecture, tokens_per_step: float, steps: int) -> None:
    """Tell a user with no GPU how long the run will take. `tokens_per_step` are one rank's."""
    shape = architecture.backbone
    if not shape or not architecture.trainable_layers:
        return
    weights_of_a_layer = 4 * shape.size**2 + 2 * shape.size * shape.inner_size
    # Two operations for each weight and token going forward, and four going back.
    operations = 6 * tokens_per_step * weights_of_a_layer * architecture.trainable_layers
    seconds = operations / _matmul_rate()
    if seconds > _SLOW_STEP_SECONDS or seconds * steps > _SLOW_RUN_SECONDS:
        warn(
            f"with no GPU this will take at least {duration(seconds * steps)} "
            f"({duration(seconds)} a step), plus validation. --preset laptop takes minutes."
        )


def _matmul_rate(size: int = 1024, tries: int = 5) -> float:
    """This CPU's best rate on a matrix product, in operations a second."""
    square, seconds = torch.ones(size, size), []
    for _ in range(tries):
        started = time.perf_counter()
        linear(square, square)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
