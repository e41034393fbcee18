"""`train`: bring a run to its newest state, assemble the trainer, and let it run."""

from contextlib import ExitStack, closing

import numpy as np

from bigfair.core.console import chatter_to_log, duration, log_file, note, points, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.ragged import Array, Ragged
from bigfair.model.registry import build_network
from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.store.id_maps import IdMap
from bigfair.store.location import Location, Place
from bigfair.store.lock import Claim, claim, refuse_foreign
from bigfair.store.run import FROZEN_FILE, RUN_FILE, TOKENIZER_FILE, Run, best_checkpoint
from bigfair.store.tables import read_table
from bigfair.train.data.batches import Window
from bigfair.train.data.samples import NON_CLICKS, HistoryDropout
from bigfair.train.data.stream import SampleStream
from bigfair.train.distributed.deepspeed_config import deepspeed_config, precision_of
from bigfair.train.distributed.devices import DTYPES, inference_dtype
from bigfair.train.distributed.engine import EngineState
from bigfair.train.distributed.ranks import Ranks, cluster_failures, join_ranks
from bigfair.train.loop import Trainer
from bigfair.train.schedule import Schedule
from bigfair.train.scoring.split_scorer import SplitScorer
from bigfair.train.settings import TrainSettings
from bigfair.train.state.metrics_log import MetricsLogger
from bigfair.train.state.runs import architecture_of, load_frozen, reopen_run, titles_for
from bigfair.train.state.start import start_run
from bigfair.train.state.states import STATES, Progress, States
from bigfair.train.step.frozen_cache import FrozenCache
from bigfair.train.step.learner import Updates
from bigfair.train.step.memory_plan import matmul_flops, plan_memory, step_operations

_MOST_STEPS_SURVEYED = 10_000


def train_run(dataset_place: Place, out: Place, settings: TrainSettings) -> Run:
    """Train until the run has ended. A run that has begun goes on from its newest sound state."""
    location = Location.of(out)
    with chatter_to_log(), cluster_failures(), ExitStack() as cleanup:
        ranks = join_ranks(settings.timeout_minutes)
        deepspeed_config(settings, ranks.device, ranks.count)  # Refuse a bad file before any work.
        claims: list[Claim] = []

        def prepare() -> int | None:
            dataset = Dataset.open(dataset_place)
            if not (location / RUN_FILE).is_file():
                refuse_foreign(location, (TOKENIZER_FILE, FROZEN_FILE, STATES, "maps"), "run")
            claims.append(cleanup.enter_context(claim(location)))
            return _step_to_resume(location, dataset, settings)

        try:
            step = ranks.by_leader(prepare)
            if step is not None:
                ranks.together(lambda: _require_shared(location))
                _train(Run.open(location), step, settings, ranks, claims[0] if claims else None)
        except OSError as error:
            raise BigfairError(
                f"{location}: {error}\nMend that and repeat the command. The run falls back to its "
                "last complete state."
            ) from error
        return Run.open(location)


def _step_to_resume(location: Location, dataset: Dataset, settings: TrainSettings) -> int | None:
    """A new run is given a state at step 0, so that starting is just one more way to resume."""
    states = States(location)
    if (location / RUN_FILE).is_file():
        run = reopen_run(location, dataset, settings)
        if run.record.status != "unfinished":
            note(f"{location} has ended already: nothing to do.")
            states.remove()
            return None
        location.remove_partial_files()
        if (step := states.newest_sound_step()) is not None:
            note(f"Resuming {location} from step {step:,}")
            return step
        warn(f"{location} has no sound state, so it starts again.")
        dataset = run.dataset()
    dataset.require_samples()
    if settings.popularity:
        dataset.require_popularity()
    try:
        record, weights = start_run(location, dataset, settings)
    except InputError:
        (location / "maps").remove()
        raise
    states.save(Progress(), EngineState(weights))
    record.write(location / RUN_FILE)
    return 0


def _require_shared(location: Location) -> None:
    if not (location / RUN_FILE).is_file():
        raise InputError(
            f"not every node can see {location}. Put --out on a shared disk or at a URI."
        )


def _train(run: Run, step: int, settings: TrainSettings, ranks: Ranks, held: Claim | None) -> None:
    dataset, architecture = run.dataset(), architecture_of(run)
    progress, state = States(run.location).load(step)
    ranks.by_leader(lambda: run.rewind(progress.checkpoints))
    titles = titles_for(run, dataset)
    stream = SampleStream(
        dataset,
        titles.has_article,
        settings.batch_size,
        HistoryDropout(
            settings.drop_ratio, dataset.manifest.cold_threshold if settings.drop_to_cold else None
        ),
        settings.seed,
        IdMap.of(run, "users"),
        settings.group_by_user,
        settings.popularity,
    )
    schedule = Schedule.of(settings, stream.steps_per_epoch)
    validator = SplitScorer(run, dataset, "valid", titles, ranks)
    if not validator.impressions:
        warn(
            "the dataset has no validation split: no early stopping, and the last step is selected."
        )

    config = deepspeed_config(settings, ranks.device, ranks.count)
    precision, stage = precision_of(config), config["zero_optimization"]["stage"]
    dtype = inference_dtype(precision, ranks.device)
    frozen = load_frozen(run, ranks.device, dtype)
    tuned = sum(tensor.numel() for tensor in state.weights.values())
    fixed = sum(tensor.numel() for tensor in frozen.parameters()) if frozen else 0
    note(
        f"Training {(tuned + fixed) / 1e6:.1f}M parameters ({tuned / 1e6:.1f}M tuned) for "
        f"{schedule.steps:,} steps of {settings.batch_size} on {ranks.count} × {ranks.device.type}, "
        f"{precision}, ZeRO {stage}. DeepSpeed's log is {log_file().name}"
    )
    if ranks.device.type == "cpu" and architecture.trainable_layers:
        _warn_if_slow(run, stream, titles, schedule, ranks)

    cache = None
    if frozen:
        uses = _title_uses(dataset, stream, titles, schedule) + validator.in_use
        cache = FrozenCache(frozen, titles.tokens, uses, settings.cache_gb, settings.cache_folder)
    memory = plan_memory(
        architecture,
        ranks.device,
        DTYPES[precision],
        settings.activation_gb,
        settings.micro_batch_tokens,
    )
    network = build_network(architecture, settings.dropout)
    with ExitStack() as cleanup:
        updates = Updates(network, cache, ranks, memory, settings, config, state)
        cleanup.callback(updates.close)
        del state
        journal = None
        if ranks.leads:
            journal = cleanup.enter_context(
                closing(MetricsLogger(run.location, progress.journal_bytes))
            )
        trainer = Trainer(
            run,
            settings,
            schedule,
            ranks,
            updates,
            validator,
            cache,
            dtype,
            progress,
            journal,
            held,
        )
        trainer.train(
            Window.of(batches, titles, settings.drop_ratio > 0, ranks.count)
            for batches in schedule.windows(stream.batches(step, schedule.steps), step)
        )


def _title_uses(
    dataset: Dataset, stream: SampleStream, titles: Titles, schedule: Schedule
) -> Array:
    """How often the run needs each title. Unless it is short, that is the same for every seed."""
    uses = np.zeros(len(titles))
    if schedule.steps < min(stream.steps_per_epoch, _MOST_STEPS_SURVEYED):
        for samples in stream.batches(0, schedule.steps):
            uses[samples.news()] += 1
        return uses
    for file in dataset.sample_files():
        table = read_table(dataset.location, file, ["history", "click", "non_clicks"])
        history, others = (Ragged.from_arrow(table[name]) for name in ("history", "non_clicks"))
        uses += np.bincount(np.append(history.values, table["click"]), minlength=len(uses))
        uses += np.bincount(others.values, NON_CLICKS / others.lengths[others.rows], len(uses))
    return uses


def _warn_if_slow(
    run: Run, stream: SampleStream, titles: Titles, schedule: Schedule, ranks: Ranks
) -> None:
    first = next(schedule.windows(stream.batches(0, schedule.steps), 0))
    news = np.unique(np.concatenate([samples.news() for samples in first]))
    tokens = int(titles.tokens.lengths[news].sum()) // len(first)
    seconds = step_operations(architecture_of(run), tokens) / matmul_flops() / ranks.count
    if seconds > 5 or seconds * schedule.steps > 1_800:
        warn(
            f"with no GPU this will take at least {duration(seconds * schedule.steps)} "
            f"({duration(seconds)} a step), plus validation. --preset laptop takes minutes."
        )


def describe_ending(run: Run) -> str:
    ending = f"{run.location}: {run.record.status} at step {run.steps()[-1]:,}."
    if best := best_checkpoint(run.record.checkpoints):
        ending += (
            f" Selected step {best.step:,}, with validation AUC {points(best.overall)} "
            f"(heavy {points(best.heavy)}, cold {points(best.cold)})."
        )
    return ending
