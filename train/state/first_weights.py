"""A new model: its architecture, and its weights from a backbone or from word vectors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.core.tokenizer import TITLE_TOKENS, TOKENS_WITH_ABSTRACT
from bigfair.inputs.files import list_files, zipped_lines
from bigfair.model.architecture import Architecture
from bigfair.model.backbones.half import halves_in
from bigfair.model.backbones.loading import Backbone, load_backbone
from bigfair.model.backbones.stock import Standardizer, StockShape
from bigfair.model.names import MixName
from bigfair.model.network import Network, Weights
from bigfair.model.news.words import WordEmbeddings
from bigfair.model.registry import build_network
from bigfair.model.titles import Titles
from bigfair.store.tables import DataFile
from bigfair.train.settings import TrainSettings

USUAL_MIX: MixName = "adaptive"
_TITLES_TO_STANDARDIZE_BY = 64


@dataclass(frozen=True)
class InitialModel:
    architecture: Architecture
    weights: Weights  # the first values of what is tuned
    frozen: Weights = field(default_factory=dict)
    maps: dict[str, DataFile] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def backbone_for(settings: TrainSettings) -> Backbone:
    name, tuned = settings.backbone, settings.trainable_layers
    if settings.lora_rank and tuned == 0:
        raise InputError(
            "--lora-rank adapts the tuned layers, but trainable_layers is 0, as in --preset laptop."
            "\nSay how many to adapt, as in --trainable-layers 2."
        )
    longest = TOKENS_WITH_ABSTRACT if settings.reads_abstracts else TITLE_TOKENS
    backbone = load_backbone(name, tuned, settings.lora_rank > 0, longest)
    shape = backbone.shape
    if tuned is not None and tuned > shape.layers:
        raise InputError(f"--trainable-layers is {tuned}, but {name} has {shape.layers} layers.")
    if isinstance(shape, StockShape):
        if not shape.packing:
            note(f"{name} cannot be packed exactly, so its titles are padded, in groups by length.")
        if tuned and tuned < shape.layers and not shape.cut:
            note(f"{name} cannot be cut, so its frozen layers run in every step.")
    return backbone


def from_backbone(
    settings: TrainSettings, backbone: Backbone, titles: Titles, **counts: int
) -> InitialModel:
    tuned = settings.trainable_layers
    architecture = Architecture(
        backbone=backbone.shape,
        trainable_layers=backbone.shape.layers if tuned is None else tuned,
        lora_rank=settings.lora_rank,
        projection_size=settings.projection_size,
        **_for_any_model(settings, counts),
    )
    network = seeded_network(architecture, settings)
    halves = [*halves_in(network), *filter(None, [architecture.frozen()])]
    frozen = {n: w.detach() for half in halves for n, w in backbone.fill(half).fixed().items()}
    for standardizer in (half for half in halves if isinstance(half, Standardizer)):
        standardizer.fit(_some_token_states(backbone, titles))
    return InitialModel(architecture, network.state_dict(), frozen)


@torch.no_grad()
def _some_token_states(backbone: Backbone, titles: Titles) -> torch.Tensor:
    packed, _ = titles.pack(titles.spread(_TITLES_TO_STANDARDIZE_BY))
    states: torch.Tensor = backbone.whole()(packed)
    return states[packed.slots >= 0]


def from_words(settings: TrainSettings, tokenizer: Tokenizer, **counts: int) -> InitialModel:
    architecture = Architecture(
        words=tokenizer.get_vocab_size(),
        embedding_size=settings.embedding_size,
        hidden_size=settings.hidden_size,
        **_for_any_model(settings, counts),
    )
    network = seeded_network(architecture, settings)
    message = "Word embeddings started at random, since no --glove file was given."
    if settings.glove:
        vectors = read_glove(settings.glove, tokenizer.get_vocab(), settings.embedding_size)
        rows = torch.stack([torch.from_numpy(vector) for vector in vectors.values()])
        for module in network.modules():
            if isinstance(module, WordEmbeddings):
                module.table.data[list(vectors)] = rows
        message = f"{len(vectors):,} of {architecture.words:,} word embeddings started from GloVe."
    return InitialModel(architecture, network.state_dict(), notes=[message])


def _for_any_model(settings: TrainSettings, counts: dict[str, int]) -> dict[str, Any]:
    as_they_are = {
        "model",
        "attention_heads",
        "user_encoder",
        "interests",
        "history_length",
        "popularity",
    }
    return {
        **{name: getattr(settings, name) for name in as_they_are},
        **counts,
        "reads_abstracts": settings.reads_abstracts,
        "popularity_mix": USUAL_MIX,
    }


def seeded_network(architecture: Architecture, settings: TrainSettings) -> Network:
    torch.manual_seed(settings.seed)
    return build_network(architecture, settings.dropout)


def read_glove(path: str, vocabulary: Mapping[str, int], size: int) -> dict[int, Array]:
    """The vectors of those words that the file has. It is text: plain, gzipped or zipped."""
    file, *others = list_files(path)
    if others:
        raise InputError(f"{path} holds several files. Give --glove one of them.")
    lines = zipped_lines(file, f"{size}d") if file.suffix == ".zip" else file.lines()
    exact: dict[int, Array] = {}
    other_case: dict[int, Array] = {}
    for number, line in enumerate(lines, 1):
        word, *rest = line.split(None, 1) or [""]
        if (index := vocabulary.get(word.lower())) is None and number > 2:
            continue
        values = "".join(rest).split()
        # word2vec's files begin with two counts, and a few of GloVe's words hold a space.
        if not word or (number == 1 and len(values) == 1) or (number > 2 and len(values) > size):
            continue
        vector = _vector(values, size, f"{file.name}, line {number}")
        if index is not None:
            (exact if word in vocabulary else other_case).setdefault(index, vector)
    if not exact and not other_case:
        raise InputError(
            f"{file.name} has none of the titles' words. Use vectors for their language."
        )
    return other_case | exact


def _vector(values: list[str], size: int, place: str) -> Array:
    if len(values) != size:
        raise InputError(
            f"{place}: {len(values)} numbers follow the word, but embedding_size is {size}.\n"
            "Set embedding_size in --config to the file's, or check that the file is whole."
        )
    try:
        return np.asarray_chkfinite(values, np.float32)
    except ValueError as error:
        raise InputError(f"{place}: not a word and its numbers ({error}).") from error
