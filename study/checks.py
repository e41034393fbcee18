"""Refusing a listed value that does not suit the data or the backbone, before anything trains."""

from collections.abc import Sequence
from pathlib import Path

from bigfair.core.errors import InputError
from bigfair.inputs.files import list_files
from bigfair.ranker.impressions import vocabulary_of
from bigfair.store import Dataset
from bigfair.study.plan import Cell
from bigfair.train.data.days import days_to_train_on
from bigfair.train.settings import TrainSettings
from bigfair.train.state.first_weights import backbone_for


def refuse_unsuitable_values(cells: Sequence[Cell], dataset: Dataset, file: Path) -> None:
    """Otherwise the study would choose among the values that happened to work."""
    distinct = {
        (name, value, cell.family, cell.settings.trainable_layers): cell
        for cell in cells
        for name, value in cell.values.items()
    }
    for (name, value, *_), cell in distinct.items():
        try:
            _check(name, cell.settings, dataset)
        except InputError as error:
            raise InputError(f"{file}: {name} = {value}: {error}") from error


def _check(name: str, settings: TrainSettings, dataset: Dataset) -> None:
    """With training's own checks, where it has them apart."""
    if name == "context" and settings.context:
        vocabulary_of(dataset, settings.context)
    elif name == "refit":
        days_to_train_on(dataset, settings)
    elif name == "glove" and settings.glove:
        list_files(settings.glove)
    elif name in ("trainable_layers", "lora_rank") and not settings.init_from:
        backbone_for(settings)
    elif name == "fields" and settings.reads_abstracts and not dataset.has_abstracts:
        raise InputError(f"no article of {dataset.location} has an abstract. Leave that value out.")
