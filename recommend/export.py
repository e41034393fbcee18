"""`export`: one checkpoint of a run, and its dataset's news, as a folder that stands alone.

A second export into the same folder keeps what is sound, and mends the rest.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from safetensors.numpy import save as save_arrays
from safetensors.torch import save

from bigfair.core.console import Meter, duration, note, points
from bigfair.core.errors import InputError, refuse_changes
from bigfair.core.hashing import digest_of, keys_of
from bigfair.model.backbones.stock import StockHalf, merge_adapters
from bigfair.model.network import AdaptiveMix, Architecture, ManyVectorUserEncoder
from bigfair.model.registry import build_network, find_model
from bigfair.model.stored import (
    fixed_weights,
    fixed_weights_as_stored,
    read_weights,
    stored_architecture,
    trained_network,
)
from bigfair.recommend.bulk import NEWS_ROLES
from bigfair.recommend.encoders import Encoders, fastest_device, read_tokenizer
from bigfair.recommend.own_lists import learn_front_page
from bigfair.recommend.ranker.columns import audiences_of
from bigfair.recommend.recommender import Recommender
from bigfair.signals import facts, totals
from bigfair.signals.live.tallies import tallies_of
from bigfair.signals.reports import first_views, last_day_reached
from bigfair.signals.totals import REMEMBERED_DAYS, USUAL_DELAY_SECONDS
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, SPLITS
from bigfair.store.model import (
    CARD_FILE,
    COUNTER_FILE,
    FRONT_PAGE_FILE,
    MODEL,
    MODEL_FILE,
    NEWS_FILE,
    POPULARITY_FILE,
    RANKER_FILE,
    UNTITLED_FILE,
    WEIGHTS_FILE,
    ModelFolder,
    ModelRecord,
    StoredFrontPage,
    is_edited_card,
    sealed_card,
    vector_column,
)
from bigfair.store.ownership import Claim
from bigfair.store.run import FROZEN_FILE, NO_SIGNALS, TOKENIZER_FILE, IdMap, Run, Selection
from bigfair.store.tables import DELETED, TAGS_AND_DATA, TIME

_PATHS = ("glove", "init_from", "deepspeed_config", "cache_folder")  # of the machine that trained


def export_model(
    run: Run, step: int, dataset: Dataset, out: Location, cold_threshold: int | None
) -> ModelFolder:
    find_model(run.record.settings["model"])
    with MODEL.claim(out, [run.location, dataset.location]) as held:
        copies = _copies(run, step)
        if run.uses_popularity or dataset.manifest.popularity:  # A front page reads them too.
            audiences = audiences_of(run.forests().vocabulary if run.has_ranker else NO_SIGNALS)
            copies[COUNTER_FILE] = _counter_state(dataset, audiences)
        record = _record(run, step, dataset, copies, cold_threshold)
        card = model_card(record, run, step, dataset, cold_threshold)
        news = dataset.read_news(EXPORTED)
        dates = first_views(dataset, news.num_rows).cast(TIME)

        def front_page(model: ModelFolder) -> StoredFrontPage:
            has_refit = bool(run.record.settings.get("refit"))
            return learn_front_page(Recommender(model), dataset, has_refit)

        return write_model(held, record, copies, news, dates, card, front_page)


def _record(
    run: Run, step: int, dataset: Dataset, copies: dict[str, bytes], cold_threshold: int | None
) -> ModelRecord:
    manifest, architecture = dataset.manifest, stored_architecture(run.record.architecture)
    if architecture.lora_rank:  # Once merged, the whole backbone is frozen.
        architecture = replace(architecture, trainable_layers=0, lora_rank=0)
    return ModelRecord(
        source={
            "checkpoint": step,
            "weights": digest_of(run.weights(step).read()),
            "dataset": dataset.identity(*SPLITS),
            **({"ranker": digest_of(copies[RANKER_FILE])} if run.has_ranker else {}),
        },
        settings={name: value for name, value in run.record.settings.items() if name not in _PATHS},
        architecture=asdict(architecture),
        maps=run.record.maps,
        popularity_day=EPOCH + timedelta(_next_day(dataset)) if COUNTER_FILE in copies else None,
        popularity_delay_seconds=(
            manifest.popularity.delay_seconds if manifest.popularity else USUAL_DELAY_SECONDS
        ),
        view_weights=dataset.view_weights if COUNTER_FILE in copies else None,
        signals=run.record.signals,
        cold_threshold=manifest.cold_threshold if cold_threshold is None else cold_threshold,
        digests={path: digest_of(content) for path, content in copies.items()},
    )


def _copies(run: Run, step: int) -> dict[str, bytes]:
    """The files that a model takes from its run. Each is parsed first, so a damaged one is refused."""
    sources = {WEIGHTS_FILE: run.weights(step), TOKENIZER_FILE: run.location / TOKENIZER_FILE}
    read_weights(run.weights(step))
    read_tokenizer(run.location / TOKENIZER_FILE)
    architecture = stored_architecture(run.record.architecture)
    if architecture.has_fixed_weights:
        sources[FROZEN_FILE] = run.location / FROZEN_FILE
        read_weights(run.location / FROZEN_FILE)
    for file in run.record.maps.values():
        sources[file.path] = run.location / file.path
        IdMap.read(run.location, file)
    merged = _merged_files(architecture, sources) if architecture.lora_rank else {}
    copies = {path: merged.get(path) or file.read() for path, file in sources.items()}
    if ranker := run.ranker(step):
        copies[RANKER_FILE] = ranker.model_dump_json(indent=1).encode()
    return copies


def _merged_files(architecture: Architecture, of_run: Mapping[str, Location]) -> dict[str, bytes]:
    """Both files of weights, with LoRA's adapters merged in, so that serving needs no peft."""
    fixed = fixed_weights(architecture, of_run[FROZEN_FILE])
    network = trained_network(architecture, read_weights(of_run[WEIGHTS_FILE]), fixed)
    adapted = [each for each in network.named_modules() if isinstance(each[1], StockHalf)]
    if len(adapted) != 1:
        raise InputError(
            f"{architecture.model} adapts its backbone in several ways, which cannot be merged."
        )
    [(path, half)] = adapted
    merge_adapters(half)
    network.set_submodule(path, half.standardizer)
    return {
        WEIGHTS_FILE: save(network.state_dict()),
        FROZEN_FILE: fixed_weights_as_stored(fixed | half.pretrained()),
    }


def _next_day(dataset: Dataset) -> int:
    return max(dataset.require_popularity().days) + 1


def _counter_state(dataset: Dataset, audiences: Collection[int]) -> bytes:
    """Counts by the minute from the last day on, and by the day for the two weeks before it.

    The second week lets a test day be replayed with the seven days before it.
    """
    keys = keys_of(dataset.read_news(["news_id"])["news_id"].to_pylist())
    last = _next_day(dataset) - 1
    by_day, by_minute = (
        range(last - 2 * REMEMBERED_DAYS, last),
        range(last, last_day_reached(dataset) + 1),
    )
    return save_arrays(tallies_of(dataset, keys, audiences, by_day, by_minute).to_arrays())


EXPORTED = [*NEWS_ROLES, *TAGS_AND_DATA, "published", "withheld"]

_TITLES_AT_ONCE = 1_024

# No escaping: all that a user wrote goes into one indented block, as JSON.
CARDS = Environment(
    loader=PackageLoader(__package__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)

_HISTORIES = (0, 1, 3, 5, 10, 20, 50)


def write_model(
    held: Claim,
    record: ModelRecord,
    files: Mapping[str, bytes],
    news: pa.Table,
    first_views: pa.Array,
    card: str,
    front_page: Callable[[ModelFolder], StoredFrontPage] | None = None,
) -> ModelFolder:
    out, tables = held.folder, [NEWS_FILE, UNTITLED_FILE]
    folder = ModelFolder(out, record.model_copy(update={"stamp": record.identity}))
    wanted = [*files, *tables, FRONT_PAGE_FILE]
    if earlier := ModelRecord.read_if_whole(out / MODEL_FILE):
        refuse_changes(out, earlier.source, record.source)
        is_older = earlier.format_version < record.format_version
        wanted = [path for path in files if not _has_content(out / path, files[path])]
        wanted += [name for name in tables if is_older or not folder.can_read(name)]
        if front_page and _digest(out / FRONT_PAGE_FILE) != earlier.digests.get(
            FRONT_PAGE_FILE, ""
        ):
            wanted.append(FRONT_PAGE_FILE)
        note(
            f"Writing again what is missing, damaged or outdated in {out}: {', '.join(wanted)}"
            if wanted
            else f"{out} is exported already. Only its card is brought up to date."
        )

    MODEL.clear_partial_files(out)
    for path in files.keys() & wanted:
        (out / path).write(files[path])
    if set(wanted) & set(tables):  # Encoding reads the files above.
        for name, table in _news_tables(folder, news, first_views).items():
            if name in wanted:
                folder.write(name, table)
    if front_page:
        if FRONT_PAGE_FILE in wanted:  # It needs the vectors.
            (out / FRONT_PAGE_FILE).write(front_page(folder).to_bytes())
        digests = record.digests | {FRONT_PAGE_FILE: _digest(out / FRONT_PAGE_FILE)}
        folder = ModelFolder(out, folder.record.model_copy(update={"digests": digests}))
    _write_card(out / CARD_FILE, card)
    held.confirm()
    folder.record.write(out / MODEL_FILE)
    (out / POPULARITY_FILE).remove()
    return folder


def _news_tables(folder: ModelFolder, news: pa.Table, first_views: pa.Array) -> dict[str, pa.Table]:
    """The articles with their vectors. A first view stands in for a date that is missing."""
    encoders, vectors = Encoders(folder, fastest_device()), []
    with Meter("Encoding titles", news.num_rows) as meter:
        for first in range(0, news.num_rows, _TITLES_AT_ONCE):
            some = news.slice(first, _TITLES_AT_ONCE).to_pydict()
            vectors.append(
                vector_column(encoders.news(*(some[role] for role in NEWS_ROLES[1:])).numpy())
            )
            meter.update(first + len(vectors[-1]))
    is_listed = pc.and_(pc.is_valid(news["title"]), pc.is_null(news["withheld"]))
    is_deleted = pc.match_substring(news["withheld"], DELETED).fill_null(False)
    news = (
        news.drop_columns(["abstract", "published", "withheld", *TAGS_AND_DATA])
        .append_column("vector", pa.chunked_array(vectors))
        .append_column("published", pc.coalesce(news["published"], first_views))
        .append_column("is_dated", pc.is_valid(news["published"]))
        .append_column("abstract", news["abstract"])
        .append_column("tags", news["tags"])
        .append_column("data", news["data"])
    )
    return {
        NEWS_FILE: news.filter(is_listed),
        UNTITLED_FILE: news.filter(pc.invert(pc.or_(is_listed, is_deleted))),
    }


def _digest(file: Location) -> str | None:
    return digest_of(file.read()) if file.is_file() else None


def _has_content(file: Location, content: bytes) -> bool:
    return file.is_file() and file.read() == content


def _write_card(file: Location, card: str) -> None:
    # Older cards have no checksum line, so one that equals the new card counts as unedited.
    if is_edited_card(file) and file.read() != card.encode():
        note(f"{file} may have been edited, so it stays. Remove it to get a fresh card.")
    else:
        file.write(sealed_card(card).encode())


def model_card(
    record: ModelRecord, run: Run, step: int, dataset: Dataset, cold_threshold: int | None
) -> str:
    architecture = stored_architecture(run.record.architecture)
    network = build_network(architecture, dropout=0.0).requires_grad_(False)
    network.load_state_dict(read_weights(run.weights(step)))
    threshold = dataset.manifest.cold_threshold if cold_threshold is None else cold_threshold
    validated = Selection(cold_threshold=cold_threshold).validated(run, step)
    results = {"Validation": [validated.overall, validated.heavy, validated.cold]}
    tested = run.scores(dataset.identity("test"), step)
    if dataset.has_labels("test") and tested.is_complete():
        results["Test"] = list(tested.aucs(threshold).values())
    caveats, mixing, delay = [*dataset.manifest.caveats, *run.record.notes], {}, None
    if run.uses_popularity:
        delay = duration(dataset.require_popularity().delay_seconds)
        caveats.append(dataset.popularity_caveat("test" if "Test" in results else "valid"))
    if network.popularity:
        weights = network.popularity.weights(torch.tensor(_HISTORIES)).tolist()
        mixing = dict(zip(_HISTORIES, weights, strict=True))
    trust = []
    if isinstance(network.popularity, AdaptiveMix):
        trust = network.popularity.trust(torch.tensor(_HISTORIES)).tolist()
    settings = {"run": run.location.name, "checkpoint": step} | record.settings
    return CARDS.get_template("card.md.jinja").render(
        size=network.news.size,
        threshold=threshold,
        results={split: [points(auc) for auc in aucs] for split, aucs in results.items()},
        caveats=caveats,
        mixing=mixing,
        trust=trust,
        has_many_interests=isinstance(network.user, ManyVectorUserEncoder),
        day=record.popularity_day,
        delay=delay,
        weighs_views=record.view_weights is not None,
        facts=facts,
        totals=totals,
        ranker=run.forests() if run.has_ranker else None,
        blend=run.blends(step).whole if run.has_ranker else None,
        settings=json.dumps(settings, indent=1).splitlines(),
    )
