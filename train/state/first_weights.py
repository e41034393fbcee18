"""A new model: its architecture, and its weights from a backbone or from word vectors."""

from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers import Tokenizer

from bigfair.core.console import note
from bigfair.core.errors import InputError
from bigfair.core.tokenizer import TITLE_TOKENS, TOKENS_WITH_ABSTRACT
from bigfair.model.architecture import Architecture
from bigfair.model.backbones.half import halves_in
from bigfair.model.backbones.loading import Backbone, load_backbone
from bigfair.model.backbones.standardizer import Standardizer
from bigfair.model.backbones.stock import StockShape
from bigfair.model.names import MixName
from bigfair.model.network import Network, Weights
from bigfair.model.news.words import WordEmbeddings
from bigfair.model.registry import build_network
from bigfair.model.titles import Titles
from bigfair.store.tables import DataFile
from bigfair.train.settings import TrainSettings
from bigfair.train.state.glove import read_glove

USUAL_MIX: MixName = "adaptive"
_TITLES_TO_STANDARDIZE_BY = 64


@dataclass(frozen=True)
class Start:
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
) -> Start:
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
    return Start(architecture, network.state_dict(), frozen)


@torch.no_grad()
def _some_token_states(backbone: Backbone, titles: Titles) -> torch.Tensor:
    packed, _ = titles.pack(titles.spread(_TITLES_TO_STANDARDIZE_BY))
    states: torch.Tensor = backbone.whole()(packed)
    return states[packed.slots >= 0]


def from_words(settings: TrainSettings, tokenizer: Tokenizer, **counts: int) -> Start:
    architecture = Architecture(
        words=tokenizer.get_vocab_size(),
        embedding_size=settings.embedding_size,
        hidden_size=settings.hidden_size,
        **_for_any_model(settings, counts),
    )
    network = seeded_network(architecture, settings)
    told = "Word embeddings started at random, since no --glove file was given."
    if settings.glove:
        vectors = read_glove(settings.glove, tokenizer.get_vocab(), settings.embedding_size)
        rows = torch.stack([torch.from_numpy(vector) for vector in vectors.values()])
        for module in network.modules():
            if isinstance(module, WordEmbeddings):
                module.table.data[list(vectors)] = rows
        told = f"{len(vectors):,} of {architecture.words:,} word embeddings started from GloVe."
    return Start(architecture, network.state_dict(), notes=[told])


def _for_any_model(settings: TrainSettings, counts: dict[str, int]) -> dict[str, Any]:
    as_they_are = {"model", "attention_heads", "user_encoder", "interests", "popularity"}
    return {
        **{name: getattr(settings, name) for name in as_they_are},
        **counts,
        "reads_abstracts": settings.reads_abstracts,
        "popularity_mix": settings.popularity_mix or USUAL_MIX,
    }


def seeded_network(architecture: Architecture, settings: TrainSettings) -> Network:
    torch.manual_seed(settings.seed)
    return build_network(architecture, settings.dropout)
