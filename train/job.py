"""`train`: start a run or find its newest state, and train from there."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch

from bigfair.core.console import chatter_to_log, note, warn
from bigfair.core.errors import BigfairError, InputError, refuse_changes
from bigfair.model.stored import read_weights
from bigfair.store import Dataset
from bigfair.store.location import Location, Place
from bigfair.store.migrations import retired_recipe
from bigfair.store.ownership import Claim
from bigfair.store.run import RUN, DatasetVersion, Run, default_step, records_in
from bigfair.train.distributed.engine import EngineState, deepspeed_config, precision_of
from bigfair.train.distributed.ranks import cluster_failures, join_ranks
from bigfair.train.loop import Trainer
from bigfair.train.presets import settings_of
from bigfair.train.runs import check_new_precision, edited_parts, refuse_other_settings
from bigfair.train.settings import TrainSettings
from bigfair.train.start import start_run
from bigfair.train.states import States, TrainingProgress

_IF_OUT_OF_MEMORY = (
    "Lower activation_gb, cache_gb or micro_batch_tokens in --config, and repeat the command."
)


def train_run(dataset_place: Place, out: Place, settings: TrainSettings) -> Run:
    """Train until the run has ended. A run that has begun resumes from its newest intact state."""
    location = Location.of(out)
    with chatter_to_log(), cluster_failures(_IF_OUT_OF_MEMORY):
        try:
            with open_trainer(dataset_place, location, settings) as trainer:
                if trainer:
                    trainer.train()
        except OSError as error:
            raise BigfairError(
                f"{location}: {error}\nMend that and repeat the command. The run falls back to its "
                "last complete state."
            ) from error
    return Run.open(location)


@contextmanager
def open_trainer(
    dataset_place: Place, location: Location, settings: TrainSettings
) -> Iterator[Trainer | None]:
    """Lock the run against other jobs, and yield its trainer, or None if it has ended."""
    ranks = join_ranks(settings.timeout_minutes)
    # Refuse a bad file before any work.
    precision = precision_of(deepspeed_config(settings, ranks.device, ranks.count))
    claim: Claim | None = None
    with ExitStack() as cleanup:

        def prepare() -> int | None:
            nonlocal claim
            dataset = Dataset.open(dataset_place)
            claim = cleanup.enter_context(RUN.claim(location, [settings.init_from]))
            return _step_to_resume(location, dataset, settings, precision, ranks.device)

        step = ranks.by_leader_at_length(prepare)  # A ranker's trees take long to grow.
        if step is None:
            yield None
            return
        if not all(ranks.together(lambda: RUN.is_one(location))):
            raise InputError(
                f"not every node can see {location}. Put --out on a shared disk or at a URI."
            )
        with closing(Trainer(Run.open(location), step, settings, ranks, claim)) as trainer:
            yield trainer


def _step_to_resume(
    location: Location,
    dataset: Dataset,
    settings: TrainSettings,
    precision: str,
    device: torch.device,
) -> int | None:
    """A new run is given a state at step 0, so that starting is just one more way to resume."""
    states, record = States(location), records_in(location).current()
    has_ended = record and record.status != "unfinished"
    if record and edited_parts(record, settings) and not (has_ended or states.newest_intact_step()):
        states.remove()  # Nothing is lost, as when a plugin failed in its first step and was mended.
    elif record:
        records_in(location).mend_copy(record)
        run = _reopen(location, dataset, settings)
        if run.record.status != "unfinished":
            read_weights(run.weights(default_step(run)))  # Damage must not pass for success.
            note(f"{location} has ended already: nothing to do.")
            states.remove()
            return None
        RUN.clear_partial_files(location)
        if (step := states.newest_intact_step()) is not None:
            # `auto` differs between a CPU and a GPU.
            check_new_precision(
                run, run.dataset(), lambda: states.load(step)[1].weights, precision, device
            )
            note(f"Resuming {location} from step {step:,}")
            return step
        warn(f"{location} has no sound state, so it starts again.")
        dataset = run.dataset()
    elif (location / "checkpoints").names():
        raise InputError(
            f"{location} has checkpoints, but its run.json is missing or damaged.\n"
            "Restore that from a copy, or choose another --out."
        )
    try:
        record, weights = start_run(location, dataset, settings, precision, device)
    except InputError:
        RUN.clear(location, "maps")
        raise
    states.save(TrainingProgress(), EngineState(weights))
    records_in(location).publish_and_forget(record)
    return 0


def _reopen(location: Location, dataset: Dataset, settings: TrainSettings) -> Run:
    """An existing run, if the command asks for the same one again."""
    run = Run.open(location)
    # `auto` may mean another precision on each device, so a resume may name one instead. That is
    # the way out where the model fails the check of the precision that `auto` now picks.
    may_name_it = run.record.status == "unfinished" or settings.precision == run.record.precision
    if may_name_it and settings_of(run).precision == "auto":
        settings = replace(settings, precision="auto")
    refuse_other_settings(run, settings)
    if edited := edited_parts(run.record, settings):
        raise InputError(
            f"{location} was trained with other code for its {edited[0]}.\n"
            "Restore the plugin, or choose another --out."
        )
    began_with = run.record.dataset
    if began_with.version < dataset.manifest.version:
        dataset = Dataset.open(dataset.location, began_with.version)
        note(f"Keeping to version {began_with.version} of the dataset, which this run began with.")
    current = DatasetVersion.of(dataset)
    refuse_changes(location, {"dataset": began_with.identity}, {"dataset": current.identity})
    if current != began_with:  # The same data has moved.
        run.update(dataset=current)
    if run.record.status == "unfinished" and (retired := retired_recipe(run.record.settings)):
        told = f"This run began with {' and '.join(retired)}, and went on without."
        note(told)
        run.update(notes=list(dict.fromkeys([*run.record.notes, told])))
    return run
