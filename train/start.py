"""Starting a run: its first weights, its trees, and all that it keeps from its dataset."""

import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow.dataset as ds
import torch
from tokenizers import Tokenizer

from bigfair.core import __version__
from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.hashing import digest_of
from bigfair.core.options import plain_name
from bigfair.core.ragged import Array
from bigfair.core.tokenizer import (
    BERT,
    TITLE_TOKENS,
    TOKENS_WITH_ABSTRACT,
    fingerprint,
    load_tokenizer,
)
from bigfair.inputs.files import list_files, zipped_lines
from bigfair.model.backbones import halves_in
from bigfair.model.backbones.loading import Backbone, load_backbone
from bigfair.model.backbones.stock import Standardizer, StockShape
from bigfair.model.encoders import WordEmbeddings
from bigfair.model.names import MixName
from bigfair.model.network import Architecture, Network, Weights
from bigfair.model.registry import build_network, find_model
from bigfair.model.stored import fixed_weights, fixed_weights_as_stored, parameters_in, read_weights
from bigfair.model.titles import Titles
from bigfair.recommend.ranker.growing import grow_forests
from bigfair.recommend.ranker.impressions import vocabulary_of
from bigfair.signals.definitions import DETAILS, SIGNALS
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.run import (
    FORESTS_FILE,
    FROZEN_FILE,
    TOKENIZER_FILE,
    DatasetVersion,
    Forests,
    Run,
    RunRecord,
    default_step,
    write_map,
)
from bigfair.store.tables import DataFile
from bigfair.train.data.samples import days_to_train_on
from bigfair.train.distributed.ranks import local_ranks
from bigfair.train.presets import recorded, settings_of, unused_by
from bigfair.train.runs import architecture_of, check_precision, code_for
from bigfair.train.settings import ARCHITECTURAL, TrainSettings

USUAL_MIX: MixName = "adaptive"
REFIT_NOTE = (
    "This run is a refit. It trained on its dataset's validation and test days, so figures on "
    "those days say nothing of its quality."
)
_TITLES_TO_STANDARDIZE_BY = 64
_LIBRARIES = ("torch", "deepspeed", "transformers", "petastorm", "pyarrow", "numpy")


@dataclass(frozen=True)
class InitialModel:
    architecture: Architecture
    weights: Weights  # the first values of what is tuned
    frozen: Weights = field(default_factory=dict)
    maps: dict[str, DataFile] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def start_run(
    location: Location, dataset: Dataset, asked: TrainSettings, precision: str, device: torch.device
) -> tuple[RunRecord, Weights]:
    """Write the parts of a run that never change, and return its record and first weights."""
    days = days_to_train_on(dataset, asked)
    settings = _fitted(asked, days)
    source = Run.open(settings.init_from) if settings.init_from else None
    context = settings.context
    if source:  # A segment that it inherits may be one that this dataset lacks.
        inherited = settings_of(source).context
        kept = set(map(plain_name, days.manifest.segments))
        context = [name for name in context if plain_name(name) in kept or name not in inherited]
    if settings.ranker:
        vocabulary_of(dataset, context)  # A wrong name should not wait for the backbone.
    if source:
        tokenizer = Tokenizer.from_buffer((source.location / TOKENIZER_FILE).read())
        dataset.token_table(fingerprint(tokenizer), str(settings.init_from))
        start = _warm(location, source, settings)
    else:
        tokenizer, start = _fresh(location, days, settings)
    if precision != "fp32":
        titles = _titles(dataset, tokenizer, settings)
        check_precision(start.architecture, start.weights, start.frozen, titles, precision, device)
    (location / TOKENIZER_FILE).write(tokenizer.to_str().encode())
    if start.frozen:
        (location / FROZEN_FILE).write(fixed_weights_as_stored(start.frozen))
    notes = [text for text in start.notes if text != REFIT_NOTE]
    if settings.refit:
        notes.append(REFIT_NOTE)
    if dataset.view_weights:
        note("Popularity, a ranker and the AUC on validation allow for the effect of position.")
    for text in notes:
        note(text)
    signals, forests_digest = _mix_signals(dataset, start.architecture), None
    if settings.ranker:
        forests = _forests(days, context, settings.seed, source)
        forests.write(location / FORESTS_FILE)
        forests_digest = digest_of((location / FORESTS_FILE).read())
        signals = list(dict.fromkeys([*signals, *forests.vocabulary.counted]))
    versions = {"bigfair": __version__, "python": platform.python_version()}
    needed = {"peft": settings.lora_rank, "lightgbm": settings.ranker}
    libraries = [*_LIBRARIES, *(name for name, is_needed in needed.items() if is_needed)]
    record = RunRecord(
        settings=recorded(settings),
        architecture=asdict(start.architecture),
        tokenizer_fingerprint=fingerprint(tokenizer),
        dataset=DatasetVersion.of(dataset),
        versions=versions | {library: version(library) for library in libraries},
        code=code_for(settings),
        parameters=parameters_in(start.weights) + parameters_in(start.frozen),
        maps=start.maps,
        signals=signals,
        forests_digest=forests_digest,
        notes=notes,
    )
    return record, start.weights


def _fitted(asked: TrainSettings, days: Dataset) -> TrainSettings:
    days.require_samples()
    samples = sum(file.rows for file in days.sample_files())
    settings = asked.fitted_to(samples)
    if settings.batch_size < asked.batch_size:
        note(
            f"{samples:,} samples are too few for batches of {asked.batch_size:,}, so they are "
            f"of {settings.batch_size}, at a learning rate of {settings.lr:.2g}."
        )
    # A ranker's network gets a popularity mix, so that it learns what counts cannot tell. The mix
    # reads views, so it is left out if the dataset's non-clicks were sampled.
    if settings.ranker and days.manifest.popularity and not days.manifest.is_sampled:
        settings = replace(settings, popularity=True)
    if settings.popularity:
        days.require_popularity()
    return settings


def _write_maps(location: Location, days: Dataset, settings: TrainSettings) -> dict[str, DataFile]:
    model, maps = find_model(settings.model), {}
    reads_categories = "category" in settings.fields if settings.fields else model.uses_categories
    if reads_categories:
        categories = ds.dataset(days.read_news(["category"]))
        maps["categories"] = write_map(location, categories, "category")
        if settings.fields and not maps["categories"].rows:
            raise InputError(
                f"--fields names category, but no article of {days.location} has one.\n"
                "Build one with another --out, from news that has a category column."
            )
    if model.uses_user_ids and settings.user_encoder in (None, "gru"):
        maps["users"] = write_map(location, days.samples(), "user_id")
    return maps


def _fresh(
    location: Location, dataset: Dataset, settings: TrainSettings
) -> tuple[Tokenizer, InitialModel]:
    if settings.reads_abstracts and not dataset.has_abstracts:
        raise InputError(
            f"--fields names abstract, but no article of {dataset.location} has one.\n"
            "Build one with another --out, from news that has an abstract or subtitle column."
        )
    maps = _write_maps(location, dataset, settings)
    counts = {name: file.rows for name, file in maps.items()}
    if find_model(settings.model).reads == "words":
        words = dataset.location / dataset.word_table().tokenizer_path
        tokenizer = Tokenizer.from_buffer(words.read())
        return tokenizer, replace(from_words(settings, tokenizer, **counts), maps=maps)

    # The model comes first, so that nobody is sent to tokenize for one that is then refused.
    backbone = backbone_for(settings)
    tokenizer = load_tokenizer(settings.backbone, dataset.stored_tokenizer(BERT))
    if tokenizer.get_vocab_size() > backbone.shape.vocabulary:
        raise InputError(
            f"{settings.backbone}: its tokenizer has more tokens than its weights have embeddings."
            "\nUse the tokenizer that came with these weights."
        )
    titles = _titles(dataset, tokenizer, settings)
    return tokenizer, replace(from_backbone(settings, backbone, titles, **counts), maps=maps)


def _titles(dataset: Dataset, tokenizer: Tokenizer, settings: TrainSettings) -> Titles:
    table = dataset.token_table(fingerprint(tokenizer), settings.backbone)
    return Titles.of(dataset.tokens(table, settings.reads_abstracts))


def _warm(location: Location, source: Run, settings: TrainSettings) -> InitialModel:
    stored = settings_of(source)
    for name in ARCHITECTURAL:
        theirs, ours = getattr(stored, name), getattr(settings, name)
        if theirs != ours:
            raise InputError(
                f"--init-from {source.location} has {name} {theirs!r}, but this run asks for "
                f"{ours!r}.\nLeave out --preset and that setting: a warm start takes its source's."
            )
    # Popularity can be added to a trained model, or taken from it. One that has a mix keeps it.
    began = architecture_of(source)
    mix = began.popularity_mix if began.popularity else USUAL_MIX
    architecture = replace(began, popularity=settings.popularity, popularity_mix=mix)
    fresh = _seeded_network(architecture, settings).state_dict()
    trained = read_weights(source.weights(default_step(source)))
    weights = {name: trained.get(name, fresh[name]) for name in fresh}
    record = source.record
    for file in record.maps.values():
        (location / file.path).write((source.location / file.path).read())
    note(f"Starting from step {default_step(source):,} of {source.location}")
    frozen = fixed_weights(architecture, source.location / FROZEN_FILE)
    return InitialModel(architecture, weights, frozen, record.maps, record.notes)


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
    shape, tuned = backbone.shape, settings.trainable_layers
    layers = shape.layers if tuned is None else tuned
    architecture = _architecture(settings, backbone=shape, trainable_layers=layers, **counts)
    network = _seeded_network(architecture, settings)
    halves = [*halves_in(network), *filter(None, [architecture.frozen()])]
    frozen = {n: w.detach() for half in halves for n, w in backbone.fill(half).fixed().items()}
    for standardizer in (half for half in halves if isinstance(half, Standardizer)):
        packed, _ = titles.pack(titles.spread(_TITLES_TO_STANDARDIZE_BY))
        with torch.no_grad():
            standardizer.fit(backbone.whole()(packed)[packed.slots >= 0])
    return InitialModel(architecture, network.state_dict(), frozen)


def from_words(settings: TrainSettings, tokenizer: Tokenizer, **counts: int) -> InitialModel:
    architecture = _architecture(settings, words=tokenizer.get_vocab_size(), **counts)
    network = _seeded_network(architecture, settings)
    message = "Word embeddings started at random, since no --glove file was given."
    if settings.glove:
        vectors = read_glove(settings.glove, tokenizer.get_vocab(), settings.embedding_size)
        rows = torch.stack([torch.from_numpy(vector) for vector in vectors.values()])
        for module in network.modules():
            if isinstance(module, WordEmbeddings):
                module.table.data[list(vectors)] = rows
        message = f"{len(vectors):,} of {architecture.words:,} word embeddings started from GloVe."
    return InitialModel(architecture, network.state_dict(), notes=[message])


def _architecture(settings: TrainSettings, **found: Any) -> Architecture:
    """It takes the settings of the same name that the model has a use for."""
    chosen = settings.without(unused_by(settings.model)) | found
    own = {each.name: chosen[each.name] for each in fields(Architecture) if each.name in chosen}
    return Architecture(**own, reads_abstracts=settings.reads_abstracts, popularity_mix=USUAL_MIX)


def _seeded_network(architecture: Architecture, settings: TrainSettings) -> Network:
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
        place = f"{file.name}, line {number}"
        if len(values) != size:
            raise InputError(
                f"{place}: {len(values)} numbers follow the word, but embedding_size is {size}.\n"
                "Set embedding_size in --config to the file's, or check that the file is whole."
            )
        try:
            vector = np.asarray_chkfinite(values, np.float32)
        except ValueError as error:
            raise InputError(f"{place}: not a word and its numbers ({error}).") from error
        if index is not None:
            (exact if word in vocabulary else other_case).setdefault(index, vector)
    if not exact and not other_case:
        raise InputError(
            f"{file.name} has none of the titles' words. Use vectors for their language."
        )
    return other_case | exact


def _forests(days: Dataset, context: list[str], seed: int, source: Run | None) -> Forests:
    if not (days.manifest.popularity and days.manifest.popularity.signals):
        warn(
            f"{days.location} lacks most of the ranker's signals. A run does better with them: "
            f"bigfair etl popularity {days.location}"
        )
    # The other ranks only wait, so LightGBM gets the threads of all ranks on this node.
    forests = grow_forests(days, context, seed, torch.get_num_threads() * local_ranks())
    if source and source.has_ranker:
        return forests.model_copy(update={"source": source.blends(default_step(source))})
    return forests


def _mix_signals(dataset: Dataset, architecture: Architecture) -> list[str]:
    """The signals that the popularity mix will read."""
    if not architecture.has_adaptive_mix:
        return [*SIGNALS] if architecture.popularity else []
    if dataset.require_popularity().has_details:
        return [*SIGNALS, *DETAILS]
    warn(
        f"{dataset.location} has only three popularity signals. A run does better with all of "
        f"them: bigfair etl popularity {dataset.location}"
    )
    return [*SIGNALS]
