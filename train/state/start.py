"""A new run's model: from a backbone, from word embeddings, or from an earlier run."""

import platform
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version

import pyarrow.dataset as ds
import torch
from safetensors.torch import save
from tokenizers import Tokenizer

from bigfair import __version__
from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.tokenizer import BERT, fingerprint, load_tokenizer
from bigfair.model.architecture import Architecture
from bigfair.model.network import Network, Weights
from bigfair.model.pretrained import load_backbone
from bigfair.model.registry import build_network, find_model
from bigfair.model.stored import read_weights
from bigfair.model.transformer import Transformer
from bigfair.model.words import WordEmbeddings
from bigfair.store import Dataset
from bigfair.store.id_maps import write_map
from bigfair.store.location import Location
from bigfair.store.run import FROZEN_FILE, TOKENIZER_FILE, DatasetVersion, Run, RunRecord
from bigfair.store.selection import default_step
from bigfair.store.tables import DataFile
from bigfair.train.settings import ARCHITECTURAL, TrainSettings
from bigfair.train.state.glove import read_glove
from bigfair.train.state.runs import architecture_of, settings_of

_LIBRARIES = ("torch", "deepspeed", "transformers", "petastorm", "pyarrow", "numpy")


@dataclass(frozen=True)
class Start:
    architecture: Architecture
    weights: Weights  # the first values of what is tuned
    frozen: Weights = field(default_factory=dict)
    maps: dict[str, DataFile] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def start_run(
    location: Location, dataset: Dataset, settings: TrainSettings
) -> tuple[RunRecord, Weights]:
    """Write the parts of a run that never change, and return its record and first weights."""
    source = Run.open(settings.init_from) if settings.init_from else None
    tokenizer = _tokenizer(dataset, settings, source)
    dataset.token_table(fingerprint(tokenizer), settings.init_from or settings.backbone)
    start = (
        _warm(location, source, settings)
        if source
        else _fresh(location, dataset, settings, tokenizer)
    )
    (location / TOKENIZER_FILE).write(tokenizer.to_str().encode())
    if start.frozen:
        (location / FROZEN_FILE).write(save(start.frozen))
    for text in start.notes:
        note(text)
    versions = {"bigfair": __version__, "python": platform.python_version()}
    record = RunRecord(
        settings=settings.recorded(),
        architecture=asdict(start.architecture),
        tokenizer_fingerprint=fingerprint(tokenizer),
        dataset=DatasetVersion.of(dataset),
        versions=versions | {library: version(library) for library in _LIBRARIES},
        maps=start.maps,
        notes=start.notes,
    )
    return record, start.weights


def _tokenizer(dataset: Dataset, settings: TrainSettings, source: Run | None) -> Tokenizer:
    if source:
        return Tokenizer.from_buffer((source.location / TOKENIZER_FILE).read())
    if find_model(settings.model).reads == "backbone":
        return load_tokenizer(settings.backbone, dataset.stored_tokenizer(BERT))
    return Tokenizer.from_buffer((dataset.location / dataset.word_table().tokenizer_path).read())


def _fresh(
    location: Location, dataset: Dataset, settings: TrainSettings, tokenizer: Tokenizer
) -> Start:
    model, maps = find_model(settings.model), {}
    if model.uses_categories:
        maps["categories"] = write_map(
            location, ds.dataset(dataset.read_news(["category"])), "category"
        )
    if model.uses_user_ids:
        maps["users"] = write_map(location, dataset.samples(), "user_id")
    counts = {name: file.rows for name, file in maps.items()}
    if model.reads == "words":
        return replace(_from_words(settings, tokenizer, counts), maps=maps)
    start = from_backbone(settings, **counts)
    assert start.architecture.backbone
    if tokenizer.get_vocab_size() > start.architecture.backbone.vocabulary:
        raise InputError(
            f"{settings.backbone}: its tokenizer has more tokens than its weights have embeddings."
            "\nUse the tokenizer that came with these weights."
        )
    return replace(start, maps=maps)


def from_backbone(settings: TrainSettings, **counts: int) -> Start:
    backbone, tuned = load_backbone(settings.backbone), settings.trainable_layers
    if tuned is not None and tuned > backbone.shape.layers:
        raise InputError(
            f"--trainable-layers is {tuned}, but {settings.backbone} has {backbone.shape.layers} layers."
        )
    sizes = settings.model_dump(
        include={"model", "attention_heads", "projection_size", "popularity"}
    )
    sizes |= counts
    layers = backbone.shape.layers if tuned is None else tuned
    architecture = Architecture(backbone=backbone.shape, trainable_layers=layers, **sizes)
    network = _seeded_network(architecture, settings)
    for module in network.modules():
        if isinstance(module, Transformer):
            backbone.fill(module)
    frozen = architecture.frozen()
    return Start(
        architecture, network.state_dict(), backbone.fill(frozen).state_dict() if frozen else {}
    )


def _from_words(settings: TrainSettings, tokenizer: Tokenizer, counts: dict[str, int]) -> Start:
    sizes = settings.model_dump(
        include={"model", "attention_heads", "embedding_size", "hidden_size", "popularity"}
    )
    sizes |= counts
    architecture = Architecture(words=tokenizer.get_vocab_size(), **sizes)
    network = _seeded_network(architecture, settings)
    told = "Word embeddings started at random, since no --glove file was given."
    if settings.glove:
        vectors = read_glove(settings.glove, tokenizer.get_vocab(), settings.embedding_size)
        rows = torch.stack([torch.from_numpy(vector) for vector in vectors.values()])
        for module in network.modules():
            if isinstance(module, WordEmbeddings):
                module.table.data[list(vectors)] = rows
        told = f"{len(vectors):,} of {architecture.words:,} word embeddings started from GloVe."
    return Start(architecture, network.state_dict(), notes=[told])


def _seeded_network(architecture: Architecture, settings: TrainSettings) -> Network:
    torch.manual_seed(settings.seed)
    return build_network(architecture, settings.dropout)


def _warm(location: Location, source: Run, settings: TrainSettings) -> Start:
    for name in ARCHITECTURAL:
        theirs, ours = getattr(settings_of(source), name), getattr(settings, name)
        if theirs != ours:
            raise InputError(
                f"--init-from {source.location} has {name} {theirs!r}, but this run asks for "
                f"{ours!r}.\nLeave out --preset and that setting: a warm start takes its source's."
            )
    architecture = replace(architecture_of(source), popularity=settings.popularity)
    record = source.record
    frozen = read_weights(source.location / FROZEN_FILE) if architecture.frozen_layers else {}
    # Popularity can be added to a trained model, or taken from it.
    fresh = _seeded_network(architecture, settings).state_dict()
    trained = read_weights(source.weights(default_step(source)))
    weights = {name: trained.get(name, fresh[name]) for name in fresh}
    for file in record.maps.values():
        (location / file.path).write((source.location / file.path).read())
    note(f"Starting from step {default_step(source):,} of {source.location}")
    return Start(architecture, weights, frozen, record.maps, record.notes)
