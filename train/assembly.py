"""Putting a trainer together from a run's saved state."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import torch

from bigfair.core.console import log_file, note, warn
from bigfair.core.ragged import Array, Ragged
from bigfair.model.stored import network_with
from bigfair.store import Dataset
from bigfair.store.id_maps import IdMap
from bigfair.store.lock import Claim
from bigfair.store.run import Run
from bigfair.store.tables import read_table
from bigfair.train.data.backward_draw import BackwardDraw
from bigfair.train.data.batches import Batcher, fit_backward_share
from bigfair.train.data.days import days_to_train_on
from bigfair.train.data.parcel import Parcel
from bigfair.train.data.prefetch import prefetched
from bigfair.train.data.samples import NON_CLICKS, HistoryDropout
from bigfair.train.data.shapes import fit_shapes, survey
from bigfair.train.data.stream import SampleStream
from bigfair.train.distributed.deepspeed_config import deepspeed_config, precision_of, stage_of
from bigfair.train.distributed.devices import DTYPES, inference_dtype
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.loop import Trainer
from bigfair.train.schedule import Schedule
from bigfair.train.scoring.split_scorer import SplitScorer, TitleEncoding
from bigfair.train.settings import TrainSettings
from bigfair.train.state.metrics_log import MetricsLogger
from bigfair.train.state.runs import architecture_of, load_fixed, titles_for
from bigfair.train.state.states import States
from bigfair.train.step.compiling import Replays, compile_step
from bigfair.train.step.cpu_time import warn_if_slow
from bigfair.train.step.frozen_cache import FrozenCache
from bigfair.train.step.learner import Learner
from bigfair.train.step.memory_plan import gigabytes_needed, plan_memory
from bigfair.train.step.modules import StepModules

_MOST_STEPS_COUNTED = 10_000


@contextmanager
def assemble_trainer(
    run: Run, step: int, settings: TrainSettings, ranks: Ranks, claim: Claim | None
) -> Iterator[Trainer]:
    """Ready for the steps that follow `step`. Only the leader has a claim."""
    device, architecture = ranks.device, architecture_of(run)
    config = deepspeed_config(settings, settings.batch_size, device, ranks.count)
    precision = precision_of(config)
    progress, state = States(run.location).load(step)
    ranks.by_leader(lambda: run.rewind(progress.checkpoints, precision))

    dataset = days_to_train_on(run.dataset(), settings)
    titles = titles_for(run, dataset)
    stream = _stream(run, dataset, titles.has_article, settings)
    schedule = Schedule.of(settings, stream.steps_per_epoch, settings.window_steps)
    validator = SplitScorer(run, dataset, "valid", titles, ranks)
    validator.get_ready_to_blend()
    if not (validator.impressions or settings.refit):
        warn(
            "the dataset has no validation split: no early stopping, and the last step is selected."
        )
    memory = plan_memory(architecture, device, DTYPES[precision], settings)
    surveyed = survey(stream, schedule.longest_window)
    lengths, backward_share = titles.tokens.lengths, None
    shapes = fit_shapes(surveyed, lengths, ranks.count, memory.micro_batch_tokens)
    tokens_per_step = shapes.row_counts[0] * titles.row_tokens / schedule.longest_window
    if settings.backward_share < 1:
        draw = BackwardDraw(settings.backward_share, settings.seed, lengths)
        shapes, backward_share = fit_backward_share(
            draw, surveyed, ranks.count, memory.micro_batch_tokens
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
    if device.type == "cpu":
        warn_if_slow(architecture, tokens_per_step, schedule.steps)
    else:
        cache_gb = settings.cache_gb if frozen else 0
        _tell_memory(gigabytes_needed(fixed, tuned, cache_gb, DTYPES[precision], settings), device)
    cache = None
    if frozen:
        uses = _title_uses(dataset, stream, len(titles), schedule) + validator.in_use
        cache = FrozenCache(frozen, titles.tokens, uses, settings.cache_gb, settings.cache_folder)
    is_adaptive = architecture.has_adaptive_mix
    batcher = Batcher(
        titles, shapes, settings.drop_ratio > 0, ranks.rank, cache, is_adaptive, backward_share
    )
    if is_adaptive:
        settings = settings.with_popularity_lr_for_batch()

    network = network_with(architecture, state.weights, fixed_weights, settings.dropout)
    modules = StepModules.of(network, cache, ranks, memory.kept_tokens, DTYPES[precision], settings)
    if settings.compile:
        trial = Parcel.of(batcher.window(surveyed[0][:1]), device).deliver(device)
        recomputes = shapes.row_counts[-1] * titles.row_tokens > memory.kept_tokens
        replays = Replays.possible(
            settings.window > 0, recomputes or bool(backward_share), stage_of(config)
        )
        compile_step(modules, trial, DTYPES[precision], replays)

    windows = schedule.windows(stream.batches(step, schedule.steps), step)
    parcels = (Parcel.of(batcher.window(batches, first), device) for first, batches in windows)
    with ExitStack() as cleanup:
        learner = cleanup.enter_context(closing(Learner(modules, ranks, settings, config, state)))
        del state  # Three copies of the weights need not stay in the host's memory.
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
            parcels=cleanup.enter_context(closing(prefetched(parcels))),
            validator=validator,
            encoding=TitleEncoding(fixed_weights, cache, scoring_dtype, memory.micro_batch_tokens),
            progress=progress,
            metrics=metrics,
            claim=claim,
        )


def _tell_memory(needs: dict[str, float], device: torch.device) -> None:
    room = torch.cuda.get_device_properties(device).total_memory / 2**30
    terms = ", ".join(f"{need:.1f} for {what}" for what, need in needs.items() if need)
    note(f"Planning for at most {sum(needs.values()):.1f} of the GPU's {room:.0f} GB: {terms}")


def _stream(
    run: Run, dataset: Dataset, has_article: Array, settings: TrainSettings
) -> SampleStream:
    most_clicks_kept = dataset.manifest.cold_threshold if settings.drop_to_cold else None
    return SampleStream(
        dataset,
        has_article,
        settings.batch_size,
        HistoryDropout(settings.drop_ratio, most_clicks_kept),
        settings.seed,
        IdMap.of(run, "users"),
        settings.group_by_user,
        architecture_of(run).popularity,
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
        uses += np.bincount(others.values, NON_CLICKS / others.lengths[others.rows], len(uses))
    return uses
