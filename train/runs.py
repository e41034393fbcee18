"""Starting a run, finding where it left off, and building its model again."""

import platform
from importlib.metadata import version

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from tokenizers import Tokenizer

from bigfair import __version__
from bigfair.core.console import note
from bigfair.core.errors import InputError, refuse_changes
from bigfair.core.tokenizer import fingerprint, load_tokenizer
from bigfair.model.network import Weights
from bigfair.model.plm_nr import Architecture
from bigfair.model.pretrained import load_backbone
from bigfair.model.transformer import Transformer
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.run import FROZEN_FILE, TOKENIZER_FILE, DatasetVersion, Run, RunRecord
from bigfair.store.tables import unreadable
from bigfair.train.settings import ARCHITECTURAL, TrainSettings

_LIBRARIES = ("torch", "deepspeed", "transformers", "petastorm", "pyarrow", "numpy")


def read_weights(file: Location) -> Weights:
    try:
        return load(file.read())
    except (FileNotFoundError, SafetensorError) as error:
        raise unreadable(file, error) from error


def architecture_of(run: Run) -> Architecture:
    return Architecture(**run.record.architecture)


def settings_of(run: Run) -> TrainSettings:
    return TrainSettings(**run.record.settings)


def load_frozen(run: Run, device: torch.device, dtype: torch.dtype) -> Transformer | None:
    if frozen := architecture_of(run).frozen():
        frozen.load_state_dict(read_weights(run.location / FROZEN_FILE))
        frozen.to(device, dtype)
    return frozen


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


def initial_model(
    location: Location, dataset: Dataset, settings: TrainSettings
) -> tuple[RunRecord, Weights]:
    """Write the parts of a run that never change, and return its record and first weights."""
    source = Run.open(settings.init_from) if settings.init_from else None
    if source:
        tokenizer = Tokenizer.from_buffer((source.location / TOKENIZER_FILE).read())
    else:
        tokenizer = load_tokenizer(settings.backbone)
    vocabulary = fingerprint(tokenizer)
    dataset.token_table(vocabulary, settings.init_from or settings.backbone)
    architecture, frozen, weights = (
        _warm(source, settings) if source else pretrained_model(settings)
    )
    if tokenizer.get_vocab_size() > architecture.backbone.vocabulary:
        raise InputError(
            f"{settings.backbone}: its tokenizer has more tokens than its weights have embeddings."
            "\nUse the tokenizer that came with these weights."
        )
    (location / TOKENIZER_FILE).write(tokenizer.to_str().encode())
    if frozen:
        (location / FROZEN_FILE).write(save(frozen))
    versions = {"bigfair": __version__, "python": platform.python_version()}
    record = RunRecord(
        settings=settings.model_dump(),
        architecture=architecture.model_dump(),
        tokenizer_fingerprint=vocabulary,
        dataset=DatasetVersion.of(dataset),
        versions=versions | {library: version(library) for library in _LIBRARIES},
    )
    return record, weights


def pretrained_model(settings: TrainSettings) -> tuple[Architecture, Weights, Weights]:
    """The architecture, its frozen weights and the first values of its tuned ones."""
    backbone = load_backbone(settings.backbone)
    shape, tuned, heads = backbone.shape, settings.trainable_layers, settings.attention_heads
    if tuned is not None and tuned > shape.layers:
        raise InputError(
            f"--trainable-layers is {tuned}, but {settings.backbone} has {shape.layers} layers."
        )
    if heads and shape.size % heads:
        raise InputError(
            f"attention_heads is {heads}, which does not divide the width of {settings.backbone} "
            f"({shape.size}). Set it to a divisor in --config, or to 0."
        )
    architecture = Architecture(
        backbone=shape,
        trainable_layers=shape.layers if tuned is None else tuned,
        attention_heads=heads,
        projection_size=settings.projection_size,
    )
    torch.manual_seed(settings.seed)
    network = architecture.network(settings.dropout)
    backbone.fill(network.news.get_submodule("transformer"))
    frozen = architecture.frozen()
    return architecture, backbone.fill(frozen).state_dict() if frozen else {}, network.state_dict()


def _warm(source: Run, settings: TrainSettings) -> tuple[Architecture, Weights, Weights]:
    for name in ARCHITECTURAL:
        theirs, ours = getattr(settings_of(source), name), getattr(settings, name)
        if theirs != ours:
            raise InputError(
                f"--init-from {source.location} has {name} {theirs!r}, but this run asks for "
                f"{ours!r}.\nLeave out --preset and that setting: a warm start takes its source's."
            )
    architecture = architecture_of(source)
    frozen = read_weights(source.location / FROZEN_FILE) if architecture.frozen_layers else {}
    note(f"Starting from step {source.selected_step():,} of {source.location}")
    return architecture, frozen, read_weights(source.weights(source.selected_step()))
