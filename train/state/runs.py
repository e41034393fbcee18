"""A stored run as the trainer needs it: its settings, its model, and its dataset's titles."""

import torch

from bigfair.core.console import note
from bigfair.core.errors import refuse_changes
from bigfair.model.architecture import Architecture
from bigfair.model.kernels.selection import use_kernels_for
from bigfair.model.stored import frozen_layers, stored_architecture
from bigfair.model.titles import Titles
from bigfair.model.transformer import Transformer
from bigfair.store import Dataset
from bigfair.store.id_maps import IdMap
from bigfair.store.location import Location
from bigfair.store.run import FROZEN_FILE, DatasetVersion, Run
from bigfair.train.settings import TrainSettings


def architecture_of(run: Run) -> Architecture:
    return stored_architecture(run.record.architecture)


def settings_of(run: Run) -> TrainSettings:
    return TrainSettings(**run.record.settings)


def load_frozen(run: Run, device: torch.device, dtype: torch.dtype) -> Transformer | None:
    frozen = frozen_layers(architecture_of(run), run.location / FROZEN_FILE)
    if frozen:
        use_kernels_for(device, frozen.to(device, dtype))
    return frozen


def titles_for(run: Run, dataset: Dataset) -> Titles:
    table = dataset.tokens(dataset.token_table(run.record.tokenizer_fingerprint, str(run.location)))
    numbers = None
    if categories := IdMap.of(run, "categories"):
        numbers = categories.numbers(dataset.read_news(["category"])["category"])
    return Titles.of(table, numbers)


def reopen_run(location: Location, dataset: Dataset, settings: TrainSettings) -> Run:
    """An existing run, if the command asks for the same one again."""
    run = Run.open(location)
    refuse_changes(location, settings_of(run).defining(), settings.defining())
    began_with = run.record.dataset
    if began_with.version < dataset.manifest.version:
        dataset = Dataset.open(dataset.location, began_with.version)
        note(f"Keeping to version {began_with.version} of the dataset, which this run began with.")
    given = DatasetVersion.of(dataset)
    refuse_changes(location, {"dataset": began_with.identity}, {"dataset": given.identity})
    if given != began_with:  # The same data has moved.
        run.update(dataset=given)
    return run
