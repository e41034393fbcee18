"""Starting a run: what it takes from its dataset, or from an earlier run, and keeps for good."""

import platform
from dataclasses import asdict, replace
from importlib.metadata import version

import numpy as np
import pyarrow.dataset as ds
import torch
from tokenizers import Tokenizer

from bigfair.core import __version__
from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.hashing import digest_of
from bigfair.core.keywords import plain_name
from bigfair.core.tokenizer import BERT, fingerprint, load_tokenizer
from bigfair.model.architecture import Architecture
from bigfair.model.network import Weights
from bigfair.model.registry import find_model
from bigfair.model.stored import fixed_weights, fixed_weights_as_stored, read_weights
from bigfair.model.titles import Titles
from bigfair.recommend.ranker.growing import grow_forests
from bigfair.recommend.ranker.impressions import vocabulary_of
from bigfair.signals.columns import DETAILS, SIGNALS
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.ranker import Forests
from bigfair.store.run import (
    FORESTS_FILE,
    FROZEN_FILE,
    TOKENIZER_FILE,
    DatasetVersion,
    Run,
    RunRecord,
    default_step,
    write_map,
)
from bigfair.store.tables import DataFile
from bigfair.train.data.days import REFIT_NOTE, days_to_train_on
from bigfair.train.distributed.ranks import local_ranks
from bigfair.train.presets import recorded
from bigfair.train.settings import ARCHITECTURAL, TrainSettings
from bigfair.train.state.first_weights import (
    USUAL_MIX,
    InitialModel,
    backbone_for,
    from_backbone,
    from_words,
    seeded_network,
)
from bigfair.train.state.precision_check import check_precision
from bigfair.train.state.runs import architecture_of, code_for, settings_of

_LIBRARIES = ("torch", "deepspeed", "transformers", "petastorm", "pyarrow", "numpy")


def start_run(
    location: Location,
    dataset: Dataset,
    settings: TrainSettings,
    precision: str,
    device: torch.device,
) -> tuple[RunRecord, Weights]:
    """Write the parts of a run that never change, and return its record and first weights."""
    context = _context_in(dataset, settings)
    if settings.ranker:
        vocabulary_of(dataset, context)  # A wrong name should not wait for the backbone.
    if settings.init_from:
        source = Run.open(settings.init_from)
        tokenizer = Tokenizer.from_buffer((source.location / TOKENIZER_FILE).read())
        dataset.token_table(fingerprint(tokenizer), settings.init_from)
        start = _warm(location, source, settings)
    else:
        tokenizer, start = _fresh(location, dataset, settings)
    if precision != "fp32":
        titles = _titles_without_categories(dataset, tokenizer, start.architecture)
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
        forests = _forests(dataset, context, settings)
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
        parameters=sum(each.numel() for each in (*start.weights.values(), *start.frozen.values())),
        maps=start.maps,
        signals=signals,
        forests_digest=forests_digest,
        notes=notes,
    )
    return record, start.weights


def _titles_without_categories(
    dataset: Dataset, tokenizer: Tokenizer, architecture: Architecture
) -> Titles:
    table = dataset.token_table(fingerprint(tokenizer), architecture.model)
    tokens = dataset.tokens(table, architecture.reads_abstracts)
    return Titles.of(tokens, np.zeros(len(tokens), np.int64))


def _context_in(dataset: Dataset, settings: TrainSettings) -> list[str]:
    """The ranker's segments, less any that a warm start inherits and this dataset lacks."""
    inherited = settings_of(Run.open(settings.init_from)).context if settings.init_from else []
    kept = set(map(plain_name, dataset.manifest.segments))
    return [name for name in settings.context if plain_name(name) in kept or name not in inherited]


def _forests(dataset: Dataset, context: list[str], settings: TrainSettings) -> Forests:
    if not (dataset.manifest.popularity and dataset.manifest.popularity.signals):
        warn(
            f"{dataset.location} lacks most of the ranker's signals. A run does better with them: "
            f"bigfair etl popularity {dataset.location}"
        )
    # The other ranks only wait, so LightGBM gets the threads of all ranks on this node.
    days, threads = days_to_train_on(dataset, settings), torch.get_num_threads() * local_ranks()
    forests = grow_forests(days, context, settings.seed, threads)
    if settings.init_from and (source := Run.open(settings.init_from)).has_ranker:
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
    table = dataset.token_table(fingerprint(tokenizer), settings.backbone)
    titles = Titles.of(dataset.tokens(table, settings.reads_abstracts))
    return tokenizer, replace(from_backbone(settings, backbone, titles, **counts), maps=maps)


def _write_maps(
    location: Location, dataset: Dataset, settings: TrainSettings
) -> dict[str, DataFile]:
    model, maps = find_model(settings.model), {}
    reads_categories = "category" in settings.fields if settings.fields else model.uses_categories
    if reads_categories:
        categories = ds.dataset(dataset.read_news(["category"]))
        maps["categories"] = write_map(location, categories, "category")
        if settings.fields and not maps["categories"].rows:
            raise InputError(
                f"--fields names category, but no article of {dataset.location} has one.\n"
                "Build one with another --out, from news that has a category column."
            )
    if model.uses_user_ids and settings.user_encoder in (None, "gru"):
        maps["users"] = write_map(
            location, days_to_train_on(dataset, settings).samples(), "user_id"
        )
    return maps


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
    fresh = seeded_network(architecture, settings).state_dict()
    trained = read_weights(source.weights(default_step(source)))
    weights = {name: trained.get(name, fresh[name]) for name in fresh}
    record = source.record
    for file in record.maps.values():
        (location / file.path).write((source.location / file.path).read())
    note(f"Starting from step {default_step(source):,} of {source.location}")
    frozen = fixed_weights(architecture, source.location / FROZEN_FILE)
    return InitialModel(architecture, weights, frozen, record.maps, record.notes)
