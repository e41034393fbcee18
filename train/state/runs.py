"""A stored run as the trainer needs it: its settings, its model, and its dataset's titles."""

from dataclasses import replace

import torch

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError, refuse_changes
from bigfair.model.architecture import Architecture
from bigfair.model.backbones.half import Half
from bigfair.model.kernels import use_kernels_for
from bigfair.model.network import Weights
from bigfair.model.registry import code_of
from bigfair.model.stored import fixed_weights, frozen_layers, stored_architecture
from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.migrations import retired_recipe
from bigfair.store.run import FROZEN_FILE, DatasetVersion, IdMap, Run, RunRecord
from bigfair.train.presets import settings_of
from bigfair.train.settings import TrainSettings


def architecture_of(run: Run) -> Architecture:
    return stored_architecture(run.record.architecture)


def refuse_other_settings(run: Run, settings: TrainSettings) -> None:
    stored = settings_of(run)
    if settings.ranker and stored.popularity:  # A ranker's run adds the mix by itself.
        settings = replace(settings, popularity=True)
    if settings.fewest_steps and stored.batch_size < settings.batch_size:
        settings = settings.at_batch(stored.batch_size)
    refuse_changes(run.location, stored.defining(), settings.defining())


def code_for(settings: TrainSettings) -> dict[str, str]:
    return code_of(settings.model, settings.student, settings.loss_terms)


def edited_parts(record: RunRecord, settings: TrainSettings) -> list[str]:
    """Those of plugins, whose code is not what the run began with."""
    began = record.code  # Release 0.3 recorded none, and its runs may still resume.
    return [part for part, code in code_for(settings).items() if began.get(part, code) != code]


def load_fixed(run: Run, device: torch.device, dtype: torch.dtype) -> tuple[Weights, Half | None]:
    """The weights that never change, and the backbone's frozen half if it has one."""
    architecture = architecture_of(run)
    fixed = fixed_weights(architecture, run.location / FROZEN_FILE, device, dtype)
    if frozen := frozen_layers(architecture, fixed, dtype):
        use_kernels_for(device, frozen)
    return fixed, frozen


def titles_for(run: Run, dataset: Dataset) -> Titles:
    table = dataset.token_table(run.record.tokenizer_fingerprint, str(run.location))
    reads_abstracts = architecture_of(run).reads_abstracts
    if reads_abstracts and not dataset.has_abstracts:
        warn(f"{run.location} reads abstracts, but {dataset.location} has only titles to give it.")
    numbers = None
    if categories := IdMap.of(run, "categories"):
        numbers = categories.numbers(dataset.read_news(["category"])["category"])
    return Titles.of(dataset.tokens(table, reads_abstracts), numbers)


def reopen_run(location: Location, dataset: Dataset, settings: TrainSettings) -> Run:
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
